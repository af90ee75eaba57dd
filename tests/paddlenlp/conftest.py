"""These tests need PaddleNLP, and with it old versions of NumPy, tokenizers and huggingface_hub."""

import functools

import pytest
from paddlenlp import transformers as nlp

import paddlegen
from tests.loading.saved_folders import rebuild
from tests.support.references import Reference

CLASSES = {
    "llama": nlp.LlamaForCausalLM,
    "qwen2": nlp.Qwen2ForCausalLM,
    "gpt": nlp.GPTForCausalLM,
    "t5": nlp.T5ForConditionalGeneration,
}


class Family:
    """One folder that PaddleNLP saved, loaded in three ways."""

    def __init__(self, name, folder, load):
        self.reference = Reference(f"paddlenlp/saved/{name}")
        self.folder = str(rebuild(folder, self.reference.record))

        class Fast(paddlegen.GenerationMixin, CLASSES[name]):
            pass

        self.theirs, self.fast = (cls.from_pretrained(self.folder) for cls in (CLASSES[name], Fast))
        self.theirs.eval()
        self.fast.eval()
        # Its searches need this, and only its `generate` sets it.
        self.theirs.is_encoder_decoder = self.reference.seq2seq
        self.ours = load(self.folder, seq2seq=self.reference.seq2seq)


@pytest.fixture(scope="session")
def families(tmp_path_factory, load):
    return functools.cache(lambda name: Family(name, tmp_path_factory.mktemp(name), load))


@pytest.fixture(params=CLASSES)
def family(request, families):
    return families(request.param)


@pytest.fixture
def llama(families):
    return families("llama")
