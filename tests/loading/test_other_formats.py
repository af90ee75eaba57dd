"""Adapters and GGUF files are refused by name, whichever part is asked to open them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import paddlegen
from tests.loading.folders import assert_refused
from tests.support.tensor_files import write_safetensors

WITH_TOKENIZER = Path(__file__).parents[1] / "releases/d471085/stored/llama"
MODEL_OPENERS = [paddlegen.LLM, paddlegen.AutoModelForCausalLM.from_pretrained]
OPENERS = [*MODEL_OPENERS, paddlegen.AutoConfig.from_pretrained, paddlegen.AutoTokenizer.from_pretrained]


def write_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"]}')
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    write_safetensors(folder / "adapter_model.safetensors", {name: np.ones((2, 60), np.float32)})


@pytest.mark.parametrize("opener", MODEL_OPENERS)
def test_an_adapter_beside_its_base_weights(tmp_path, opener):
    write_adapter(folder := shutil.copytree(WITH_TOKENIZER, tmp_path / "model"))
    assert_refused(opener, folder, "FOLDER", "LoRA", "adapter_config.json", "merge")


@pytest.mark.parametrize("opener", OPENERS)
def test_a_folder_as_peft_saves_it(tmp_path, opener):
    write_adapter(tmp_path)
    assert_refused(opener, tmp_path, "FOLDER", "peft", "merge")


@pytest.mark.parametrize("opener", OPENERS)
def test_a_gguf_file_and_its_folder(tmp_path, opener):
    (path := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF\x03\0\0\0")
    assert_refused(opener, path, "FOLDER is a GGUF file")
    assert_refused(opener, tmp_path, r"model-Q4_K_M\.gguf is a GGUF file")
