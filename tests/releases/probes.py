"""What a user's program can see of paddlegen, shared by the recorder and the tests. It uses only public names."""

import contextlib
import hashlib
import http.client
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys

import paddlegen

COMMAND = [sys.executable, "-m", "paddlegen"]
SCORE_BOUND = 1e-4


def find(name):
    """The object of a name such as `paddlegen.generation:TopKProcess`."""
    return pkgutil.resolve_name(name)


def parameters(function):
    """Each parameter as [name, kind], followed by its default if it has one."""
    found = inspect.signature(function).parameters.values()
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [_shown(each.default)])] for each in found
    ]


def _shown(default):
    # The class of any other default is internal, and may move.
    return repr(default) if isinstance(default, bool | int | float | str | tuple | None) else "<object>"


def method(cls, name):
    """Whether a method needs an instance, and its parameters without `self`."""
    function = getattr(cls, name)
    bound = inspect.isfunction(inspect.getattr_static(cls, name))
    return {"needs_instance": bound, "parameters": parameters(function)[bound:]}


def load(folder, **options):
    seq2seq = paddlegen.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = paddlegen.AutoModelForSeq2SeqLM if seq2seq else paddlegen.AutoModelForCausalLM
    return auto.from_pretrained(folder, **options)


def weights(model):
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return {
        name: [list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()[:16]] for name, array in arrays.items()
    }


def open_export(archive, scratch):
    shutil.unpack_archive(archive, scratch)
    return paddlegen.ExportedModel(scratch / "model")


def generate(model, call, stored):
    """The tokens and scores of a recorded call. `stored` is the folder with the models that it names."""
    options = dict(call["options"])
    if "thoughts" in options:
        options["thoughts"] = paddlegen.ThoughtConfig(**options["thoughts"])
    if "assistant_model" in options:
        options["assistant_model"] = load(stored / options["assistant_model"], backend=model.backend)
    if "llm" in call:
        tokenizer = paddlegen.AutoTokenizer.from_pretrained(stored / call["model"])
        with contextlib.closing(paddlegen.LLM(model, tokenizer=tokenizer)) as llm:
            results = getattr(llm, call["llm"])(call["prompts"], **options)
        texts = {name: [getattr(each, name) for each in results] for name in ("text", "token_ids", "finish_reason")}
        return texts, [each.score for each in results]
    output = model.generate(call["prompts"], **options, return_dict_in_generate=True)
    tokens = {"sequences": output.sequences.tolist(), "finish_reasons": output.finish_reasons}
    if "thoughts" in options:
        tokens["thoughts"] = output.thoughts.tolist()
    return tokens, output.sequence_scores.flatten().tolist()


def returned(stored):
    """Objects that public calls return. Most of their classes have no public name."""
    model, ids = load(stored / "llama"), [[5, 6, 7]]
    traces = {"output_attentions": True, "output_hidden_states": True}
    forward = model(ids, labels=ids, use_cache=True, **traces)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    seq2seq = load(stored / "t5")
    with contextlib.closing(paddlegen.LLM(stored / "llama")) as llm:
        completion = llm.generate("a", max_new_tokens=1)
    return {
        "forward": forward,
        "seq2seq forward": seq2seq(ids, labels=ids, use_cache=True, **traces),
        "encoder": seq2seq.get_encoder()(ids),
        "past_key_values": forward.past_key_values,
        "generate": model.generate(ids, num_beams=2, top_logprobs=1, output_scores=True, **traces, **options),
        "thoughts": load(stored / "thinker").generate(ids, thoughts=paddlegen.ThoughtConfig(), **options),
        "llm": llm,
        "completion": completion,
        "tokenizer": llm.tokenizer,
    }


def help_of(*command):
    return subprocess.run([*COMMAND, *command, "--help"], capture_output=True, text=True, check=True, timeout=60).stdout


def command_line(command):
    """A command's arguments, and for each flag whether it takes a value, its choices and its default."""
    text = help_of(*command.split())
    flags = {}
    for entry in re.split(r"\n  (?=-)", text.partition("\nOptions:")[2].partition("\nCommands:")[0])[1:]:
        head = re.split(r"  |\n", entry)[0]
        names, value = re.fullmatch(r"(-[\w-]+(?:(?:, | / )-[\w-]+)*) ?(.*)", head).groups()
        notes = re.findall(r"(?:\[|; )((?:default|env var): [^;\]]+|required)", " ".join(entry.split()))
        choices = value[1:-1].split("|") if value.startswith("[") else []
        for name in re.split(r", | / ", names):
            flags[name] = {"takes_value": bool(value), "choices": choices, "notes": notes}
    return {"arguments": text.partition("\n\n")[0].partition("[OPTIONS]")[2].split(), "flags": flags}


@contextlib.contextmanager
def serving(folder):
    """The port of `paddlegen serve` on loopback."""
    command = [*COMMAND, "serve", str(folder), "--port", "0", "--served-model-name", "tiny"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PADDLEGEN_API_KEY": "key"}
    ) as process:
        try:
            lines = []
            while not (line := process.stderr.readline()).startswith("Listening on"):
                assert line, "".join(lines)
                lines.append(line)
            yield int(line.rpartition(":")[2])
        finally:
            process.kill()


def ask(port, route, body=None):
    """The status of a request, and the names in its answer: the paths of JSON fields, or metrics and their labels."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        connection.request(*route.split(), body and json.dumps(body), headers)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("Content-Type")
    if kind.startswith("text/plain"):
        samples = re.findall(r"^(paddlegen_\w+)(?:\{(\w+)=)?", text, re.MULTILINE)
        # Prometheus's client adds the _created series of its own accord.
        names = {f"{name}{{{label}}}" for name, label in samples if not name.endswith("_created")}
    else:
        documents = re.findall(r"^data: (\{.*)", text, re.MULTILINE) if kind.startswith("text/event-stream") else [text]
        names = {path for document in documents for path in _paths(json.loads(document))}
    return response.status, sorted(names)


def _paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, path)
    # The keys of a text completion's top_logprobs are tokens, not fields.
    elif isinstance(value, dict) and path != "choices.logprobs.top_logprobs.":
        for name, item in value.items():
            yield path + name
            yield from _paths(item, f"{path}{name}.")
