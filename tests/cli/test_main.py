import importlib.util
import signal
import subprocess
import sys

import pytest

import paddlegen
from paddlegen.cli._options import in_flags


@pytest.mark.parametrize("command", [[], ["generate"], ["chat"], ["perplexity"], ["export"], ["serve"], ["info"]])
def test_help_imports_nothing_heavy(run, command):
    out, imports = run(*command, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert out.startswith("Usage: paddlegen")
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in modules
    assert not modules & {"paddle", "numpy", "tokenizers", "huggingface_hub", "jinja2"}


def test_version_and_no_command(run):
    assert run("--version")[0] == f"paddlegen {paddlegen.__version__}\n"
    assert run()[0] == run("--help")[0]


def test_info(run):
    out, err = run("info", PADDLEGEN_NUM_THREADS="3", CUDA_VISIBLE_DEVICES="")
    facts = dict(map(str.strip, line.split(":", 1)) for line in out.splitlines())
    assert facts.items() >= {"paddlegen": paddlegen.__version__, "device": "cpu", "threads": "3"}.items()
    assert facts.keys() >= {"python", "paddle", "backend", "instruction set"}
    assert err == ""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("generat", 2, "No such command"),
        ("generate ./absent hi", 1, "There is no folder ./absent"),
        ("generate MODEL", 2, "Give a PROMPT"),
        ("generate MODEL hi --input -", 2, "not both"),
        ("generate MODEL hi --input-format text", 2, "needs --input"),
        ("generate MODEL hi --line-options", 2, "needs --input"),
        ("generate MODEL --input - --resume", 2, "needs a file as --output"),
        ("generate MODEL hi --system x", 2, "needs --chat"),
        ("generate MODEL -", 1, "The prompt is empty"),
        ("generate MODEL --input absent.txt", 1, "absent.txt cannot be read"),
        ("generate MODEL hi --max-new-token 3", 2, "--max-new-tokens"),
        ("serve MODEL --max-model-len 2048", 2, "The context has the model's own length"),
        ("serve MODEL -tp 2", 2, "No such option '-tp'. Use --tensor-parallel."),
        ("export MODEL out --quantize int8", 2, "needs --kernels native"),
        ("generate MODEL two words", 2, "in quotes"),
        ("generate MODEL hi --mm-processor-kwargs 3", 2, "not a JSON object"),
        ("generate MODEL hi --top-k many", 2, "--top-k"),
        ("generate MODEL hi --top-p 2", 1, "--top-p must be"),
        ("generate MODEL hi --device gpu:99", 1, "no device 'gpu:99'"),
        ("generate MODEL hi --output absent/out.jsonl", 1, "absent/out.jsonl cannot be written"),
        ("generate MODEL hi --cache-bytes lots", 2, "not a size"),
        ("generate MODEL hi --json-schema absent.json", 1, "absent.json cannot be read"),
        ("generate MODEL hi --sequence-mode ring", 2, "needs --sequence-parallel"),
        ("serve MODEL --expert-parallel", 2, "needs --tensor-parallel above 1"),
        ("serve MODEL --api-key=", 2, "The API key is empty"),
        ("perplexity MODEL -", 1, "stdin is too short"),
        ("chat openai-community/gpt2", 1, "no chat template"),
    ],
)
def test_a_mistake_gets_one_line(run, folder, arguments, status, message):
    out, err = run(*(folder if word == "MODEL" else word for word in arguments.split()), status=status)
    (line,) = err.splitlines()
    assert (out, line[:7]) == ("", "Error: ")
    assert message in line


@pytest.mark.parametrize("command", [["serve", "./absent"], ["generate", "./absent", "hi", "--regex=a"]])
def test_a_missing_extra_is_reported_before_the_model_is_opened(command):
    script = "import sys; from paddlegen.cli import main; sys.modules['llguidance'] = None; main()"
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("extra, or `pip install llguidance`.\n")


def test_a_command_that_used_triton_ends_quietly():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs the triton extra")
    script = "import gc, triton; from paddlegen.cli import main; gc.freeze(); main()"
    done = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_unknown_model_type(run, folder_of):
    folder = folder_of("llama")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"mamba"'))
    (line,) = run("generate", folder, "hi", status=1)[1].splitlines()
    assert "mamba" in line


@pytest.fixture
def endless(start, folder_of):
    """A process that has begun to print a text which would take very long."""
    folder = folder_of("llama", max_position_embeddings=100_000)
    process = start("generate", folder, "hi", "--min-new-tokens", 90_000, "--max-new-tokens", 90_000)
    assert process.stdout.read(1)
    return process


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_signals_end_a_run_quietly(endless, sent, status):
    endless.send_signal(sent)
    assert (endless.communicate(timeout=60)[1].strip(), endless.returncode) == (b"", status)


def test_ctrl_c_while_paddle_is_imported(start):
    process = start("info", variables={"PYTHONPROFILEIMPORTTIME": "1"})
    next(line for line in process.stderr if b" paddle." in line)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.stderr.read()
    assert process.wait(60) == 130


def test_a_closed_pipe_ends_a_run_quietly(endless):
    endless.stdout.close()
    assert (endless.wait(60), endless.stderr.read()) == (1, b"")


def test_a_full_disk(start, folder):
    with open("/dev/full", "wb") as full:
        process = start("generate", folder, "hi", stdout=full, stdin=subprocess.DEVNULL)
    assert process.communicate(timeout=120)[1] == b"Error: [Errno 28] No space left on device\n"


def test_messages_name_flags_but_leave_the_users_words():
    assert in_flags("num_beams=4 needs do_sample=True, or top_k.") == "--num-beams 4 needs --do-sample, or --top-k."
    assert in_flags("seed must be set") == "--seed must be set"
    assert in_flags("cache_dtype='int8' needs kernels='native'.") == "--cache-dtype 'int8' needs --kernels 'native'."
    untouched = """The model's field 'top_k' in runs/top_p, top_k.txt and "a min_p" has no seed."""
    assert in_flags(untouched) == untouched
