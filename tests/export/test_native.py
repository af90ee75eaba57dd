"""In a process that never imports paddlegen, a native export gives the eager tokens and scores, or an error."""

import functools
import hashlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from paddlegen import AutoTokenizer, ExportedModel
from paddlegen.backends.native import runtime
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import CheckpointError, MissingDependencyError, OptionError
from paddlegen.export.native import library, packing
from paddlegen.export.predictor import program_inputs
from tests.conftest import SMOLLM
from tests.export.comparing import DRAWS, PROMPTS, assert_same, batch, calls, eager, run_bare
from tests.export.test_fresh_process import AROUND_LIMITS, BEAMS, ENDS, GROUPS, PROCESSORS
from tests.export.test_writer import FirstTokenBonus, contents
from tests.models.test_longer_ropes import DYNAMIC
from tests.support.memory import growth
from tests.support.tiny import TINY, edit_json, write_tiny
from tests.together.ways import OwnLayer

pytestmark = pytest.mark.usefixtures("on_a_cpu")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEIGHTS = {"lossless": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}
FEW_ENDS = {"eos_token_id": [2, 24, [10, 46]], "pad_token_id": 0}
SEARCHES = {"sampling": FEW_ENDS, "beams": {**BEAMS, **FEW_ENDS}}
# Each is a family, its load options, the export's config, and overrides of the checkpoint's.
EVERY = {
    f"{name}-{weights}-{search}": (name, WEIGHTS[weights], SEARCHES[search], {})
    for name, weights, search in itertools.product(TINY, WEIGHTS, SEARCHES)
}
# Each family once. Neighbours, which are alike, differ in their weights and their search.
IN_TURN = {
    (case := f"{name}-{weights}-{search}"): EVERY[case]
    for name, weights, search in zip(TINY, itertools.cycle(WEIGHTS), itertools.cycle(SEARCHES))
}
SAMPLES = {**PROCESSORS, "do_sample": True, "min_p": 0.05, "num_return_sequences": 2}
FURTHER = {
    "processors": ("qwen3_5", {"cache_dtype": "int8"}, SAMPLES, {}),
    "groups": ("t5", {"cache_dtype": "float16"}, {**SEARCHES["beams"], **GROUPS, "num_return_sequences": 3}, {}),
    "longrope": ("phi3-longrope", {}, BEAMS, {}),
    "dynamic": ("llama", {}, ENDS, DYNAMIC["overrides"]),
    "bfloat16": ("gemma3", {"dtype": "bfloat16", "compute_dtype": "bfloat16"}, {**BEAMS, **PROCESSORS}, {}),
    "from-paddle": ("mixtral", {"backend": "paddle"}, {**ENDS, "use_cache": False}, {}),
}
GOOD = {**batch(PROMPTS[:2]), "max_new_tokens": 5, **DRAWS[1]}


def compared(models, folder, tolerance=1e-4, **shapes):
    """Exports each (model, config), and gives a function that compares one of them, run whole and in steps."""
    asked = {}
    for name, (model, config) in models.items():
        model.to_static(folder / name, config, kernels="native")
        own = calls("num_beams" in config, **shapes)
        asked[str(folder / name)] = [*own, {**own[0], "steps": 3}]
    answered = run_bare(folder, asked)

    def compare(name):
        prefix = str(folder / name)
        for call, answer in zip(asked[prefix], answered[prefix], strict=True):
            assert_same(answer, eager(*models[name], {key: call[key] for key in call.keys() - {"steps"}}), tolerance)
        assert len({token for ids, _ in answered[prefix] for row in ids for token in row}) > 3

    return compare


def tiny_fixture(cases):
    @pytest.fixture(scope="module")
    def compare(load, tmp_path_factory):
        folder, models = tmp_path_factory.mktemp("native"), {}
        for case, (name, options, config, overrides) in cases.items():
            source = write_tiny(folder / "models" / case, name, **overrides)
            models[case] = load(source, seq2seq="t5" in name or name == "bart", **options), config
        # The rows cross the ends of cache blocks, and the length at which longrope changes.
        return compared(models, folder, prompts=[prompt[:40] for prompt in AROUND_LIMITS], longest=20)

    return compare


in_turn, further, every = map(tiny_fixture, (IN_TURN, FURTHER, EVERY))


@pytest.mark.slow
@pytest.mark.parametrize("case", IN_TURN)
def test_each_family(in_turn, case):
    in_turn(case)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This processor has no bfloat16")
@pytest.mark.parametrize("case", FURTHER)
def test_further_options(further, case):
    further(case)


@pytest.mark.large
@pytest.mark.parametrize("case", EVERY)
def test_each_family_with_all_weights_and_searches(every, case):
    every(case)


@pytest.mark.large
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_real_models(load, tmp_path, name, weights):
    texts = ["def fibonacci(n):\n    if n < 2:\n        return n\n", "Hello", "The capital of France is", "One, two,"]
    prompts, model = (
        [AutoTokenizer.from_pretrained(name).encode(text) for text in texts],
        load(name, **WEIGHTS[weights]),
    )
    for config in {}, {"num_beams": 3}:
        compared({"model": (model, config)}, tmp_path, prompts=prompts)("model")
    (tmp_path / "model.pdiparams").unlink()


@pytest.mark.slow
def test_prompts_of_several_passes_and_a_cache_that_grows(load_tiny, tmp_path):
    """The first pass ends with the first prompt, the second inside one, and the answers outgrow what is reserved."""
    model, rng = load_tiny("qwen3_5", max_position_embeddings=2000), random.Random(0)
    prompts, config = [rng.choices(range(3, 99), k=length) for length in (512, 1100, 3)], {"eos_token_id": None}
    model.to_static(tmp_path / "model", config, kernels="native")
    call = {"input_ids": prompts, "max_new_tokens": 700, "do_sample": True, "seed": 1}
    assert_same(ExportedModel(tmp_path / "model").generate(**call), model.generate(**call, **config))


@pytest.fixture
def native_copy(native_export, tmp_path):
    return shutil.copytree(native_export.parent, tmp_path / "copy") / native_export.name


BAD_INPUTS = [
    ({"input_ids": [[5, 101]], "attention_mask": [[1, 1]]}, "Prompt 0 has the id 101, which is outside"),
    ({"input_ids": [[5], [-1]], "attention_mask": [[1], [1]]}, "Prompt 1 has the id -1"),
    ({"input_ids": [[-(2**63)]], "attention_mask": [[1]]}, "outside the vocabulary"),
    (batch([[5], [6] * 25]), "Prompt 1 has 25 tokens, but the model's context holds 24"),
    ({"input_ids": [[5], [6]], "attention_mask": [[1], [0]]}, "Prompt 1 is empty"),
    ({"input_ids": [[]], "attention_mask": [[]]}, "input_ids is empty"),
    ({"input_ids": [5, 6], "attention_mask": [1, 1]}, "must have the shape [batch, length]"),
    ({"attention_mask": [[1]]}, "attention_mask has the shape [1, 1]"),
    ({"max_new_tokens": [1, 2, 3]}, "max_new_tokens has 3 entries"),
    ({**batch([[5]]), "seed": [1, 2, 3]}, "seed must have one entry"),
    ({"temperature": -1.0}, "temperature must be"),
    ({"temperature": [1.0, 2.0]}, "temperature must have one entry"),
    ({"top_p": float("nan")}, "top_p must be"),
    ({"top_k": -1}, "top_k must be"),
    ({"steps": 1, "edits": {"state.cache.0": [[9, 0, 0, 0, 999]] * 2}}, "names a row that it lacks"),
    ({"steps": 1, "edits": {"state.cache.0": [[99, 0, 0, 0, 0]] * 2}}, "a length that it cannot hold"),
    ({"steps": 1, "edits": {"state.cache.0": [[1, 0, 0, 0, 0]]}}, "has 1 rows, and no row 1"),
    ({"steps": 1, "edits": {"state.cache.1": [[0]] * 99}}, "not from this program"),
    ({"steps": 1, "edits": {"state.cache.1": [[0.5]]}}, "wrong type"),
    ({"steps": 1, "edits": {"state.tokens": [[5], [101]]}}, "has no row 101"),
]


def test_bad_inputs_give_errors_and_spoil_nothing(int8_llama, native_export, tmp_path):
    fitting = [list(range(3, 23)), [5, 6], list(range(3, 27))]
    good = [*calls(False), {**batch(fitting), "max_new_tokens": 10**9, **DRAWS[0]}]
    asked = [*({**GOOD, **change} for change, _ in BAD_INPUTS), *good, {**GOOD, "steps": 2}]
    answers = iter(run_bare(tmp_path, {str(native_export): asked})[str(native_export)])
    for (_, message), answer in zip(BAD_INPUTS, answers, strict=False):
        assert message in answer
    for call, answer in zip([*good, GOOD], answers, strict=True):
        assert_same(answer, eager(int8_llama, {}, call))


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


@pytest.mark.slow
def test_damaged_weights_give_errors(load_tiny, native_export, tmp_path):
    whole, rng = Path(f"{native_export}.pdiparams").read_bytes(), random.Random(0)
    start = whole.index(b"PADDLGEN")
    load_tiny(num_hidden_layers=1).to_static(tmp_path / "own", {"logits_processors": FirstTokenBonus()}, "native")
    own = (tmp_path / "own.pdiparams").read_bytes()
    bias = own.index(FirstTokenBonus().bias.numpy().tobytes())
    places = [start + 16, start + 24, start + 40, start + 170, len(whole) - 1, *rng.sample(range(start, len(whole)), 3)]
    damages = [
        # These come first: Paddle leaves the rest of a short file unwritten, where a whole copy may just have been.
        *((native_export, whole[:length], "Error") for length in (0, 10, start + 9, len(whole) // 2, len(whole) - 99)),
        *((native_export, flipped(whole, place), "checksum is wrong") for place in places),
        (native_export, flipped(whole, start), "no packed weights"),
        (native_export, flipped(whole, start + 8), "have layout 5, but this library runs layout 1"),
        *((native_export, flipped(whole, place), "Error") for place in (0, start - 1, start - 2)),
        (native_export, whole[:start] + bytes(len(whole) - start), "no packed weights"),
        (tmp_path / "own", flipped(own, bias + 9), "damaged"),
    ]
    load_tiny(num_hidden_layers=2).to_static(tmp_path / "other", kernels="native")
    damages.append((native_export, (tmp_path / "other.pdiparams").read_bytes(), "does not belong with this program"))
    for number, (source, data, _) in enumerate(damages):
        (tmp_path / f"{number}.pdiparams").write_bytes(data)
        for ending in ("json", "operators.so"):
            (tmp_path / f"{number}.{ending}").symlink_to(f"{source}.{ending}")
    answers = run_bare(tmp_path, {str(tmp_path / str(number)): [GOOD] * 2 for number in range(len(damages))})
    for (_, _, message), both in zip(damages, answers.values(), strict=True):
        assert all(isinstance(answer, str) and message in answer for answer in both), both


@pytest.mark.slow
def test_the_library_chooses_its_instruction_set_where_it_runs(int8_llama, native_export, tmp_path, monkeypatch):
    prefix, wanted = str(native_export), eager(int8_llama, {}, GOOD)
    monkeypatch.setenv("PADDLEGEN_INSTRUCTION_SET", "generic")
    monkeypatch.delenv("PADDLEGEN_NUM_THREADS", raising=False)
    assert_same(run_bare(tmp_path, {prefix: [GOOD]})[prefix][0], wanted, 1e-2)
    monkeypatch.setenv("PADDLEGEN_INSTRUCTION_SET", "abacus")
    assert "generic, not 'abacus'" in run_bare(tmp_path, {prefix: [GOOD]})[prefix][0]


def test_the_files(int8_llama, native_export):
    endings = ["json", "manifest.json", "operators.so", "pdiparams", "steps.json", "tokenizer.json"]
    assert sorted(contents(native_export.parent))[:-1] == [f"{native_export.name}.{ending}" for ending in endings]
    manifest = json.loads(Path(f"{native_export}.manifest.json").read_text())
    assert (manifest["format_version"], manifest["kernels"], manifest["layout"]) == (2, "native", 1)
    assert b"PyModule" not in Path(f"{native_export}.operators.so").read_bytes()


def test_the_layout_has_a_new_number_when_the_kernels_calls_change():
    """Stored exports hold these calls. Raise LAYOUT in packing.py and model.h, and add its line here."""
    known = {1: "050e8a47c0f92c78"}
    assert hashlib.sha256(runtime.kernels.fields().encode()).hexdigest()[:16] == known[packing.LAYOUT]


def test_exported_model_never_loads_the_exports_own_library(int8_llama, native_copy):
    Path(f"{native_copy}.operators.so").write_text("not a library")
    assert_same(ExportedModel(native_copy).generate(PROMPTS), int8_llama.generate(PROMPTS))
    assert str(native_copy.parent) not in Path("/proc/self/maps").read_text()
    edit_json(f"{native_copy}.manifest.json", layout=2)
    with pytest.raises(CheckpointError, match="weights in layout 2"):
        ExportedModel(native_copy)


def test_memory_is_level_over_500_calls(native_export):
    exported, rng = ExportedModel(native_export), random.Random(0)

    def call():
        prompts = [rng.choices(range(3, 101), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 30))]
        steps = {"max_time": 99} if rng.random() < 0.1 else {}
        exported.generate(prompts, max_new_tokens=rng.randint(1, 5), do_sample=True, **steps)

    size, objects = growth(call, 300, 500)
    assert size < 5e6
    assert objects < 50


@pytest.mark.slow
def test_other_threads_run_while_the_kernels_do(load_tiny, tmp_path, request):
    load_tiny(max_position_embeddings=4000).to_static(tmp_path / "model", kernels="native")
    predictor, inputs = (
        ExportedModel(tmp_path / "model")._predictor,
        program_inputs([Prompt(0, [5] * 3000, limit=1)] * 4),
    )
    # Python now switches threads only where one lets go of its lock.
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(100)
    with ThreadPoolExecutor(1) as pool:
        run, seen_inside = pool.submit(predictor, inputs), False
        while wait([run], 0.001).not_done:
            seen_inside |= predictor._lock.locked()
    assert seen_inside


@pytest.mark.parametrize(("compiler", "message"), [("no-compiler", "cannot be run"), ("false", "failed")])
def test_without_a_compiler_the_stock_form_is_named(llama, tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_loaded", library._loaded.__wrapped__)  # as in a new process
    with pytest.raises(MissingDependencyError, match=f"{compiler} {message}.* kernels='paddle'"):
        llama.to_static(tmp_path / "out" / "model", kernels="native")
    assert not contents(tmp_path / "out")
    assert not contents(tmp_path / "cache" / "paddlegen")


def test_refusals(llama, native_copy, load, tiny):
    before = contents(native_copy.parent)
    with pytest.raises(OptionError, match="kernels must be"):
        llama.to_static(native_copy, kernels="fast")
    with pytest.raises(OptionError, match="OwnLayer exports with kernels='paddle'"):
        OwnLayer(llama).to_static(native_copy, kernels="native")
    with pytest.raises(OptionError, match="needs backend='native'"):
        load(tiny(), "paddle", quantize="int4").to_static(native_copy, kernels="native")
    assert contents(native_copy.parent) == before


@pytest.mark.parametrize("flags", [[], pytest.param(["--stream"], marks=pytest.mark.slow)])
def test_the_example(int8_llama, native_export, flags):
    script = Path(__file__).parents[2] / "examples" / "run_export.py"
    command = [sys.executable, script, native_export.name, "w5 w6", "--max-new-tokens=9", "--temperature=0.8", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=native_export.parent, env=environment)
    ids, _ = int8_llama.generate([[5, 6]], max_new_tokens=9, do_sample=True, temperature=0.8, seed=0)
    assert done.stdout.split() == [f"w{token}" for token in ids[0].tolist()], done.stderr
