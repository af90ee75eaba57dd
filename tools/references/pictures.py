"""Records what transformers makes of pictures: its processor's ids and pixels, and its model's logits and tokens."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tests.support import tiny_vision
from tests.support.references import REAL_TOLERANCE, TINY_TOLERANCE
from tools.references.recording import Recording, run

_COLUMNS = 24
_TINY_SEARCHES = {"greedy": {"max_new_tokens": 10}, "beams": {"max_new_tokens": 6, "num_beams": 3}}


class PictureRecording(Recording):
    """Each conversation alone. Logits are kept for some columns, with each position's logsumexp."""

    def __init__(
        self, model: Any, processor: Any, conversations: dict[str, Any], searches: dict[str, Any], bound: float
    ):
        self.record, self.arrays = {"conversations": {}}, {}
        for name, messages in conversations.items():
            images = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
            own = self.record["conversations"][name] = {"ids": inputs["input_ids"][0].tolist()}
            if images:
                pixels = inputs["pixel_values"].numpy()
                own["pixels"] = {"shape": pixels.shape, "sha256": hashlib.sha256(pixels.tobytes()).hexdigest()}
            logits = model(**inputs).logits[0].numpy()
            self.arrays[f"{name}_logits"] = logits[:, :: -(-logits.shape[1] // _COLUMNS)]
            self.arrays[f"{name}_logsumexp"] = np.logaddexp.reduce(logits.astype(np.float64), axis=-1)
            for search, options in searches.items():
                output = model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True)
                own[search] = output.sequences[0, len(own["ids"]) :].tolist()
                best = torch.cat(output.scores).topk(2).values
                if search == "greedy" and (best[:, 0] - best[:, 1]).min() < 4 * bound:
                    raise ValueError(f"The conversation {name!r} has a near-tie. Change its words.")


def _model(source: Any) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32")


@torch.no_grad()
def _tiny(family: str, folder: Path) -> Recording:
    tiny_vision.write_vision_model(folder, family)
    if family == "smolvlm":
        # SmolVLMProcessor adds only videos, for which it needs torchvision.
        template = tiny_vision._IN_ORDER
        parts = [
            auto.from_pretrained(folder) for auto in (transformers.SmolVLMImageProcessorPil, transformers.AutoTokenizer)
        ]
        processor = transformers.Idefics3Processor(*parts, image_seq_len=4, chat_template=template)
    else:
        processor = transformers.AutoProcessor.from_pretrained(folder)
    return PictureRecording(_model(folder), processor, tiny_vision.tiny_conversations(), _TINY_SEARCHES, TINY_TOLERANCE)


@torch.no_grad()
def _smolvlm(options: dict[str, Any], folder: Path) -> Recording:
    processor = transformers.AutoProcessor.from_pretrained(tiny_vision.SMOLVLM, **options)
    conversations, searches = tiny_vision.smolvlm_conversations(), {"greedy": {"max_new_tokens": 24}}
    return PictureRecording(_model(tiny_vision.SMOLVLM), processor, conversations, searches, REAL_TOLERANCE)


if __name__ == "__main__":
    jobs = {family: functools.partial(_tiny, family) for family in tiny_vision.FAMILIES}
    for name, options in tiny_vision.SMOLVLM_OPTIONS.items():
        jobs[f"SmolVLM-256M-{name.replace(' ', '-')}"] = functools.partial(_smolvlm, options)
    run(transformers, {f"pictures/{name}": job for name, job in jobs.items()})
