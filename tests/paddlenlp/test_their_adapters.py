"""LoRA adapters that PaddleNLP has just saved give its logits."""

import shutil

import numpy as np
import paddle
import pytest
from paddlenlp import transformers as nlp
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer.unified_checkpoint.load_save_single_card import save_single_card_checkpoint

from tests.loading.adapters import seeded
from tests.loading.folders import assert_refused
from tests.loading.saved_folders import rebuild
from tests.support.references import TINY_TOLERANCE, Reference
from tests.support.tiny import write_tiny

CLASSES = {"llama": nlp.LlamaForCausalLM, "qwen2": nlp.Qwen2ForCausalLM, "gpt": nlp.GPTForCausalLM}
CLASSES["t5"] = nlp.T5ForConditionalGeneration
ADAPTERS = {
    "plain": ("llama", {"target_modules": [".*_proj"]}),
    "fused": ("llama-fused", {"target_modules": [".*_proj"], "rslora": True}),
    "mixer": ("llama", {"target_modules": [".*v_proj"], "lora_use_mixer": True}),
    "trained": ("llama", {"target_modules": [".*o_proj"], "trainable_modules": [".*(norm|embed_tokens|lm_head).*"]}),
    "biases": ("qwen2", {"target_modules": [".*[qv]_proj"], "trainable_bias": "all"}),
    "gpt": ("gpt", {"target_modules": [".*[qv]_proj", ".*out_proj", ".*linear1"], "trainable_bias": "all"}),
    "gpt-fused": ("gpt-fused", {"target_modules": [".*qkv_proj"], "trainable_bias": "lora"}),
    "t5": ("t5", {"target_modules": [r".*\.(q|v|wo)"]}),
}


def logits(model, seq2seq=False):
    decoder = {"decoder_input_ids": paddle.to_tensor([[0, 8, 41]])} if seq2seq else {}
    return model(input_ids=paddle.to_tensor([[5, 99, 33, 7, 64]]), **decoder, return_dict=True).logits.numpy()


def adapted(base, saved, **options):
    """PaddleNLP's model with a trained adapter. Its base is written to `base`."""
    rebuild(base, Reference(f"paddlenlp/saved/{saved}").record)
    model = LoRAModel(CLASSES[saved.split("-")[0]].from_pretrained(str(base)), LoRAConfig(r=4, lora_alpha=6, **options))
    for seed, parameter in enumerate(model.get_trainable_state_dict().values()):
        parameter.set_value(seeded(seed, parameter.shape))
    model.eval()
    return model


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TINY_TOLERANCE)


@pytest.mark.parametrize("name", ADAPTERS)
def test_its_logits(load, tmp_path, name):
    (saved, options), base, seq2seq = ADAPTERS[name], tmp_path / "base", name == "t5"
    theirs = adapted(base, saved, **options)
    theirs.save_pretrained(str(tmp_path / "adapter"))
    expected = logits(theirs, seq2seq)
    assert np.abs(logits(load(base, seq2seq=seq2seq), seq2seq) - expected).max() > 0.01
    # The base may also be the same model as transformers saves it.
    record = Reference(f"paddlenlp/saved/{saved}").record
    others = [write_tiny(tmp_path / "other", record["tiny"], **record["overrides"])] if "llama" in saved else []
    for folder in (base, *others):
        assert_close(logits(load(folder, seq2seq=seq2seq, adapter=tmp_path / "adapter"), seq2seq), expected)


@pytest.mark.parametrize("save", [LoRAModel.save_pretrained, save_single_card_checkpoint])
def test_by_itself_and_beside_its_base(load, tmp_path, save):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    theirs = adapted(base, "llama-fused", target_modules=[".*_proj"], base_model_name_or_path=str(base))
    save(theirs, str(adapter))
    assert_close(logits(load(adapter)), logits(theirs))
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert_close(logits(load(base.rename(tmp_path / "moved"))), logits(theirs))


@pytest.mark.parametrize("option", ["pissa", "use_mora"])
def test_other_arithmetic_is_refused(load, tmp_path, option):
    adapted(tmp_path, "llama", target_modules=[".*q_proj"], **{option: True}).save_pretrained(str(tmp_path))
    assert_refused(load, tmp_path, "FOLDER/lora_config.json", option)
