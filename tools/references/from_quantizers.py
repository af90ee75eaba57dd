"""Has each quantized format's own tool write a tiny folder, and records transformers' logits for the weights that the
same tool dequantizes from it, in float32. docs/quantized-folders.md says what to install.
"""

import argparse
import copy
import fnmatch
import functools
import importlib.metadata
import importlib.util
import io
import json
import sys
import tempfile
import types
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.references import FOLDER
from tests.support.tiny import write_tiny

PROMPT = [5, 17, 3, 30, 9, 9, 21, 12]
# GPTQ's packers need widths that are multiples of 32. Two ranks cut the 96 inner inputs within a group.
_SMALL = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_SMALL |= {"hidden_size": 32, "intermediate_size": 96}
_WIDE = _SMALL | {"hidden_size": 64, "num_attention_heads": 4}
_SHORT = _SMALL | {"intermediate_size": 64, "tie_word_embeddings": True}
_ODD = _SHORT | {"hidden_size": 20, "intermediate_size": 27, "num_key_value_heads": 1}
_GPT2 = {"vocab_size": 32, "n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2, "n_positions": 16}


def _bare(*packages):
    """Lets a package's modules be imported without its `__init__`, which needs a GPU or an older transformers."""
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def _layers(model, head=False):
    linear = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    return {name: each for name, each in linear.items() if head or name != "lm_head"}


def _save(model, folder, settings, tensors=None):
    tensors = dict(tensors or model.state_dict())
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    if settings:
        model.config.quantization_config = settings
    model.config.save_pretrained(folder)


def _run_gptq(model, name, bits, group_size, sym, desc_act):
    """Rounds a layer's weights in place by AutoGPTQ's algorithm. Returns the scales, zero points and `g_idx`."""
    _bare("auto_gptq")
    from auto_gptq.quantization import GPTQ

    layer = model.get_submodule(name)
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    with layer.register_forward_hook(lambda _, inputs, output: solver.add_batch(inputs[0], output)):
        model(torch.randint(32, (16, 16), generator=torch.Generator().manual_seed(0)))
    with mock.patch("torch.cuda.synchronize"):
        return solver.fasterquant(group_size=group_size, actorder=desc_act)


def _sizes(layer):
    return layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.shape[::-1]


def _replace(model, packed, matrices):
    """Puts the packed layers in. `matrices` are [inputs, outputs], and come back as the model would hold them."""
    weights = {}
    for name, layer in packed.items():
        weights[name] = matrices[name] if isinstance(model.get_submodule(name), Conv1D) else matrices[name].T
        model.set_submodule(name, layer)
    return weights


def auto_gptq(model, folder, bits, group_size, sym, desc_act, always_bias=False):
    _bare("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    packed, matrices = {}, {}
    for name, layer in _layers(model).items():
        numbers = _run_gptq(model, name, bits, group_size, sym, desc_act)
        packed[name] = QuantLinear(bits, group_size, *_sizes(layer), always_bias or layer.bias is not None)
        packed[name].pack(layer, *numbers)
        wide = copy.deepcopy(packed[name]).float()
        wide.bias = None
        matrices[name] = wide(torch.eye(wide.infeatures))
    weights = _replace(model, packed, matrices)
    settings = transformers.GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act)
    _save(model, folder, settings.to_dict())
    return weights


def gptqmodel(model, folder, **fields):
    _bare("gptqmodel", "gptqmodel.models")
    # These bring in its thread pools and all its GPU kernels, of which packing needs none.
    for name in ("looper.named_module", "utils.importer", "utils.hf", "nn_modules.qlinear.exllamav2_awq"):
        sys.modules.setdefault(f"gptqmodel.{name}", mock.Mock())
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, packed, matrices = QuantizeConfig(**fields, offload_to_disk=False), {}, {}
    for name, layer in _layers(model, config.lm_head).items():
        if config.dynamic_get(name) is False:
            continue
        keys = ("bits", "group_size", "sym", "desc_act")
        own = [config.dynamic_get(name, key, getattr(config, key)) for key in keys]
        if not own[2]:
            layer.weight[1::5].abs_()  # such rows have the zero point 0, which the first format cannot hold plainly
        numbers = _run_gptq(model, name, *own)
        packed[name] = TorchLinear(*own, *_sizes(layer), bias=layer.bias is not None)
        packed[name].pack_original(layer, *numbers)
        matrices[name] = copy.deepcopy(packed[name]).float().dequantize_weight()
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed[name], config)
    weights = {name: layer.weight for name, layer in _layers(model, True).items()}
    weights |= _replace(model, packed, matrices)
    _save(model, folder, json.loads(json.dumps(config.to_dict())))
    return weights


def autoawq(model, folder, group_size, kept=None):
    _bare("awq", "awq.models")
    # These two find the activations' scales, which end up in the weights and norms and leave no trace in the format.
    with mock.patch.dict(sys.modules, {"awq.utils.calib_data": mock.Mock(), "awq.quantize.scale": mock.Mock()}):
        from awq.models._config import AwqConfig
        from awq.quantize.quantizer import AwqQuantizer
        from awq.utils.module import exclude_layers_to_not_quantize
        from awq.utils.packing_utils import dequantize_gemm

    config = AwqConfig(q_group_size=group_size, modules_to_not_convert=kept)
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    vars(quantizer).update(w_bit=4, group_size=group_size, zero_point=True, version="gemm")
    layers = exclude_layers_to_not_quantize(_layers(model), kept)
    quantizer._apply_quant(model, layers)
    _save(model, folder, config.to_transformers_dict())
    packed = {name: model.get_submodule(name) for name in layers}
    return {name: dequantize_gemm(x.qweight, x.qzeros, x.scales.float(), 4, group_size).T for name, x in packed.items()}


def _calibrate(model, groups, **fields):
    """Sets the scales that llm-compressor's min-max observer would find."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, **{"ignore": ["lm_head"], **fields}))
    for name, tensor in model.named_parameters():
        if name.endswith("_scale"):
            tensor.fill_(0.25)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        args, weight = layer.quantization_scheme.weights, layer.weight
        outputs, inputs = weight.shape
        if hasattr(layer, "weight_g_idx"):
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            layer.weight_g_idx[order] = (torch.arange(inputs) // args.group_size).int()
            weight = weight[:, order]
        block = args.block_structure or [outputs if args.strategy == "tensor" else 1, args.group_size or inputs]
        low, high = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None].float(), block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        for tensor, value in zip((layer.weight_scale, layer.weight_zero_point), calculate_qparams(low, high, args)):  # noqa: B905
            tensor.copy_(value.reshape(tensor.shape))
    return layers


def compressed_tensors(model, folder, *groups, **fields):
    from compressed_tensors import ModelCompressor

    layers = _calibrate(model, groups, **fields)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(model, folder, None)
    compressor.update_config(folder)
    for layer in layers.values():
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in layers.items()}


def old_compressed_tensors(model, folder, *groups):
    """With version 0.10, which can still write `weight_g_idx`."""
    from compressed_tensors import ModelCompressor

    layers = _calibrate(model, groups)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    _save(model, folder, None, compressor.compress(model))
    compressor.update_config(folder)
    weights, tensors = {}, load_file(folder / "model.safetensors")
    for name, layer in layers.items():
        own = {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}
        own["weight_scale"] = own["weight_scale"].float()
        weights[name] = compressor.quantization_compressor.decompress_weight(own, layer.quantization_scheme.weights)
    return weights


def fp8(model, folder, config):
    """FBGEMM's own quantizer runs only on a GPU, so its rows are scaled here as blocks of one row."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    tensors, weights = model.state_dict(), {}
    for name, layer in _layers(model).items():
        by_row = config.quant_method == "fbgemm_fp8"
        used = transformers.FineGrainedFP8Config(weight_block_size=(1, layer.in_features)) if by_row else config
        owner = types.SimpleNamespace(quantization_config=used)
        codes, scales = Fp8Quantize(owner).convert({f"{name}.weight": layer.weight}).values()
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale{'' if by_row else '_inv'}": scales}
        if used.activation_scheme == "static":
            tensors[f"{name}.activation_scale"] = torch.tensor(0.25)
        weights[name] = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
    _save(model, folder, config.to_dict(), tensors)
    return weights


def _group(bits, strategy, size=None, targets=("Linear",), inputs=None, **fields):
    weights = {"num_bits": bits, "strategy": strategy, "group_size": size, **fields}
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def _case(tool, write, *arguments, family="llama", sizes=_SHORT, dtype="float16", **keywords):
    return tool, family, sizes, dtype, lambda model, folder: write(model, folder, *arguments, **keywords)


_auto_gptq = functools.partial(_case, "auto-gptq", auto_gptq)
_gptqmodel = functools.partial(_case, "gptqmodel", gptqmodel)
_awq = functools.partial(_case, "autoawq", autoawq)
_compressed = functools.partial(_case, "compressed-tensors", compressed_tensors, sizes=_ODD, dtype="bfloat16")
_fp8 = functools.partial(_case, "transformers", fp8, sizes=_ODD, dtype="bfloat16")
_INT8, _FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
_DYNAMIC = {
    r"-:.*\.k_proj": {},
    r"+:.*\.up_proj": {"bits": 8, "group_size": 16},
    r"+:.*\.mlp\.[du]": {"bits": 3, "group_size": -1},
}
_BLOCKS = {"family": "qwen3", "sizes": _ODD | {"head_dim": 10, "intermediate_size": 28}}
CASES = {
    "gptq-4-zero-biases": _auto_gptq(4, 32, True, False, always_bias=True, family="qwen2"),
    "gptq-4-desc-act": _auto_gptq(4, 32, False, True, sizes=_WIDE),
    "gptq-3-desc-act": _auto_gptq(3, 64, False, True, sizes=_SMALL),
    "gptq-8-no-groups-gpt2": _auto_gptq(8, -1, True, True, family="gpt2", sizes=_GPT2),
    "gptq-2-zero-points-of-0": _gptqmodel(bits=2, group_size=16, sym=False, desc_act=False),
    "gptq-v2-head": _gptqmodel(bits=4, group_size=32, format="gptq_v2", desc_act=False, lm_head=True, sizes=_SMALL),
    "gptq-dynamic": _gptqmodel(bits=4, group_size=32, sym=False, desc_act=False, dynamic=_DYNAMIC),
    "awq": _awq(32, family="qwen2", sizes=_SMALL),
    "awq-kept-layers": _awq(16, ["v_proj"]),
    "ct-4-group": _compressed(_group(4, "group", 32), sizes=_SHORT),
    "ct-4-asymmetric": _compressed(_group(4, "group", 10, symmetric=False), sizes=_ODD | {"intermediate_size": 30}),
    "ct-8-channel": _compressed(_group(8, "channel"), ignore=["lm_head", "re:.*v_proj"]),
    "ct-int8-tensor": _compressed(_group(8, "tensor", symmetric=False, inputs=_INT8), dtype="float32"),
    "ct-fp8-channel": _compressed(_group(8, "channel", type="float", inputs=_FP8), kv_cache_scheme=_FP8),
    "ct-fp8-block": _compressed(_group(8, "block", type="float", block_structure=[8, 16], inputs=_FP8)),
    "ct-mixed": _compressed(
        _group(4, "tensor", symmetric=False),
        _group(8, "channel", targets=["Embedding"], symmetric=False),
        _group(8, "tensor", targets=["re:.*[qk]_proj"], type="float", inputs=_FP8),
        _group(8, "channel", targets=["model.layers.0.self_attn.k_proj"], inputs=_INT8),
        _group(3, "channel", targets=["re:.*up_proj"], symmetric=False),
        _group(6, "channel", targets=["re:.*down_proj"]),
        sizes=_ODD | {"tie_word_embeddings": False},
        ignore=[],
    ),
    "old-ct-actorder": _case(
        "compressed-tensors", old_compressed_tensors, _group(4, "group", 16, actorder="group"), sizes=_SMALL
    ),
    "fp8-block": _fp8(transformers.FineGrainedFP8Config(weight_block_size=(2, 4)), **_BLOCKS),
    "fp8-powers-of-two": _fp8(
        transformers.FineGrainedFP8Config(weight_block_size=(2, 4), scale_fmt="ue8m0"), **_BLOCKS
    ),
    "fp8-tensor": _fp8(transformers.FineGrainedFP8Config("static", weight_block_size=None), dtype="float16"),
    "fbgemm-fp8": _fp8(transformers.FbgemmFp8Config(modules_to_not_convert=["lm_head"])),
}


@torch.no_grad()
def record(name, scratch):
    tool, family, sizes, dtype, write = CASES[name]
    source, folder = write_tiny(scratch / "source", family, dtype=dtype, **sizes), scratch / "saved"
    folder.mkdir()
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, source, use_kernels=False)
    model, exact = load(dtype=dtype), load(dtype="float32")
    for layer, weight in write(model, folder).items():
        exact.get_submodule(layer).weight.copy_(weight)
    logits = io.BytesIO()
    np.save(logits, exact(torch.tensor([PROMPT])).logits[0].numpy())
    versions = {each: importlib.metadata.version(each) for each in (tool, "transformers")}
    files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
    files |= {"logits.npy": logits.getvalue(), "record.json": json.dumps({"recorded_with": versions, "prompt": PROMPT})}
    (FOLDER / "quantized").mkdir(exist_ok=True)
    with zipfile.ZipFile(FOLDER / "quantized" / f"{name}.zip", "w") as archive:
        for file, content in files.items():
            archive.writestr(zipfile.ZipInfo(file), content, zipfile.ZIP_DEFLATED, 9)


def main():
    parser = argparse.ArgumentParser(description="Record quantized folders under tests/references/quantized/.")
    parser.add_argument("patterns", nargs="+", help=f"such as 'gptq-*'; of: {', '.join(CASES)}")
    for pattern in parser.parse_args().patterns:
        for name in fnmatch.filter(CASES, pattern):
            with tempfile.TemporaryDirectory() as scratch:
                record(name, Path(scratch))
            print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
