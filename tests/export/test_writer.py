"""What `to_static` takes, what it refuses, and what it leaves behind."""

import fcntl
import itertools
import math
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddlegen import LLM, ExportedModel, GenerationConfig, PaddlegenWarning, ThoughtConfig
from paddlegen.backends import modes
from paddlegen.errors import GenerationError, OptionError
from paddlegen.export import files
from tests.export.comparing import PROMPTS, assert_same


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class FirstTokenBonus:
    """It holds a tensor, branches on a length, and would notice padding."""

    def __init__(self):
        self.bias = paddle.linspace(0, 1, 101)

    def __call__(self, input_ids, logits):
        logits[:, 10] = -math.inf
        if input_ids.shape[1] > 6:
            logits = logits + 3 * paddle.nn.functional.one_hot(input_ids[:, 0], 101)
        return logits + self.bias


def test_paddlenlps_keys_and_a_users_processor(load_tiny, tmp_path, capfd):
    model = load_tiny("llama-tied", "paddle", num_hidden_layers=1)
    options = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "logits_processors": [FirstTokenBonus()]}
    with pytest.warns(PaddlegenWarning, match="in float32, not float16"):
        model.to_static(str(tmp_path / "model"), {"use_top_p": True, "dtype": "float16", **options})
    exported = ExportedModel(tmp_path / "model")
    call = {"input_ids": PROMPTS, "top_p": 0.9, "temperature": 3.0, "seed": 1}
    assert_same(exported.generate(**call), model.generate(**call, **options, do_sample=True, top_k=0))
    assert exported.tokenizer is None
    assert capfd.readouterr() == ("", "")
    weights = sum(4 * int(tensor.size) for tensor in model.state_dict().values())
    assert weights < (tmp_path / "model.pdiparams").stat().st_size < weights + 4 * 101 * 60


@pytest.mark.slow
def test_threads_export_and_generate_at_once(llama, llama_export, tmp_path):
    model, configs = llama, {"a": {}, "b": {"repetition_penalty": 2.0}}
    llm = LLM(model, tokenizer=ExportedModel(llama_export).tokenizer)
    text = llm.generate("w5", max_new_tokens=3)
    wanted = {name: model.generate(PROMPTS, **config) for name, config in configs.items()}
    with ThreadPoolExecutor(2) as threads:
        exports = [threads.submit(model.to_static, tmp_path / name, config) for name, config in configs.items()]
        while wait(exports, 0.1).not_done:
            assert_same(model.generate(PROMPTS), wanted["a"])
            assert llm.generate("w5", max_new_tokens=3) == text
    for name, export in zip(configs, exports, strict=True):
        export.result()
        assert_same(ExportedModel(tmp_path / name).generate(PROMPTS), wanted[name])


@pytest.mark.parametrize("inside", [modes.tracing, lambda: modes._modes.changed], ids=["an export", "the lock"])
def test_an_llm_may_be_collected_while_its_thread_is_held_up(llama, llama_export, inside):
    before = set(threading.enumerate())
    llm = LLM(llama, tokenizer=ExportedModel(llama_export).tokenizer)
    (engine,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "paddlegen")

    def collect():
        with inside():
            llm._finalizer()

    threading.Thread(target=collect, daemon=True).start()
    engine.join(60)
    assert not engine.is_alive()


def test_a_new_export_replaces_all_of_an_old_one(load_tiny, copied):
    model = load_tiny(num_hidden_layers=1)
    config = GenerationConfig(num_beams=2, num_return_sequences=2, max_new_tokens=3, forced_bos_token_id=9)
    model.to_static(copied, config)
    exported = ExportedModel(copied)
    assert len(contents(copied.parent)) == 4
    assert_same(exported.generate(PROMPTS), model.generate(PROMPTS, config))
    assert_same(exported.generate(PROMPTS, max_new_tokens=0), model.generate(PROMPTS, config, max_new_tokens=0))
    with pytest.warns(PaddlegenWarning, match="Fewer sequences"):
        assert_same(*(each.generate(PROMPTS, config, max_new_tokens=1) for each in (exported, model)))
    with pytest.raises(OptionError, match="decode_strategy was fixed"):
        exported.generate(PROMPTS, do_sample=True)


def test_a_row_with_every_token_banned_raises(llama, tmp_path):
    def late_ban(input_ids, logits):
        return logits + paddle.log((input_ids[:, :1] != 99).astype("float32"))

    llama.to_static(tmp_path / "model", {"logits_processors": late_ban})
    with pytest.raises(GenerationError, match="Prompt 1 has no token"):
        ExportedModel(tmp_path / "model").generate([[5], [99]])


def on_the_host(input_ids, logits):
    return paddle.to_tensor(np.sort(logits.numpy()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"stop_strings": ["a"], "tokenizer": object()}, "stop_strings cannot be exported"),
        (GenerationConfig(max_time=0), "max_time cannot be exported"),
        ({"regex": "a"}, "regex cannot be exported"),
        ({"output_scores": True, "return_dict_in_generate": True}, "output_scores cannot be exported"),
        ({"stopping_criteria": [max]}, "stopping_criteria cannot be exported"),
        ({"prefix_allowed_tokens_fn": max}, "prefix_allowed_tokens_fn cannot be exported"),
        ({"logits_processors": [on_the_host]}, "on_the_host cannot be exported"),
        ({"bad_words_ids": [[101]]}, "outside the vocabulary"),
        ({"top_q": 1}, "no generation option 'top_q'"),
        ({"dtype": "int8"}, "dtype must be"),
        ("sampling", "a GenerationConfig or a dict"),
    ],
)
def test_refusals_leave_an_earlier_export_whole(llama, copied, config, message):
    before = contents(copied.parent)
    with pytest.raises(OptionError, match=message):
        llama.to_static(copied, config)
    assert contents(copied.parent) == before
    assert paddle.in_dynamic_mode()


def test_quantized_and_thinking_models_are_refused(load, tiny, tmp_path):
    with pytest.raises(OptionError, match="quantize='int8' cannot be exported"):
        load(tiny(), quantize="int8").to_static(tmp_path / "out" / "model")
    model = load(tiny())
    model.thoughts = ThoughtConfig()
    with pytest.raises(OptionError, match="thoughts cannot be exported"):
        model.to_static(tmp_path / "out" / "model")
    assert not contents(tmp_path / "out")


def test_an_export_that_differs_from_its_model_is_discarded(llama, copied):
    counter, before = itertools.count(), contents(copied.parent)
    with pytest.raises(GenerationError, match="differs from the model"):
        llama.to_static(copied, {"logits_processors": lambda ids, logits: logits * (1.0 + next(counter))})
    assert contents(copied.parent) == before


def test_an_interrupt_while_tracing(llama, copied):
    def interrupt(input_ids, logits):
        raise KeyboardInterrupt

    before = contents(copied.parent)
    with pytest.raises(KeyboardInterrupt):
        llama.to_static(copied, {"logits_processors": interrupt})
    assert contents(copied.parent) == before
    assert paddle.in_dynamic_mode()


def test_ctrl_c_while_paddle_records_an_operators_stack(llama, copied, monkeypatch, request):
    before, extract, calls = contents(copied.parent), traceback.extract_stack, itertools.count(1)

    def interrupted(*arguments, **keywords):  # called from Paddle's C++
        if next(calls) == 50:
            signal.raise_signal(signal.SIGINT)
        return extract(*arguments, **keywords)

    monkeypatch.setattr(traceback, "extract_stack", interrupted)
    # A shell's background jobs inherit an ignored Ctrl-C.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    with pytest.raises(KeyboardInterrupt):
        llama.to_static(copied)
    assert next(calls) < 100  # one call of Paddle may add a dozen operators, and the whole trace has hundreds
    assert contents(copied.parent) == before


def test_files_are_synced_while_open_for_writing_as_windows_needs(copied, monkeypatch):
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
    with files.draft_of(copied) as draft:
        files.file_of(draft, files.PROGRAM).write_text("new")
        files.publish(draft, copied, [])
    assert (modes, files.file_of(copied, files.PROGRAM).read_text()) == ([os.O_RDWR], "new")


@pytest.mark.parametrize("moves", range(1, 9))
def test_an_interrupt_while_the_files_move(copied, monkeypatch, moves):
    before, rename, counter = contents(copied.parent), Path.rename, itertools.count(1)

    def interrupted(source, target):
        rename(source, target)
        if next(counter) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with files.draft_of(copied) as draft:
        for ending in (files.PROGRAM, files.WEIGHTS, files.MANIFEST):
            files.file_of(draft, ending).write_text("new")
        with pytest.raises(KeyboardInterrupt):
            files.publish(draft, copied, [])
    assert contents(copied.parent) == before


@pytest.mark.parametrize(
    ("path", "message"), [("", "start of its files' names"), ("config", "not part of"), ("config.json/a", "is a file")]
)
def test_bad_paths(llama, tmp_path, path, message):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises((OptionError, OSError), match=message):
        llama.to_static(f"{tmp_path}/{path}")
    assert contents(tmp_path) == {"config.json": b"{}"}
