"""`AutoProcessor`: a tokenizer and an image processor together, which make a model's inputs as transformers' do."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen import _paddle
from paddlegen.checkpoint.opening import FILE_OPTIONS, open_checkpoint
from paddlegen.errors import InputError, OptionError
from paddlegen.images.auto import image_processor_of, save_image_processor
from paddlegen.images.processing import ImageProcessor
from paddlegen.text._batch import BatchEncoding
from paddlegen.text._chat_template import choose, is_batch
from paddlegen.text._saving import save_files, tokenizer_files
from paddlegen.text._settings import check_overrides
from paddlegen.text.auto import tokenizer_of
from paddlegen.text.image_parts import take_images
from paddlegen.text.messages import for_template
from paddlegen.text.tokenizer import Tokenizer

_TOKENIZING = ("padding", "padding_side", "truncation", "max_length", "return_tensors", "images_kwargs")


class Processor:
    """Made by `AutoProcessor.from_pretrained`. Threads can share one."""

    def __init__(self, tokenizer: Tokenizer, image_processor: ImageProcessor) -> None:
        self.tokenizer, self.image_processor = tokenizer, image_processor
        self.decode, self.batch_decode = tokenizer.decode, tokenizer.batch_decode

    @property
    def image_token(self) -> str:
        return self.image_processor.placeholder

    def __call__(self, images: Any = None, text: Any = None, **options: Any) -> BatchEncoding:
        """The model's inputs for a text or a list of texts, each with one `image_token` for each of its images.

        `images` is one image, a list of all in their order, or a list for each text. `options` are the tokenizer's and
        the image processor's, which may also be given as `images_kwargs`.
        """
        texts = [text] if isinstance(text, str) else text
        if not isinstance(texts, list | tuple) or not texts or not all(isinstance(each, str) for each in texts):
            raise InputError(f"The processor needs a text or a list of texts as text=, not {text!r:.60}.")
        own = {name: options.pop(name) for name in self.image_processor.options if name in options}
        processor = self.image_processor.with_options(options.pop("images_kwargs", None)).with_options(own)
        counts = [each.count(self.image_token) for each in texts]
        read = [processor.read(given) for given in _for_each_text(images, counts, self.image_token)]
        if not any(each.pictures for each in read):
            return self.tokenizer(texts, **options)
        batch = self.tokenizer([each.expand(one) for each, one in zip(read, texts, strict=True)], **options)
        arrays = processor.arrays([each.pictures for each in read])
        if options.get("return_tensors") == "pd":
            arrays = {name: _paddle.require().to_tensor(array) for name, array in arrays.items()}
        return BatchEncoding(batch | arrays)

    def apply_chat_template(
        self, conversation: Sequence[Any], *, tokenize: bool = False, return_dict: bool = False, **options: Any
    ) -> Any:
        """The text of a list of messages, or of each of several lists. `options` are the tokenizer's.

        With `tokenize` it reads the images of the messages' parts, and with `return_dict` gives all the model's inputs.
        """
        several = is_batch(conversation)
        tokenizing = {name: options.pop(name) for name in _TOKENIZING if name in options}
        tokenizing |= options.pop("processor_kwargs", None) or {}
        tokenizer, has_tools = self.tokenizer, options.get("tools") is not None
        template = choose(tokenizer.chat_template, options.get("chat_template"), has_tools, tokenizer.name_or_path)
        texts, images = [], []
        for messages, own in map(take_images, conversation if several else [conversation]):
            texts.append(tokenizer.apply_chat_template(for_template(messages, template), tokenize=False, **options))
            images.append(own)
        if not tokenize:
            return texts if several else texts[0]
        batch = self(images, texts, add_special_tokens=False, **tokenizing)
        return batch if return_dict else batch["input_ids"]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes files that transformers loads too. Its processors want the image token, and the template by itself."""
        texts = tokenizer_files(self.tokenizer, image_token=self.image_token)
        if isinstance(self.tokenizer.chat_template, str):
            texts["chat_template.jinja"] = self.tokenizer.chat_template
        save_files(texts, folder)
        save_image_processor(self.image_processor, folder)


class AutoProcessor:
    """Reads the tokenizer and the image processor's settings. It never runs code from a checkpoint."""

    @staticmethod
    def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> Processor:
        """`options` are those of `AutoTokenizer.from_pretrained` and of the image processor, such as `max_pixels`."""
        files = open_checkpoint(name_or_folder, **{name: options.pop(name) for name in FILE_OPTIONS if name in options})
        if (image_processor := image_processor_of(files)) is None:
            raise files.missing("preprocessor_config.json of an idefics3, smolvlm or paddleocr_vl model")
        own = {name: options.pop(name) for name in image_processor.options if name in options}
        overrides = {name: value for name, value in options.items() if name not in ("use_fast", "trust_remote_code")}
        check_overrides(overrides)
        return Processor(tokenizer_of(files, overrides), image_processor.with_options(own))


def _for_each_text(images: Any, counts: list[int], placeholder: str) -> list[Sequence[Any]]:
    if images is None:
        return [[]] * len(counts)
    if not isinstance(images, list | tuple):
        images = list(images) if isinstance(images, np.ndarray) and images.ndim == 4 else [images]
    if images and all(isinstance(each, list | tuple) for each in images):
        if len(images) != len(counts):
            raise OptionError(f"images has {len(images)} lists, but there are {len(counts)} texts.")
        return list(images)
    if len(images) != sum(counts):
        raise InputError(f"The texts need one {placeholder} for each of the {len(images)} images, not {sum(counts)}.")
    return [images[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]
