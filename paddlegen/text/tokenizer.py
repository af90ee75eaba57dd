"""The tokenizer: text to token ids and back, with the API of transformers and PaddleNLP."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from paddlegen.errors import InputError, OptionError
from paddlegen.text import _chat_template
from paddlegen.text._batch import BatchEncoding, batch_of, read_fields
from paddlegen.text._padding import Padding, truncates
from paddlegen.text._saving import save_files, tokenizer_files
from paddlegen.text._settings import check_overrides
from paddlegen.text._spec import Spec, compile_spec, encode, spec_json
from paddlegen.text.function_schema import tool_schemas

# What transformers writes as model_max_length where there is no limit.
_UNLIMITED = int(1e30)
_SCORES_ADVICE = " `generate` returns (ids, scores): decode only the ids, or take the model from paddlegen.hf."
_LOOSE_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class _SpecialToken:
    """An attribute such as `pad_token` or `pad_token_id`. Setting either of the pair changes both."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._role = name, name.removesuffix("_id")

    def __get__(self, tokenizer: "Tokenizer | None", owner: type) -> Any:
        if tokenizer is None:
            return self
        token = tokenizer._special_tokens.get(self._role)
        return token if token is None or self._name == self._role else tokenizer._pipeline.token_to_id(token)

    def __set__(self, tokenizer: "Tokenizer", value: Any) -> None:
        if value is None:
            tokenizer._special_tokens.pop(self._role, None)
            return
        token = value if self._name == self._role else tokenizer.convert_ids_to_tokens(value)
        if not isinstance(token, str) or tokenizer._pipeline.token_to_id(token) is None:
            raise OptionError(f"{self._name} cannot be {value!r}, which is not in the vocabulary.")
        tokenizer._special_tokens[self._role] = token


class Tokenizer:
    """Made by `AutoTokenizer.from_pretrained`. Calls change no state, so threads can share one."""

    bos_token, bos_token_id = _SpecialToken(), _SpecialToken()
    eos_token, eos_token_id = _SpecialToken(), _SpecialToken()
    unk_token, unk_token_id = _SpecialToken(), _SpecialToken()
    sep_token, sep_token_id = _SpecialToken(), _SpecialToken()
    pad_token, pad_token_id = _SpecialToken(), _SpecialToken()
    cls_token, cls_token_id = _SpecialToken(), _SpecialToken()
    mask_token, mask_token_id = _SpecialToken(), _SpecialToken()

    def __init__(self, spec: Spec, settings: dict[str, Any], name_or_path: str) -> None:
        self._spec_json = spec_json(spec)
        self._pipeline = compile_spec(self._spec_json)
        self._added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._special_tokens: dict[str, str] = settings["special_tokens"]
        self.name_or_path = name_or_path
        self.additional_special_tokens: list[str] = settings["additional_special_tokens"]
        self.chat_template: _chat_template.Templates = settings.get("chat_template")
        self.model_max_length = int(settings.get("model_max_length", _UNLIMITED))
        self.padding_side: str = settings.get("padding_side", "right")
        self.truncation_side: str = settings.get("truncation_side", "right")
        # BPE decodes spaces exactly, so clean_up_tokenization_spaces could only damage its text.
        lossless = "merges" in spec["model"]
        self.clean_up_tokenization_spaces = bool(settings.get("clean_up_tokenization_spaces")) and not lossless

    def __len__(self) -> int:
        return self._pipeline.get_vocab_size(with_added_tokens=True)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name_or_path!r}, {len(self)} tokens)"

    @property
    def vocab_size(self) -> int:
        """Unlike `len`, this leaves out tokens that were added to the vocabulary."""
        return self._pipeline.get_vocab_size(with_added_tokens=False)

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return dict(self._special_tokens)

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self._special_tokens.values(), *self.additional_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return self.convert_tokens_to_ids(self.all_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self._pipeline.get_vocab(with_added_tokens=True)

    def get_added_vocab(self) -> dict[str, int]:
        """The tokens that are matched whole, special or not."""
        return dict(self._added)

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        index = self._pipeline.token_to_id(tokens)
        return self.unk_token_id if index is None else index

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        ids = _plain(ids)
        tokens = [self._pipeline.id_to_token(index) for index in _checked_ids(ids)]
        return tokens[0] if isinstance(ids, int) else tokens

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool = True,
    ) -> BatchEncoding:
        """`input_ids` and `attention_mask` for a text or a list of texts. Tensors always have a batch axis."""
        texts = [text] if isinstance(text, str) else _plain(text)
        if not isinstance(texts, list | tuple) or not texts:
            raise InputError(f"The tokenizer takes a text or a list of texts, not {text!r:.60}.")
        check_overrides({"truncation_side": self.truncation_side})
        pads = Padding(self, padding, max_length, pad_to_multiple_of, padding_side)
        limit = (max_length or self.model_max_length) if truncates(truncation, max_length, pads) else _UNLIMITED
        fields = pads.apply({"input_ids": [self._encode(one, add_special_tokens, limit) for one in texts]})
        return batch_of(fields, isinstance(text, str), return_attention_mask, return_tensors)

    def pad(
        self,
        encoded_inputs: Any,
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        """Pads what is encoded already: a dict with `input_ids`, or a list of such dicts. It truncates nothing."""
        pads = Padding(self, padding, max_length, pad_to_multiple_of, padding_side)
        fields, single, given_as = read_fields(encoded_inputs)
        return batch_of(pads.apply(fields), single, return_attention_mask is not False, return_tensors or given_as)

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """The `input_ids` of `tokenizer(text, **options)`."""
        return self(text, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> Any:
        """The text of an id or a row of ids, or a list of texts for several rows.

        Ids beyond the vocabulary decode to nothing, since many models have more logits than their tokenizer has tokens.
        """
        ids = _plain(token_ids)
        if isinstance(ids, list | tuple) and ids and isinstance(_plain(ids[0]), list | tuple):
            return self.batch_decode(ids, skip_special_tokens, clean_up_tokenization_spaces)
        text = self._pipeline.decode(_checked_ids(ids), skip_special_tokens=bool(skip_special_tokens))
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        if clean_up_tokenization_spaces:
            for loose in _LOOSE_SPACES:
                text = text.replace(loose, loose.strip())
        return text

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> list[str]:
        return [self.decode(row, skip_special_tokens, clean_up_tokenization_spaces) for row in _plain(sequences)]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        documents: Sequence[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        padding: bool | str = False,
        padding_side: str | None = None,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        **variables: Any,
    ) -> Any:
        """The ids of a list of messages, or of each of several lists. `tokenize=False` gives the text.

        A tool is a JSON schema or a Python function. Other keywords, such as `enable_thinking`, go to the template.
        """
        if add_generation_prompt and continue_final_message:
            raise OptionError("add_generation_prompt starts a new message, so it excludes continue_final_message.")
        template = _chat_template.choose(self.chat_template, chat_template, tools is not None, self.name_or_path)
        _chat_template.check_variables(template, variables)
        variables = {
            **self._special_tokens,
            **variables,
            "tools": None if tools is None else tool_schemas(tools),
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
        }

        def render(messages: Any) -> str:
            return _chat_template.render(template, messages, continue_final_message, variables)

        text = list(map(render, conversation)) if _chat_template.is_batch(conversation) else render(conversation)
        if not tokenize:
            return text
        # The template writes its own special tokens, including BOS, so none are added here.
        batch = self(
            text,
            add_special_tokens=False,
            padding=padding,
            padding_side=padding_side,
            truncation=truncation,
            max_length=max_length,
            return_tensors=return_tensors,
        )
        return batch if return_dict else batch["input_ids"]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes tokenizer.json and tokenizer_config.json, which transformers loads too."""
        save_files(tokenizer_files(self), folder)

    def _encode(self, text: Any, add_special_tokens: bool, limit: int) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"The tokenizer takes text, not {text!r:.60}.")
        ids = encode(self._pipeline, text, bool(add_special_tokens))
        if len(ids) <= limit:
            return ids
        before, body, after = self._parts(text) if add_special_tokens else ([], ids, [])
        excess = len(ids) - limit
        if excess > len(body):
            raise OptionError(f"max_length={limit} leaves no room for the {len(ids) - len(body)} special tokens.")
        return before + (body[excess:] if self.truncation_side == "left" else body[:-excess]) + after

    def _parts(self, text: str) -> tuple[list[int], list[int], list[int]]:
        """The special ids that go before a text, its own ids, and those that go after it."""
        whole, body = self.encode(text), self.encode(text, add_special_tokens=False)
        start = next(start for start in range(len(whole) + 1) if whole[start : start + len(body)] == body)
        return whole[:start], body, whole[start + len(body) :]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _checked_ids(ids: Any) -> list[int]:
    try:
        # Plain ints take the short way, since stop strings decode at every step.
        checked = [x if type(x) is int else operator.index(_plain(x)) for x in ([ids] if isinstance(ids, int) else ids)]
    except TypeError:
        may_be_score = isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], float)
        raise InputError(f"Token ids are whole numbers, not {ids!r:.60}.{_SCORES_ADVICE * may_be_score}") from None
    for index in (min(checked), max(checked)) if checked else ():
        if not 0 <= index < 2**32:
            raise InputError(f"{index} is not a token id.")
    return checked
