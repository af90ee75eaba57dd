"""What a GGUF file's metadata says about tokens: the vocabulary, the special tokens and the chat templates."""

from typing import Any

from paddlegen.checkpoint.gguf.header import Header
from paddlegen.errors import CheckpointError

# The values of `token_type`, which are SentencePiece's.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# The keys' names for the special tokens. The misspelling is the format's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Converters keep only one of a model's end tokens, so llama.cpp knows the others by their spelling.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_END_TOKENS |= {"<EOT>", "<｜end▁of▁sentence｜>"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


def has_tokenizer(header: Header) -> bool:
    return _model(header) not in ("none", "no_vocab")


def vocabulary(header: Header) -> dict[str, Any]:
    tokens, types = _tokens(header)
    scores = _for_each(header, "scores", tokens, 0.0)
    # Converters pad the vocabulary to the embedding's size.
    named = {_token_id(header, name) for name in _ROLES.values()}
    while tokens and types[len(tokens) - 1] == UNUSED and len(tokens) - 1 not in named:
        tokens.pop()
    return {
        "name": header.get("general.name", str, ""),
        "model": _model(header),
        "pre": header.get(f"{_PREFIX}pre", str, None),
        "tokens": tokens,
        "types": types[: len(tokens)],
        "scores": scores[: len(tokens)],
        "merges": header.get_list(f"{_PREFIX}merges", str, []),
        "add_space_prefix": header.get(f"{_PREFIX}add_space_prefix", bool, True),
    }


def tokenizer_config(header: Header) -> dict[str, Any]:
    tokens, ids = _tokens(header)[0], {role: _token_id(header, name) for role, name in _ROLES.items()}
    names = header.get_list(f"{_TEMPLATE}s", str, [])
    templates = {name: header.get(f"{_TEMPLATE}.{name}", str) for name in names}
    default = header.get(_TEMPLATE, str, None)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which has no defaults of a family
        **{f"{role}_token": tokens[index] for role, index in ids.items() if index is not None},
        **{flag: header.get(_PREFIX + flag, bool, None) for flag in ("add_bos_token", "add_eos_token")},
        "chat_template": templates | ({"default": default} if default else {}) if templates else default,
    }


def token_ids(header: Header) -> dict[str, Any]:
    """The special tokens of a model's config."""
    ends = [_token_id(header, name) for name in ("eos", "eot", "eom")]
    if has_tokenizer(header):
        ends += [index for index, token in enumerate(header.get_list(f"{_PREFIX}tokens", str)) if token in _END_TOKENS]
    ends = [index for index in dict.fromkeys(ends) if index is not None]
    return {
        "bos_token_id": _token_id(header, "bos"),
        "pad_token_id": _token_id(header, "padding"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def generation_config(header: Header) -> dict[str, Any]:
    stated = {option: header.get(f"general.sampling.{name}", float, 0) for name, option in _SAMPLING.items()}
    # To llama.cpp, zero or less means that the option is off.
    return token_ids(header) | {option: value for option, value in stated.items() if value > 0}


def _model(header: Header) -> str:
    return header.get(f"{_PREFIX}model", str, "none")


def _tokens(header: Header) -> tuple[list[str], list[int]]:
    """The tokens and their types."""
    tokens = [text or f"[EMPTY_{index}]" for index, text in enumerate(header.get_list(f"{_PREFIX}tokens", str))]
    types = zip(tokens, _for_each(header, "token_type", tokens, NORMAL), strict=True)
    return tokens, [CONTROL if token in _END_TOKENS else kind for token, kind in types]


def _for_each(header: Header, name: str, tokens: list[str], default: Any) -> list[Any]:
    values = header.get_list(_PREFIX + name, type(default), [default] * len(tokens))
    if len(values) != len(tokens):
        raise CheckpointError(f"{header.path} has {len(tokens)} tokens, but {len(values)} values in {_PREFIX}{name}.")
    return values


def _token_id(header: Header, name: str) -> int | None:
    key = f"{_PREFIX}{name}_token_id"
    index = header.get(key, int, _SENTENCEPIECE_IDS.get(name) if _model(header) == "llama" else None)
    if index in (None, -1, 2**32 - 1):
        return None
    if has_tokenizer(header) and not 0 <= index < (count := len(header.get_list(f"{_PREFIX}tokens", str))):
        raise CheckpointError(f"{header.path} has {count} tokens, but its {key} is {index}.")
    return index
