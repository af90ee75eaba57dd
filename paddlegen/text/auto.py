"""Load the tokenizer of a folder or a hub name."""

import json
import os
from pathlib import Path
from typing import Any

from paddlegen.checkpoint.gguf.files import VOCABULARY
from paddlegen.checkpoint.opening import open_checkpoint
from paddlegen.errors import CheckpointError, PaddlegenError, PaddlegenWarning
from paddlegen.hub import ModelFiles
from paddlegen.text import _byte_level
from paddlegen.text._families import FAMILIES, family_name
from paddlegen.text._gguf import from_gguf
from paddlegen.text._sentencepiece import from_sentencepiece
from paddlegen.text._settings import check_overrides, read_settings
from paddlegen.text._spec import Spec
from paddlegen.text._special_tokens import add_tokens, frame_texts, sentinels_of
from paddlegen.text._template_files import read_chat_template
from paddlegen.text.tokenizer import Tokenizer

_MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


class AutoTokenizer:
    """Reads the tokenizer files that transformers and PaddleNLP save, and GGUF files. It never runs code from them."""

    @staticmethod
    def from_pretrained(
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        token: str | bool | None = None,
        subfolder: str | None = None,
        gguf_file: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        use_fast: bool | None = None,
        trust_remote_code: bool | None = None,
        **overrides: Any,
    ) -> Tokenizer:
        """`overrides`, such as `padding_side="left"`, replace fields of tokenizer_config.json.

        `use_fast` and `trust_remote_code` change nothing: there is one kind of tokenizer, and no code is run.
        """
        check_overrides(overrides)
        files = open_checkpoint(
            name_or_folder,
            revision=revision,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
            token=token,
            subfolder=subfolder,
            gguf_file=gguf_file,
            adapter=adapter,
        )
        return tokenizer_of(files, overrides)


def tokenizer_of(files: ModelFiles, overrides: dict[str, Any]) -> Tokenizer:
    main = next(filter(files.has, ("tokenizer.json", *_MODEL_FILES, "vocab.json", VOCABULARY)), None)
    if main is None:
        raise files.missing("tokenizer (tokenizer.json, vocab.json with merges.txt, or a SentencePiece model)")
    stated = read_settings(files)
    if stated.get("split_special_tokens"):
        raise CheckpointError(f"{files.path('tokenizer_config.json')}: split_special_tokens is not supported.")
    stated["chat_template"] = read_chat_template(files, stated.get("chat_template"))
    stated |= overrides
    try:
        return _load(files, main, stated, reframe=bool(overrides.keys() & {"add_bos_token", "add_eos_token"}))
    except (PaddlegenError, PaddlegenWarning):
        raise
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise CheckpointError(f"{files.path(main)} does not describe a tokenizer: {cause}.") from error


def _load(files: ModelFiles, main: str, stated: dict[str, Any], reframe: bool) -> Tokenizer:
    kind = stated.get("tokenizer_class")
    if not kind and files.has("config.json"):
        config = files.read_json("config.json")
        kind = config.get("tokenizer_class") or config.get("model_type")
    name = family_name(str(kind))
    source, complete, defaults = files.path(main), main == "tokenizer.json", FAMILIES[name].settings if name else {}

    if complete:
        spec = files.read_json(main)
        if name == "t5":
            # Flan-T5's tokenizer.json makes a token of trailing spaces, which SentencePiece dropped in training.
            spec["pre_tokenizer"] = _after_whitespace_split(spec["pre_tokenizer"])
    elif main == VOCABULARY:
        spec, defaults = from_gguf(files.read_json(main), source)
    elif name:
        spec = _convert(files, source, name, stated)
    else:
        what = f"the rules of {kind!r} are unknown" if kind else "neither a tokenizer_class nor a model_type is given"
        raise CheckpointError(f"{files.name} has no tokenizer.json, and {source.name} is not enough: {what}.")
    settings = add_tokens(spec, stated, defaults, files.name)
    prepends = '"Prepend"' in json.dumps(spec.get("normalizer"))
    for token in spec["added_tokens"]:
        if main in _MODEL_FILES or (prepends and token["special"]):
            # Normalizing would prepend SentencePiece's dummy prefix, so the token would match only after a space.
            token["normalized"] = False
    if reframe or not complete:
        frame_texts(spec, settings)
    tokenizer = Tokenizer(spec, settings, files.name)
    for token in spec["added_tokens"]:
        # `tokenizers` renumbers added tokens consecutively, so a gap in the file's ids would silently shift them.
        if (found := tokenizer.convert_tokens_to_ids(token["content"])) != token["id"]:
            raise CheckpointError(
                f"{source} gives the added token {token['content']!r} the id {token['id']}, but its place among "
                f"the tokens gives it {found}."
            )
    return tokenizer


def _convert(files: ModelFiles, source: Path, family: str, stated: dict[str, Any]) -> Spec:
    add_prefix_space = stated.get("add_prefix_space")
    if stated.get("do_lower_case"):
        raise CheckpointError(f"{files.name} has no tokenizer.json, and do_lower_case is not supported without one.")
    if source.name == "vocab.json":
        return _byte_level.from_merges(source, files.path("merges.txt"), FAMILIES[family], bool(add_prefix_space))
    if family == "llama3":
        return _byte_level.from_llama3_tiktoken(source, FAMILIES[family])
    # `legacy` applies only to transformers' tokenizer.model. PaddleNLP, whose file has another name, ignores it.
    prefix_only_first = source.name == "tokenizer.model" and stated.get("legacy") is False
    sentinels = sentinels_of(FAMILIES[family].settings | stated)
    return from_sentencepiece(source, sentinels[::-1], add_prefix_space, prefix_only_first)


def _after_whitespace_split(step: Spec) -> Spec:
    if step["type"] != "Metaspace":
        return step
    return {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, step]}
