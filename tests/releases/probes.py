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
import tempfile
from pathlib import Path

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


def load(folder, hf=False, **options):
    config, module = paddlegen.AutoConfig.from_pretrained(folder), paddlegen.hf if hf else paddlegen
    kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    auto = getattr(module, "AutoModelFor" + ("Seq2SeqLM" if config.is_encoder_decoder else kind))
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
        auto = paddlegen.AutoProcessor if "picture" in call else paddlegen.AutoTokenizer
        with contextlib.closing(paddlegen.LLM(model, tokenizer=auto.from_pretrained(stored / call["model"]))) as llm:
            return _scored(llm, call) if call["llm"] == "score" else _written(llm, call, stored)
    if "hf" in call:
        return _as_in_transformers(model, call, paddlegen.hf.AutoTokenizer.from_pretrained(stored / call["model"]))
    output = model.generate(call["prompts"], **options, return_dict_in_generate=True)
    tokens = {"sequences": output.sequences.tolist(), "finish_reasons": output.finish_reasons}
    if "thoughts" in options:
        tokens["thoughts"] = output.thoughts.tolist()
    return tokens, output.sequence_scores.flatten().tolist()


def _written(llm, call, stored):
    prompts = call["prompts"]
    if "picture" in call:
        image = {"type": "image", "image": str(stored / call["picture"])}
        prompts = [[turn | {"content": [image, {"type": "text", "text": turn["content"]}]}] for (turn,) in prompts]
    results = getattr(llm, call["llm"])(prompts, **call["options"])
    texts = {name: [getattr(each, name) for each in results] for name in ("text", "token_ids", "finish_reason")}
    if call.get("parts"):
        texts |= {name: [getattr(each, name) for each in results] for name in ("content", "reasoning")}
        texts["tool_calls"] = [[[made.name, made.arguments] for made in each.tool_calls] for each in results]
    return texts, [each.score for each in results]


def _scored(llm, call):
    results = llm.score(call["prompts"][0], call["continuations"])
    tokens = {name: [getattr(each, name) for each in results] for name in ("token_ids", "is_greedy")}
    return tokens, [number for each in results for number in (each.logprob, *each.token_logprobs)]


def _as_in_transformers(model, call, tokenizer):
    if call["hf"] == "pipeline":
        results = paddlegen.hf.pipeline("text-generation", model, tokenizer=tokenizer)(
            call["prompts"], **call["options"]
        )
        return {"text": [each["generated_text"] for (each,) in results]}, []
    batch = tokenizer(call["prompts"], padding=True, padding_side="left", return_tensors="pd")
    output = model.generate(**batch, **call["options"], return_dict_in_generate=True, output_scores=True)
    return {"sequences": output.sequences.tolist()}, output.sequences_scores.tolist()


def resume(folder, run):
    """The text of a results file after `paddlegen generate --resume`."""
    with tempfile.TemporaryDirectory() as scratch:
        prompts, results = (Path(scratch, f"{name}.{run['ending']}") for name in ("prompts", "results"))
        for path in (prompts, results):
            path.write_bytes(run[path.stem].encode())
        command = [*COMMAND, "generate", folder, "--input", prompts, "--output", results, "--resume", *run["flags"]]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        return results.read_bytes().decode()


def returned(stored):
    """Objects that public calls return. Most of their classes have no public name."""
    model, ids = load(stored / "llama"), [[5, 6, 7]]
    traces = {"output_attentions": True, "output_hidden_states": True}
    forward = model(ids, labels=ids, use_cache=True, **traces)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    seq2seq = load(stored / "t5")
    with contextlib.closing(paddlegen.LLM(stored / "llama")) as llm:
        completion, score = llm.generate("a", max_new_tokens=1), llm.score("a", "b")
    hf = load(stored / "llama", hf=True)
    with_pictures = stored / "paddleocr_vl"  # which the first release's record lacks
    return {
        **({"processor": paddlegen.AutoProcessor.from_pretrained(with_pictures)} if with_pictures.exists() else {}),
        "score": score,
        "hf generate": hf.generate(ids, output_scores=True, output_logits=True, **traces, **options),
        "hf beams": hf.generate(ids, num_beams=2, output_scores=True, **options),
        "pipeline": paddlegen.hf.pipeline("text-generation", hf, tokenizer=llm.tokenizer),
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
