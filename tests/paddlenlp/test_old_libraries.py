"""Our own models and tokenizer, on the versions of NumPy, tokenizers and huggingface_hub that PaddleNLP needs."""

import pytest

from tests.support.references import Reference


@pytest.mark.parametrize(
    "name", ["llama-bfloat16", "llama-rope-yarn", "cohere-qk-norm", "mistral", "gpt2", "t5", "bart"]
)
def test_tiny_models(recorded_model, load, tmp_path, name, backend):
    reference = Reference(f"transformers/tiny/{name}")
    recorded_model(reference, backend).save_pretrained(tmp_path)
    model = load(tmp_path, backend, seq2seq=reference.seq2seq)
    reference.check_forward(model, "left")
    for case in reference.cases.values():
        case.check(model, "right")


def test_a_chat_with_a_model_from_the_hub(smollm_on, smollm_tokenizer):
    ids = smollm_tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True
    )
    answer, _ = smollm_on("auto").generate([ids], stop_strings="Paris", tokenizer=smollm_tokenizer)
    assert smollm_tokenizer.batch_decode(answer) == ["The capital of France is Paris"]
