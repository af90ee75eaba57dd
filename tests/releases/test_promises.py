"""Programs written against a release keep working, and what it stored opens whole.

Each folder here is a release, as tools/record_release found it. To mend a failure, change paddlegen, not the record.
"""

import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import paddlegen
from tests.releases import probes

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
FIRST = "d471085"  # named by its commit; the others have their versions
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# A family stays registered for good, so the example gets a process of its own.
RUN_FAMILY = """
import json, pathlib, runpy, sys
from tests.releases import probes

release, call = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
family = runpy.run_path(str(release / "family_example.txt"), run_name="__main__")["SmolLM3ForCausalLM"]
models = [probes.load(release / "stored" / call["model"], backend=backend) for backend in ("auto", "paddle")]
assert all(type(model) is family for model in models)
print(json.dumps([probes.generate(model, call, release / "stored") for model in models]))
"""


@functools.cache
def read(release, part):
    return json.loads((release / f"{part}.json").read_text())


def _marks(release, costly):
    """Of the tests that start a process or open an export, the quick tier has only the first release's."""
    return [pytest.mark.slow] * (costly and release.name != FIRST)


def each_release(costly=False):
    cases = [pytest.param(release, id=release.name, marks=_marks(release, costly)) for release in RELEASES]
    return pytest.mark.parametrize("release", cases)


def each_entry(part, costly=False, since_first=True):
    cases = [
        pytest.param(release / "stored", name, entry, id=f"{release.name}-{name}", marks=_marks(release, costly))
        for release in RELEASES
        if since_first or release.name != FIRST
        for name, entry in read(release, part).items()
    ]
    return pytest.mark.parametrize(("stored", "name", "recorded"), cases)


def broken_parameters(old, new):
    """The ways in which a call that fits the old parameters could fail with the new ones, or mean something else."""
    now = {name: (kind, default) for name, kind, *default in new}
    places = [name for name, kind, *_ in new if kind in POSITIONAL]
    for place, (name, kind, *default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [each[1] for each in new] or (kind == "VAR_POSITIONAL" and len(places) != place):
                yield f"the variadic {name} is gone or has moved"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {now[name][0]}"
        elif kind in POSITIONAL and places.index(name) != place:
            yield f"{name} has moved"
        elif default and now[name][1] != default:
            yield f"{name} no longer defaults to {default[0]}"
    known = [name for name, *_ in old]
    for name, (kind, default) in now.items():
        if name not in known and kind not in VARIADIC and not default:
            yield f"{name} is new and required"


def broken_members(value, cls, recorded):
    yield from (f"{name} is gone" for name in recorded["attributes"] if not hasattr(value, name))
    for name, old in recorded["methods"].items():
        new = probes.method(cls, name)
        if new["needs_instance"] and not old["needs_instance"]:
            yield f"{name} now needs an instance"
        yield from (f"{name}: {reason}" for reason in broken_parameters(old["parameters"], new["parameters"]))


def assert_fields(config, recorded):
    for name, old in recorded.items():
        if isinstance(new := getattr(config, name), paddlegen.ModelConfig):
            assert_fields(new, old)
        else:
            assert json.loads(json.dumps(new)) == old, name  # JSON has no tuples


def assert_same_result(result, recorded):
    tokens, scores = result
    assert tokens == recorded["tokens"]
    assert scores == pytest.approx(recorded["scores"], abs=recorded.get("bound", probes.SCORE_BOUND))


def test_the_releases_are_among_the_records():
    assert {FIRST, "0.2.0"} <= {release.name for release in RELEASES}


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, True),
        (lambda a=0, b=1, d=3, c=2, *, e=4, **others: 0, True),
        (lambda a, *, c=2, **rest: 0, False),
        (lambda a, d=3, b=1, *, c=2, **rest: 0, False),
        (lambda a, *, b=1, c=2, **rest: 0, False),
        (lambda a, /, b=1, *, c=2, **rest: 0, False),
        (lambda a, b=5, *, c=2, **rest: 0, False),
        (lambda a, b, *, c=2, **rest: 0, False),
        (lambda a, b=1, *, c=2, d, **rest: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, fits):
    old = probes.parameters(lambda a, b=1, *, c=2, **rest: 0)
    assert any(broken_parameters(old, probes.parameters(new))) != fits


@each_entry("api")
def test_a_public_name_is_kept(stored, name, recorded):
    value, (module, _, short) = probes.find(name), name.partition(":")
    assert short in getattr(probes.find(module), "__all__", [short])
    if "parameters" in recorded:
        assert list(broken_parameters(recorded["parameters"], probes.parameters(value))) == []
    if isinstance(recorded.get("methods"), str):  # the name of a class that had the same
        recorded = recorded | {"methods": read(stored.parent, "api")[recorded["methods"]]["methods"]}
    if "bases" in recorded:
        assert [base for base in recorded["bases"] if not issubclass(value, probes.find(base))] == []
        assert list(broken_members(value, value, recorded)) == []
    if "defaults" in recorded:
        assert_fields(value(), recorded["defaults"])
        assert_fields(value(**recorded["defaults"]), recorded["defaults"])


@each_release()
def test_returned_objects_keep_their_fields_and_methods(release):
    found = probes.returned(release / "stored")
    for name, recorded in read(release, "returned").items():
        value = found[name]
        assert list(broken_members(value, type(value), recorded)) == [], name
        if "keys" in recorded:
            # Programs read outputs by position too.
            assert list(value.keys())[: len(recorded["keys"])] == recorded["keys"], name


@each_entry("commands", costly=True)
def test_a_command_keeps_its_arguments_and_flags(stored, name, recorded):
    found, count = probes.command_line(name), len(recorded["arguments"])
    assert len(found["arguments"]) >= count
    for old, new in zip(recorded["arguments"], found["arguments"], strict=False):
        assert new in (old, f"[{old}]")
    assert all(argument.startswith("[") for argument in found["arguments"][count:])
    for flag, old in recorded["flags"].items():
        new = found["flags"][flag]
        assert new["takes_value"] == old["takes_value"], flag
        assert set(old["notes"]) <= set(new["notes"]), flag
        assert not new["choices"] or set() < set(old["choices"]) <= set(new["choices"]), flag
    for flag, new in found["flags"].items():
        assert "required" not in new["notes"] or "required" in recorded["flags"][flag]["notes"], flag


@each_release(costly=True)
def test_the_server_keeps_its_routes_fields_and_metrics(release):
    for model, exchanges in itertools.groupby(read(release, "server"), lambda each: each.get("model", "llama")):
        with probes.serving(release / "stored" / model) as port:
            for recorded in exchanges:
                status, names = probes.ask(port, recorded["route"], recorded["body"])
                assert status == recorded["status"], (recorded["route"], recorded["body"])
                assert set(recorded["names"]) <= set(names), recorded["route"]


@pytest.mark.filterwarnings("ignore:This processor has no bfloat16 products")
@each_entry("calls")
def test_a_seeded_call_gives_the_same_tokens(stored, name, recorded, backend):
    if recorded["load"].get("backend", backend) != backend:
        pytest.skip("recorded for the other backend")
    model = probes.load(stored / recorded["model"], "hf" in recorded, **recorded["load"] | {"backend": backend})
    assert_same_result(probes.generate(model, recorded, stored), recorded)


@each_release()
def test_the_mixin_example_runs_unchanged(release):
    names = {}
    exec((release / "mixin_example.txt").read_text(), names)
    assert (names["ids"].shape, names["scores"].shape) == ([2, 8], [2, 1])


@each_release(costly=True)
def test_the_family_example_runs_unchanged(release):
    recorded = read(release, "family_example")
    command = [sys.executable, "-c", RUN_FAMILY, str(release), json.dumps(recorded)]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    for result in json.loads(process.stdout):
        assert_same_result(result, recorded)


@each_entry("checkpoints")
def test_a_saved_model_opens_whole(stored, name, recorded):
    model = probes.load(stored / name)
    assert isinstance(model, getattr(paddlegen, recorded["class"]))
    assert probes.weights(model) == recorded["weights"]
    assert_fields(model.config, recorded["config"])
    assert_fields(model.generation_config, recorded["options"])


@each_entry("quantized", since_first=False)
def test_a_quantized_folder_opens_whole(stored, name, recorded, backend):
    # Dequantizing int8 takes a matrix product, whose last bits depend on the processor, so no checksum will do.
    found, expected = (probes.load(stored / each, backend=backend).state_dict() for each in (name, recorded))
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_allclose(found[key].numpy(), tensor.numpy(), rtol=0, atol=1e-5, err_msg=key)


@each_entry("resumed", costly=True, since_first=False)
def test_an_interrupted_run_is_resumed(stored, name, recorded):
    assert probes.resume(stored / "llama", recorded) == recorded["finished"]


@each_entry("generation_configs")
def test_a_saved_generation_config_opens_whole(stored, name, recorded):
    config = paddlegen.GenerationConfig.from_pretrained(stored / f"options-{name}")
    assert_fields(config, recorded["values"])
    # Only the options that were set outrank a checkpoint's.
    assert sorted(config.to_dict()) == recorded["set"]


@each_entry("exports", costly=True)
def test_an_export_opens_and_gives_the_same_tokens(stored, name, recorded, tmp_path, request):
    if name.startswith("native"):
        request.getfixturevalue("on_a_cpu")
    exported = probes.open_export(stored / f"export-{name}.zip", tmp_path)
    assert_same_result(probes.generate(exported, recorded, stored), recorded)
    if "stepped" in recorded:
        assert_same_result(probes.generate(exported, recorded["stepped"], stored), recorded["stepped"])
    if recorded["model"] == "llama":
        assert exported.tokenizer.get_vocab() == paddlegen.AutoTokenizer.from_pretrained(stored / "llama").get_vocab()
