"""The ids that the systems are given."""

import random
from pathlib import Path
from typing import Any

from .workloads import Workload

TEXTS = Path(__file__).with_name("texts")
# Ids this near either end of a vocabulary are special in one model or another.
_RESERVED_IDS = 256
_COMPARED_TOKENS = 512


def _tokenizer(folder: Path) -> Any:
    from paddlegen import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def _text(name: str) -> str:
    return (TEXTS / f"{name}.txt").read_text(encoding="utf-8").strip()


def for_workload(workload: Workload, folder: Path, vocab_size: int) -> list[list[int]]:
    """Random ids are new in every call, so that no cache knows them."""
    if workload.task:
        messages = [{"role": "user", "content": _text(workload.task)}]
        return [_tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True)]
    ids = range(_RESERVED_IDS, vocab_size - _RESERVED_IDS)
    prefix = random.Random(0).choices(ids, k=workload.prefix)
    return [prefix + random.choices(ids, k=length - len(prefix)) for length, _ in workload.shapes]


def for_divergence(folder: Path, kind: str) -> list[int]:
    text = _text("opticks") if kind == "prose" else TEXTS.with_name("limits.c").read_text(encoding="utf-8")
    return _tokenizer(folder).encode(text)[:_COMPARED_TOKENS]


def for_perplexity(folder: Path) -> list[int]:
    return _tokenizer(folder).encode(_text("opticks"))
