"""Record what other libraries' tokenizers do, so that the tests can compare without them.

Run each from the project's root, in an environment that has the library:

    python -m tools.record_tokenizers transformers
    python -m tools.record_tokenizers paddlenlp
"""

import argparse
import base64
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from paddlegen.hub import ModelFiles
from tests.text import cases

_GPT2_FILES = {"vocab.json": ["gpt2", "vocab.json"], "merges.txt": ["gpt2", "merges.txt"]}
_OLD_TEMPLATE = {
    "system": "Rules.\n",
    "conversation": ["[{{ index }}] Q: {{ user }}\n A: ", "{{ bot }}{% if is_first %}!{% endif %}</s>\n"],
    "query": " [{{ index }} of {{ length }}] Q: {{ query }}\n",
}


def record_transformers() -> dict[str, Any]:
    import transformers

    results = {}
    for name, repository in cases.HUB.items():
        # AutoTokenizer would drop the rule in SmolLM2's tokenizer.json that splits digits off.
        loader = transformers.PreTrainedTokenizerFast if name == "smollm" else transformers.AutoTokenizer
        questions = [cases.attributes, cases.texts, cases.calls, *([cases.chats] if name == "smollm" else [])]
        results[name] = {ask.__name__: ask(loader.from_pretrained(repository)) for ask in questions}
    return results


def record_paddlenlp() -> dict[str, Any]:
    from paddlenlp import transformers as nlp

    _train_sentencepiece("bpe", normalization_rule_name="identity", remove_extra_whitespaces=False, byte_fallback=True)
    _train_sentencepiece("unigram", normalization_rule_name="identity", add_dummy_prefix=False)
    _write_ranks()
    llama = "sentencepiece.bpe.model"
    sources = {
        "gpt": (nlp.GPTTokenizer, _GPT2_FILES),
        "qwen2": (nlp.Qwen2Tokenizer, _GPT2_FILES),
        "bart": (nlp.BartTokenizer, {name: ["bart", name] for name in _GPT2_FILES}),
        "t5": (nlp.T5Tokenizer, {"spiece.model": ["t5", "spiece.model"]}),
        "llama": (nlp.LlamaTokenizer, {llama: ["recorded", "bpe.model"]}),
        "llama-unigram": (nlp.LlamaTokenizer, {llama: ["recorded", "unigram.model"]}),
        "llama3": (nlp.Llama3Tokenizer, {"tokenizer.model": ["recorded", "ranks.model"]}),
    }
    results = {}
    for name, (kind, vocabulary) in sources.items():
        with tempfile.TemporaryDirectory() as scratch:
            given, saved = cases.fill(Path(scratch, "given"), vocabulary), Path(scratch, "saved")
            tokenizer = kind(*(str(given / file) for file in vocabulary))
            if name == "llama":
                tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"], "pad_token": "[PAD]"})
                tokenizer.eos_token = "<|im_start|>"
                tokenizer.init_chat_template(_OLD_TEMPLATE)
            tokenizer.save_pretrained(str(saved))
            tokenizer = kind.from_pretrained(str(saved))
            small = {
                path.name: json.loads(path.read_bytes()) for path in saved.iterdir() if path.name not in vocabulary
            }
        texts = [*cases.PLAIN_TEXTS[2:], f"one{tokenizer.eos_token}two[PAD]three<extra_id_3>four"]
        results[name] = {
            "files": vocabulary | dict(sorted(small.items())),
            "attributes": {"len": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
            "ids": {text: tokenizer(text)["input_ids"] for text in texts},
        }
        if name == "llama":
            contents = [message["content"] for message in cases.DIALOGUE]
            results[name]["chat"] = tokenizer.chat_template([contents[:2], contents[2:]])
    return results


def _train_sentencepiece(algorithm: str, **rules: Any) -> None:
    import sentencepiece

    model = io.BytesIO()
    lines = [*Path("LICENSE").read_text().splitlines(), *["北京欢迎"] * 20]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=algorithm,
        vocab_size=600 if rules.get("byte_fallback") else 300,
        user_defined_symbols=["[sep]", "<tool>"],
        num_threads=1,
        minloglevel=2,
        **rules,
    )
    (cases.RECORDED / f"{algorithm}.model").write_bytes(model.getvalue())


def _write_ranks() -> None:
    """GPT-2's first tokens, in the form of Llama 3's file."""
    from paddlenlp.transformers.gpt.tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocab = ModelFiles(cases.HUB["gpt2"]).read_json("vocab.json")
    tokens = [bytes(byte_of[letter] for letter in token) for token in sorted(vocab, key=vocab.__getitem__)[:1200]]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (cases.RECORDED / "ranks.model").write_text("".join(lines))


def main() -> None:
    recorders = {"transformers": record_transformers, "paddlenlp": record_paddlenlp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=recorders)
    library = parser.parse_args().library
    cases.RECORDED.mkdir(exist_ok=True)
    # A line for each tokenizer keeps the file small and its diffs local.
    lines = [f'"{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in recorders[library]().items()]
    (cases.RECORDED / f"{library}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
