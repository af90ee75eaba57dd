"""Records llama.cpp's logits and token ids for tiny GGUF files, and a file that its own tool quantized."""

import ctypes
import functools
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
import sentencepiece
import tokenizers

from tests.support.gguf_files import WIDE, dequantized_copy, tokenizer_keys, write_contents, write_gguf
from tests.text.cases import RECORDED, TEXTS
from tools.references.recording import Recording, run

_FAMILIES = ["llama", "llama-bias", "llama-rope-linear", "llama-rope-llama3", "llama-rope-yarn"]
_FAMILIES += ["qwen2", "qwen3", "ernie4_5", "cohere", "gpt2", "ernie4_5_moe", "qwen3_moe", "mixtral", "granite"]
_FAMILIES += ["granitemoe", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "gemma2", "gemma3", "phi3", "phi3-longrope"]
_FAMILIES += ["smollm3", "cohere2"]
_PRE_TOKENIZERS = """default gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4 smollm
    command-r starcoder refact codeshell exaone minerva-7b llama-bpe llama3 llama-v3 falcon3 midm-2.0 smaug-bpe dbrx
    qwen2 deepseek-r1-qwen stablelm2 megrez tekken gpt-4o llama4 deepseek-coder deepseek-v3 qwen35"""
# One text, which keeps the recording small. It has a place where any two of the pre-tokenizers differ.
_TEXT = "|".join(
    [*TEXTS, "camelCase HTTPServer ÉcoleÉté it's WE'RE a/b;\n/c $5+x=12345 whole 한국어 x\u00a0\u2003y  \n z"]
)


def _load(path: Path, vocab_only: bool = False) -> Any:
    params = llama.llama_model_default_params()
    params.vocab_only = vocab_only
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), params)):
        raise OSError(f"llama.cpp cannot load {path}")
    return model


def logits(path: Path, prompt: list[int], decoder_ids: None = None) -> np.ndarray:
    """With float32 keys and values."""
    model, params = _load(path), llama.llama_context_default_params()
    params.type_k = params.type_v = gguf.GGMLQuantizationType.F32
    params.flash_attn_type, params.n_threads, params.n_threads_batch = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED, 1, 1
    context, batch = llama.llama_init_from_model(model, params), llama.llama_batch_init(len(prompt), 0, 1)
    batch.n_tokens = len(prompt)
    for place, token in enumerate(prompt):
        batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
        batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
    if status := llama.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode returned {status}")
    shape = len(prompt), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy()


def token_ids(path: Path, texts: list[str]) -> list[list[int]]:
    vocab, rows = llama.llama_model_get_vocab(_load(path, vocab_only=True)), []
    for text in map(str.encode, texts):
        ids = (llama.llama_token * (3 * len(text) + 8))()
        rows.append(ids[: llama.llama_tokenize(vocab, text, len(text), ids, len(ids), True, True)])
    return rows


def _recording(path: Path) -> Recording:
    return Recording(SimpleNamespace(seq2seq=False, logits=functools.partial(logits, path)))


def _family(name: str, folder: Path) -> Recording:
    recording = _recording(write_gguf(folder / "model.gguf", name))
    recording.add_tiny_logits((17,))
    return recording


def _quantized(folder: Path) -> Recording:
    """The file itself, since only llama.cpp writes K-quants, and the logits of its dequantized weights."""
    source, path = write_gguf(folder / "F16.gguf", kind="F16", **WIDE), folder / "Q4_K_M.gguf"
    params = llama.llama_model_quantize_default_params()
    params.ftype, params.token_embedding_type = gguf.LlamaFileType.MOSTLY_Q4_K_M, gguf.GGMLQuantizationType.Q5_K
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(params)):
        raise OSError(f"llama.cpp cannot quantize {source}")
    recording = _recording(dequantized_copy(path, folder / "F32.gguf"))
    recording.add_tiny_logits((17,))
    recording.arrays["gguf"] = np.fromfile(path, np.uint8)
    return recording


def _tokenizer(folder: Path, metadata: dict[str, Any], variants: list[dict[str, Any]], texts: list[str]) -> Recording:
    recording, groups = _recording(folder), {}
    for variant in variants:
        keys = {"general.architecture": "llama", **metadata, **tokenizer_keys(**variant)}
        ids = token_ids(write_contents(folder / "vocabulary.gguf", keys, {}), texts)
        groups.setdefault(str(ids), {"variants": [], "ids": ids})["variants"].append(variant)
    # As text, so that a list does not take a line for each token.
    recording.record |= {"metadata": json.dumps(metadata), "texts": texts, "cases": list(groups.values())}
    return recording


def _byte_level(folder: Path) -> Recording:
    """Trained on the text unsplit, so that merges cross every boundary and each cut shows in the ids."""
    steps, trained = tokenizers.pre_tokenizers.ByteLevel, tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = steps(add_prefix_space=False, use_regex=False)
    pieces = [_TEXT[start : start + 2] for start in range(len(_TEXT))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, initial_alphabet=steps.alphabet(), show_progress=False)
    trained.train_from_iterator(pieces, trainer)
    model = json.loads(trained.to_str())["model"]
    # No merge makes "Ġwhole", so only a pre-tokenizer that looks words up finds it.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġwhole"]
    added = {"<|im_start|>": 3, "<|im_end|>": 3, "<|endoftext|>": 3, "<tool>": 4, "[PAD1]": 5, "[PAD2]": 5}
    metadata = tokenizer_keys(
        model="gpt2",
        tokens=[*tokens, *added],
        token_type=[1] * len(tokens) + list(added.values()),
        merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=len(tokens),
        eos_token_id=len(tokens) + 1,
    )
    variants = [{"pre": name} for name in _PRE_TOKENIZERS.split()]
    variants.append({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True})
    return _tokenizer(folder, metadata, variants, [_TEXT])


def _sentencepiece(folder: Path) -> Recording:
    model = sentencepiece.SentencePieceProcessor(str(RECORDED / "bpe.model"))
    ids, tests = range(len(model)), {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    tokens = [model.id_to_piece(index) for index in ids]
    types = [next((kind for kind, test in tests.items() if test(index)), 1) for index in ids]
    metadata = tokenizer_keys(
        model="llama",
        tokens=tokens,
        token_type=[4 if token == "<tool>" else kind for token, kind in zip(tokens, types, strict=True)],
        scores=[model.get_score(index) for index in ids],
    )
    return _tokenizer(folder, metadata, [{}, {"add_space_prefix": False, "add_bos_token": False}], TEXTS)


def _phi3(folder: Path) -> Recording:
    """By its model's name, llama.cpp drops the spaces after most of its special tokens."""
    tokens = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>", "<tool>", "▁", "a", "▁a"]
    tokens, types = [*tokens, *(f"<0x{byte:02X}>" for byte in range(256))], [2, 3, 4, 3, 3, 4, 1, 1, 1] + [6] * 256
    metadata = tokenizer_keys(model="llama", tokens=tokens, token_type=types)
    variants = [{"general.name": name} for name in ("Phi-3.5-mini", "phi3", "Phi 3 Mini")]
    return _tokenizer(folder, metadata, variants, [f"a{token}\n a" for token in tokens[:6]])


if __name__ == "__main__":
    llama.llama_backend_init()
    jobs = {f"tiny/{name}": functools.partial(_family, name) for name in _FAMILIES}
    jobs |= {"tokenizers/bpe": _byte_level, "tokenizers/sentencepiece": _sentencepiece, "tokenizers/phi3": _phi3}
    run(llama, jobs | {"Q4_K_M": _quantized})
