"""The options in the first table of docs/features.md, and how to try one on a model."""

from types import SimpleNamespace

import numpy as np
import paddle

import paddlegen
from paddlegen.errors import PaddlegenError
from paddlegen.loading.auto import load_model
from tests.generation.test_thoughts import HEADS, head_weights
from tests.parallel.cases import Collector
from tests.support.references import new_tokens
from tests.support.tiny_vision import IMAGE_TOKEN

PROMPTS = [[1, 310, 402, 310, 402, 355, 310], [1, 470], [1, 333, 512, 290]]
SPEED_ONLY = ("use_cache", "prompt_lookup_num_tokens", "assistant_model", "streamer", "inputs_embeds")


def lower_odd_tokens(input_ids, logits):
    return logits - (paddle.arange(logits.shape[1]) % 2).astype("float32") * input_ids[:, -1:].astype("float32") / 100


def features(folder):
    """By the table's first column. The first option is the one that a refusal must name."""
    tokenizer = paddlegen.AutoTokenizer.from_pretrained(folder)
    sampling = {"do_sample": True, "seed": 7, "temperature": 1.4, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
    return {
        "greedy search": {},
        "sampling, with all filters and several samples": {**sampling, "num_return_sequences": 2},
        "beam search": {"num_beams": 3, "num_return_sequences": 2, "length_normalization": "power"},
        "beam groups": {"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 1.0, "num_return_sequences": 4},
        "penalties, bans, forced tokens and end sequences": {
            "repetition_penalty": 1.5,
            "frequency_penalty": 0.4,
            "no_repeat_ngram_size": 2,
            "sequence_bias": {(300,): 6.0, (300, 301): 30.0},
            "forced_bos_token_id": 299,
            "eos_token_id": [2, [300, 301]],
            "min_new_tokens": 4,
        },
        "`logits_processors`": {"logits_processors": [lower_odd_tokens]},
        "`prefix_allowed_tokens_fn`": {"prefix_allowed_tokens_fn": lambda _, ids: range(300 + len(ids), 340)},
        "`stopping_criteria`": {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0]},
        "`stop_strings`": {"stop_strings": ["e", "a"], "tokenizer": tokenizer},
        "`max_time`": {"max_time": 0},
        "`regex`, `json_schema`, `choices`": {"regex": "[a-z]{3} [a-z]+", "tokenizer": tokenizer},
        "`streamer`": {"streamer": Collector()},
        "`top_logprobs`": {"top_logprobs": 2},
        "`output_scores`": {"output_scores": True},
        "`output_hidden_states`, `output_attentions`": {"output_hidden_states": True, "output_attentions": True},
        "`inputs_embeds`": {"inputs_embeds": True},
        "`use_cache` off": {"use_cache": False},
        "`prompt_lookup_num_tokens`": {"prompt_lookup_num_tokens": 3},
        "`assistant_model`": {"assistant_model": load_model(folder)},
        "`thoughts`": {"thoughts": paddlegen.ThoughtConfig(n_ahead=5), "seed": 3},
    }


def common(folder):
    """What the text-level entry points add by themselves."""
    return {"max_new_tokens": 8, "vocab_limit": len(paddlegen.AutoTokenizer.from_pretrained(folder))}


def load(folder, **options):
    model = load_model(folder, **options)
    if not model.config.is_encoder_decoder:
        model.attach_talk_head(head_weights(**HEADS["one layer"]), **HEADS["one layer"])
    return model


class OwnLayer(paddle.nn.Layer, paddlegen.GenerationMixin):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.generation_config = inner, inner.generation_config

    def get_input_embeddings(self):
        return self.inner.get_input_embeddings()

    def forward(self, input_ids, inputs_embeds=None, output_hidden_states=None, output_attentions=None):
        traces = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        return SimpleNamespace(**vars(self.inner(input_ids, inputs_embeds=inputs_embeds, **traces)))


class WithPictures:
    """A model that is shown a picture after each prompt's first token."""

    def __init__(self, model):
        self.model, self.get_input_embeddings = model, model.get_input_embeddings

    def generate(self, prompts, **options):
        # Rows of 2 x 3 tokens, each of 4 patches.
        pixels = [np.random.RandomState(prompt[1]).randn(24, 3, 4, 4) for prompt in prompts or PROMPTS]
        ids = prompts and [[prompt[0], *[IMAGE_TOKEN] * 6, *prompt[1:]] for prompt in prompts]
        grids = [[1, 4, 6]] * len(pixels)
        return self.model.generate(ids, pixel_values=np.concatenate(pixels), image_grid_thw=grids, **options)


def generate(model, prompts, options):
    """For each sequence its tokens, and the numbers that the options ask for beside them."""
    if options.get("inputs_embeds") and not isinstance(model, paddlegen.ExportedModel):
        ids = [[0] * (7 - len(prompt)) + prompt for prompt in prompts]
        mask = [[int(token > 0) for token in row] for row in ids]
        prompts, options = None, {**options, "inputs_embeds": model.get_input_embeddings()(ids), "attention_mask": mask}
    if "streamer" in options:
        options = options | {"streamer": Collector()}
    output = model.generate(prompts, **options, return_dict_in_generate=True)
    return [{"tokens": row, **_shown(output, index, options)} for index, row in enumerate(new_tokens(output))]


def _shown(output, row, options):
    shown, length = {}, output.lengths[row]
    if "streamer" in options and options["streamer"].steps:
        _, *steps, end = options["streamer"].steps
        shown["streamed"] = [step[row] for step in steps[:length]] + [end == "end"]
    if "top_logprobs" in options:
        shown |= {name: output[name][row, :length].tolist() for name in ("top_token_ids", "top_logprobs")}
    if "output_scores" in options:
        shown["scores"] = [step[row].tolist() for step in output.scores[:length]]
    if "output_hidden_states" in options:
        # Of each step's last token. Padding is on the left, and every row has seen a token for each step.
        shown["hidden_states"] = [[x[row, -1].tolist() for x in step] for step in output.hidden_states[:length]]
        shown["attentions"] = [[x[row, :, -1, -1].tolist() for x in step] for step in output.attentions[:length]]
    return shown


def reference(model, options):
    plain = {name: value for name, value in options.items() if name not in SPEED_ONLY}
    rows = [row for prompt in PROMPTS for row in generate(model, [prompt], plain)]
    return [row | {"streamed": [*row["tokens"], True]} for row in rows] if "streamer" in options else rows


def attempt(run, *arguments):
    """The tokens, or the text of a refusal."""
    try:
        return run(*arguments)
    except PaddlegenError as error:
        return str(error)
