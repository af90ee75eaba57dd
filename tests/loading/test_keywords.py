"""transformers' keywords of `from_pretrained`, and what scripts ask of a loaded model, in both entry points."""

import paddle
import pytest

import paddlegen
from paddlegen import hf
from paddlegen.errors import PaddlegenWarning
from tests.loading.folders import assert_is_tiny, assert_refused
from tests.support.tiny import TINY, edit_json


@pytest.fixture(params=[paddlegen, hf], ids=["paddlegen", "hf"])
def entry(request, load):
    """After `load`, which sets the device."""
    return request.param


def test_keywords_that_change_nothing(entry, tiny):
    folder, here = tiny(), paddle.get_device()
    idle = {"trust_remote_code": True, "attn_implementation": "sdpa", "low_cpu_mem_usage": True, "config": None}
    for device_map in ("auto", here, {"": here}, {"model": here, "lm_head": paddle.ones([1]).place}, None):
        keywords = {**idle, "use_safetensors": True, "torch_dtype": "auto", "device_map": device_map}
        model = entry.AutoModelForCausalLM.from_pretrained(folder, **keywords)
    assert_is_tiny(model, "llama")
    assert entry.AutoConfig.from_pretrained(folder, trust_remote_code=True) == model.config


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"device_map": "xpu:0"}, "set_device"),
        ({"device_map": 7}, "set_device"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "parallel="),
        ({"use_safetensors": False}, "rules out"),
        ({"trust_remote_code": "yes"}, "True or False"),
        ({"config": {"model_type": "llama"}}, "AutoConfig"),
    ],
    ids=str,
)
def test_values_that_would_change_something(entry, tiny, keywords, cause):
    assert_refused(entry.AutoModelForCausalLM.from_pretrained, tiny(), *keywords, cause, **keywords)


def test_a_folders_code_is_never_run(entry, tiny):
    folder = tiny(auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    for auto in (entry.AutoConfig, entry.AutoModelForCausalLM):
        with pytest.warns(PaddlegenWarning, match="code of its own, which paddlegen does not run"):
            auto.from_pretrained(folder, trust_remote_code=True)
    edit_json(folder / "config.json", model_type="own")
    assert_refused(entry.AutoModelForCausalLM.from_pretrained, folder, "'own'", "does not run a checkpoint's own code")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("stored", ["kept", "removed"])
def test_a_given_config_replaces_the_checkpoints(entry, tiny, stored):
    folder = tiny()
    config = entry.AutoConfig.from_pretrained(folder)
    config.rope_scaling, config.eos_token_id = TINY["llama-rope-yarn"]["rope_scaling"], 9
    if stored == "removed":
        (folder / "config.json").unlink()
    model = entry.AutoModelForCausalLM.from_pretrained(folder, config=config)
    assert_is_tiny(model, "llama-rope-yarn")
    config.vocab_size = 5
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (101, 9)


def test_a_given_config_must_fit_the_weights_and_the_class(entry, tiny):
    folder, other = tiny(), entry.AutoConfig.from_pretrained(tiny(intermediate_size=80))
    assert_refused(entry.AutoModelForCausalLM.from_pretrained, folder, "shape", "80", config=other)
    assert_refused(entry.Qwen2ForCausalLM.from_pretrained, folder, "needs a Qwen2Config", config=other)


def test_device_dtype_and_to(entry, tiny):
    model = entry.AutoModelForCausalLM.from_pretrained(tiny(), torch_dtype=paddle.bfloat16)
    ids = paddle.to_tensor([[5, 6]]).to(model.device)
    assert (model.device, model.dtype) == (ids.device, paddle.bfloat16)
    for target in (model.device, ids.place, paddle.get_device(), model.dtype, "bfloat16"):
        assert model.to(target) is model
    for change in (lambda: model.to("cuda:7"), lambda: model.cuda(7), lambda: model.to(paddle.float16)):
        with pytest.raises(ValueError, match=f"it is bfloat16 on {ids.device}. Call paddle.set_device"):
            change()


def test_a_subclass_may_have_its_own_device_and_dtype(tiny):
    class Mine(paddlegen.LlamaForCausalLM):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            self.device, self.dtype = "mine", "too"

    model = Mine.from_pretrained(tiny())
    assert (model.device, model.dtype) == ("mine", "too")
