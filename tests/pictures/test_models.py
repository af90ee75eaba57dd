"""The models and their processors against transformers, and their inputs, files and configs."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paddlegen
from paddlegen import LLM, AutoConfig, AutoModelForImageTextToText, AutoProcessor
from paddlegen.checkpoint.source import Entry, StoredSource
from paddlegen.errors import CheckpointError, InputError, OptionError
from paddlegen.layers import Weights
from tests.pictures.recorded import Recorded, generated, inputs_of
from tests.support import tiny_vision
from tests.support.tensor_files import read_safetensors, write_safetensors
from tests.support.tiny import edit_json
from tests.support.tiny_vision import FAMILIES, IMAGE_TOKEN, ask, noise, write_vision_model
from tools.benchmark.checkpoints import fetch
from tools.benchmark.workloads import PADDLEOCR_VL
from tools.gpu_check.interpreter import quicker_interpreter

CHATS = tiny_vision.tiny_conversations()
BEAMS = {"num_beams": 3, "max_new_tokens": 6, "length_normalization": "power", "length_penalty": 1.0}
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_alone_the_ids_pixels_and_logits_are_transformers(parts_of, family, backend):
    (model, processor), recorded = parts_of(family, backend), Recorded(family)
    for name, messages in CHATS.items():
        inputs = inputs_of(processor, [messages])
        recorded.check_inputs(name, inputs)
        recorded.check_forward(model, [name], inputs)


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_batch_of_pictures_and_text_gives_transformers_logits_and_tokens(parts_of, family, side):
    (model, processor), recorded = parts_of(family), Recorded(family)
    inputs = inputs_of(processor, CHATS.values(), side)
    recorded.check_forward(model, CHATS, inputs)
    assert generated(model, inputs, max_new_tokens=10) == recorded.tokens(CHATS)
    assert generated(model, inputs, **BEAMS) == recorded.tokens(CHATS, "beams")


@each_family
def test_chat_gives_transformers_tokens(folder_of, load, family):
    replies, recorded = LLM(folder_of(family)).chat(list(CHATS.values()), max_new_tokens=10), Recorded(family)
    assert [reply.prompt_token_ids for reply in replies] == [recorded.of[name]["ids"] for name in CHATS]
    assert [reply.token_ids for reply in replies] == recorded.tokens(CHATS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["paddleocr_vl", "idefics3"])
def test_on_triton(load, folder_of, family):
    model, processor = load(folder_of(family), "triton"), AutoProcessor.from_pretrained(folder_of(family))
    name = "two" if family == "paddleocr_vl" else "wide"
    model._network.backend.chunk = 32  # so that a picture takes several slices
    with quicker_interpreter():
        Recorded(family).check_forward(model, [name], inputs_of(processor, [CHATS[name]]))


@pytest.mark.parametrize("family", FAMILIES[:2])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_are_stored_and_stay_near_their_floats(parts_of, load, tmp_path, family, quantize):
    model, processor = parts_of(family, quantize=quantize)
    assert sum(bool(entry.quantized) for name, entry in model._held.items() if "vision_model" in name) == 2 * 6
    inputs, alone = inputs_of(processor, [CHATS["two"], CHATS["wide"]], "right"), inputs_of(processor, [CHATS["two"]])
    logits = model(**alone).logits.numpy()[0]
    assert np.array_equal(model(**inputs).logits.numpy()[0, : len(logits)], logits)
    model.save_pretrained(tmp_path / "kept", keep_quantized=True)
    assert np.array_equal(load(tmp_path / "kept")(**alone).logits.numpy()[0], logits)
    # The same weights on Paddle's operators, which round no activations.
    model.save_pretrained(tmp_path / "floats")
    wanted = load(tmp_path / "floats", "paddle")(**alone).logits.numpy()[0]
    assert np.linalg.norm(logits - wanted) < 0.06 * np.linalg.norm(wanted)


@each_family
def test_a_saved_model_and_processor_load_again(parts_of, folder_of, tmp_path, family):
    model, processor = parts_of(family)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["image_token"] == processor.image_token
    assert (tmp_path / "chat_template.jinja").read_text() == processor.tokenizer.chat_template
    saved, published = (read_safetensors(each / "model.safetensors")[1] for each in (tmp_path, folder_of(family)))
    unused = {name for name in published if "packing" in name or ".head." in name}
    assert saved.keys() == published.keys() - unused
    assert all(np.array_equal(array, published[name]) for name, array in saved.items())
    assert LLM(tmp_path).chat(CHATS["two"], max_new_tokens=10).token_ids == Recorded(family).of["two"]["greedy"]


def test_paddleocr_vl_as_transformers_holds_it_loads(tmp_path, load):
    """With a nested config, the names of its modules, and the image processor inside the processor's file."""
    folder = write_vision_model(tmp_path)
    text, images = (json.loads((folder / name).read_text()) for name in ("config.json", "preprocessor_config.json"))
    outer = {name: text.pop(name) for name in ("model_type", "image_token_id", "vision_config")}
    outer["vision_config"] |= {"model_type": "paddleocr_vl_vision", "rope_parameters": {"rope_type": "axial"}}
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text | {"model_type": "paddleocr_vl_text"}}))
    images["size"] = {"shortest_edge": images.pop("min_pixels"), "longest_edge": images.pop("max_pixels")}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    (folder / "preprocessor_config.json").unlink()
    modules = {"model": "model.language_model", "visual": "model.visual", "mlp_AR": "model.projector"}
    tensors = {name.partition("."): array for name, array in read_safetensors(folder / "model.safetensors")[1].items()}
    renamed = {f"{modules.get(first, first)}.{rest}": array for (first, _, rest), array in tensors.items()}
    write_safetensors(folder / "model.safetensors", renamed)
    inputs = inputs_of(AutoProcessor.from_pretrained(folder), [CHATS["large"]])
    Recorded("paddleocr_vl").check_forward(load(folder), ["large"], inputs)


def published_tensors():
    """The names and shapes in PaddlePaddle/PaddleOCR-VL's model.safetensors."""
    shapes = {
        "lm_head.weight": (103424, 1024),
        "model.embed_tokens.weight": (103424, 1024),
        "model.norm.weight": (1024,),
    }
    decoder = {"input_layernorm": (1024,), "post_attention_layernorm": (1024,), "self_attn.q_proj": (2048, 1024)}
    decoder |= {"self_attn.k_proj": (256, 1024), "self_attn.v_proj": (256, 1024), "self_attn.o_proj": (1024, 2048)}
    decoder |= {"mlp.gate_proj": (3072, 1024), "mlp.up_proj": (3072, 1024), "mlp.down_proj": (1024, 3072)}
    shapes |= {f"model.layers.{index}.{name}.weight": shape for index in range(18) for name, shape in decoder.items()}
    mlp = {"mlp.fc1": (4304, 1152), "mlp.fc2": (1152, 4304)}
    block = {f"self_attn.{part}_proj": (1152, 1152) for part in ("q", "k", "v", "out")}
    block |= mlp | {"layer_norm1": (1152,), "layer_norm2": (1152,)}
    head = mlp | {"layernorm": (1152,), "attention.out_proj": (1152, 1152)}
    layers = {f"encoder.layers.{index}.{name}": shape for index in range(27) for name, shape in block.items()}
    layers |= {f"head.{name}": shape for name, shape in head.items()}
    layers |= {"post_layernorm": (1152,), "embeddings.patch_embedding": (1152, 3, 14, 14)}
    layers = {f"visual.vision_model.{name}": shape for name, shape in layers.items()}
    layers |= {"mlp_AR.pre_norm": (1152,), "mlp_AR.linear_1": (4608, 4608), "mlp_AR.linear_2": (1024, 4608)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    others = {"head.probe": (1, 1, 1152), "head.attention.in_proj_weight": (3456, 1152)}
    others |= {"head.attention.in_proj_bias": (3456,), "embeddings.position_embedding.weight": (729, 1152)}
    others["embeddings.packing_position_embedding.weight"] = (32768, 1152)
    return shapes | {f"visual.vision_model.{name}": shape for name, shape in others.items()}


def test_paddleocr_vls_published_names_and_config_load(load):
    from paddlegen.checkpoint.opening import _renamed

    config, shapes = AutoConfig.from_pretrained(fetch(PADDLEOCR_VL)), published_tensors()
    assert (len(shapes), sum(map(np.prod, shapes.values()))) == (620, 958_588_736)
    entries = {name: Entry("published", name, shape, "bfloat16", None) for name, shape in shapes.items()}
    source = StoredSource("published", _renamed(entries, config), "model.")
    # Without a backend, a build checks each name and shape and reads nothing.
    family, weights = paddlegen.PaddleOCRVLForConditionalGeneration, Weights(source)
    family.build(config, weights)
    family._build_tower(config, weights)
    source.check_all_used()
    assert sum(np.prod(entry.shape) for entry in weights.inventory.held.values()) == 905_601_648


@each_family
def test_forward_goes_on_from_its_cache_with_a_new_picture(parts_of, family):
    model, processor = parts_of(family)
    ids, first = Recorded(family).of["turns"]["ids"], inputs_of(processor, [CHATS["turns"][:1]])
    second = inputs_of(processor, [CHATS["turns"][2:]])
    cut, logits, past = len(first.input_ids[0]), [], None
    for piece, inputs in [(ids[:cut], first), (ids[cut:-1], second), (ids[-1:], {})]:
        pictures = {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask")}
        output = model([piece], past_key_values=past, use_cache=True, **pictures)
        logits, past = [*logits, output.logits.numpy()[0]], output.past_key_values
    Recorded(family).check_logits("turns", np.concatenate(logits))


def test_transformers_script_runs_as_it_is(folder_of):
    from paddlegen import hf

    processor = hf.AutoProcessor.from_pretrained(folder_of("idefics3"))
    model = hf.AutoModelForImageTextToText.from_pretrained(folder_of("idefics3"))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[noise(90, 37, 1)], add_special_tokens=False, return_tensors="pd")
    wanted = Recorded("idefics3").of["wide"]
    assert model.generate(**inputs.to(model.device), max_new_tokens=10).tolist() == [wanted["ids"] + wanted["greedy"]]
    with pytest.raises(OptionError, match="Idefics3ForConditionalGeneration reads pictures, which an export cannot"):
        model.to_static("unused")


def test_score_reads_the_picture(llm):
    recorded = Recorded("paddleocr_vl")
    ids, tokens = recorded.of["wide"]["ids"], recorded.of["wide"]["greedy"][:4]
    inputs = inputs_of(AutoProcessor.from_pretrained(llm.model._files.name), [CHATS["wide"]])
    logits = llm.model([ids + tokens], pixel_values=inputs.pixel_values, image_grid_thw=inputs.image_grid_thw).logits
    rows = logits.numpy()[0, len(ids) - 1 : -1].astype(np.float64)
    wanted = rows[range(4), tokens] - np.logaddexp.reduce(rows, -1)
    assert_allclose(llm.score(CHATS["wide"], tokens).token_logprobs, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("paddleocr_vl", lambda x: {"input_ids": x.input_ids[:, :20], "attention_mask": None}, "55 tokens.*truncated"),
        ("paddleocr_vl", lambda x: {"image_grid_thw": None}, "image_grid_thw must have"),
        ("paddleocr_vl", lambda x: {"image_grid_thw": [[1, 5, 44]]}, "multiples of 8"),
        ("paddleocr_vl", lambda x: {"pixel_values": None}, "image_grid_thw needs pixel_values"),
        ("paddleocr_vl", lambda x: {"pixel_values": x.pixel_values * np.nan}, "finite floats"),
        ("paddleocr_vl", lambda x: {"position_ids": x.attention_mask.cumsum(1)}, "three axes"),
        ("paddleocr_vl", lambda x: {"input_ids": [[IMAGE_TOKEN, 5] * 55], "attention_mask": None}, "follow each other"),
        ("idefics3", lambda x: {"pixel_values": x.pixel_values[0]}, r"\[rows, tiles, 3, 16, 16\]"),
        ("idefics3", lambda x: {"pixel_attention_mask": x.pixel_attention_mask.tril()}, "only whole tiles"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(parts_of, family, change, cause):
    model, processor = parts_of(family)
    inputs = inputs_of(processor, [CHATS["wide"]])
    for call in (model, model.generate):
        with pytest.raises(InputError, match=cause):
            call(**inputs | change(inputs))


def test_models_and_classes_of_the_wrong_kind_are_refused(tiny, load_tiny, parts_of, folder_of):
    with pytest.raises(CheckpointError, match="llama model: load it with AutoModelForCausalLM"):
        AutoModelForImageTextToText.from_pretrained(tiny())
    with pytest.raises(CheckpointError, match=r"preprocessor_config\.json"):
        AutoProcessor.from_pretrained(tiny())
    with pytest.raises(TypeError, match="pixel_values"):
        load_tiny()([[1]], pixel_values=np.zeros(3))

    class Own(paddlegen.PaddleOCRVLForConditionalGeneration):
        def forward(self, input_ids, **inputs):
            return super().forward(input_ids, **inputs)

    model = Own.from_pretrained(folder_of())
    with pytest.raises(OptionError, match="Own overrides forward"):
        model.generate(**inputs_of(parts_of()[1], [CHATS["wide"]]))
    with pytest.raises(OptionError, match="Own overrides forward"):
        LLM(model, tokenizer=parts_of()[1]).chat(CHATS["wide"])


@pytest.mark.parametrize(
    ("family", "file", "fields", "cause"),
    [
        ("paddleocr_vl", "config", {"rope_scaling": {"mrope_section": [1, 2, 3]}}, "add up to 7"),
        ("paddleocr_vl", "config", {"vision_config": {"patch_size": "14"}}, "vision_config: patch_size must be int"),
        ("paddleocr_vl", "config", {"vision_config": []}, "vision_config must be dict"),
        ("paddleocr_vl", "config", {"image_token_id": 800}, "outside vocab_size"),
        ("paddleocr_vl", "preprocessor_config", {"image_std": [1, 0, 1]}, "image_std cannot be 0"),
        ("idefics3", "config", {"scale_factor": 3}, "scale_factor=3 does not divide"),
        ("idefics3", "config", {"text_config": {"model_type": "mistral"}}, "only 'llama'"),
        ("idefics3", "preprocessor_config", {"size": {"height": 9}}, "size must be"),
    ],
)
def test_bad_settings_name_their_file(folder_of, tmp_path, family, file, fields, cause):
    folder = shutil.copytree(folder_of(family), tmp_path / "copy")
    edit_json(folder / f"{file}.json", **fields)
    with pytest.raises(CheckpointError, match=rf"/{file}\.json: .*{cause}"):
        LLM(folder)


def test_without_the_processors_settings_text_still_works(folder_of, tmp_path):
    folder = shutil.copytree(folder_of(), tmp_path / "copy", ignore=shutil.ignore_patterns("preprocessor*"))
    llm = LLM(folder)
    assert llm.chat(CHATS["text"], max_new_tokens=10).token_ids == Recorded("paddleocr_vl").of["text"]["greedy"]
    with pytest.raises(InputError, match=r"lack preprocessor_config\.json"):
        llm.chat(ask(noise(9, 9)))


@pytest.mark.parametrize(
    "tiles", [pytest.param("few tiles", marks=pytest.mark.slow), pytest.param("as published", marks=pytest.mark.large)]
)
def test_smolvlm_on_real_weights(load, tiles):
    options, chats = tiny_vision.SMOLVLM_OPTIONS[tiles], tiny_vision.smolvlm_conversations()
    model, processor = load(tiny_vision.SMOLVLM), AutoProcessor.from_pretrained(tiny_vision.SMOLVLM, **options)
    recorded = Recorded(f"SmolVLM-256M-{tiles.replace(' ', '-')}", 1e-3)
    for name, messages in chats.items():
        recorded.check_inputs(name, inputs := inputs_of(processor, [messages]))
        assert generated(model, inputs, max_new_tokens=24) == recorded.tokens([name])
    recorded.check_forward(model, ["square"], inputs)
    llm = LLM(model, tokenizer=processor.tokenizer)
    replies = llm.chat(list(chats.values()), max_new_tokens=24, mm_processor_kwargs=options)
    assert [reply.token_ids for reply in replies] == recorded.tokens(chats)
    assert "circle" in replies[0].text
