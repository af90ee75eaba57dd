"""Flags that commands share. Each is a Python option spelled with dashes, and is passed on only if it is given."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from paddlegen.cli._console import read_input


def _flag(names: str, kind: Any, explanation: str, **settings: Any) -> click.Option:
    if kind is bool:
        return click.Option(names.split(), is_flag=True, default=None, help=explanation)
    return click.Option(names.split(), type=kind, help=explanation, **settings)


class Size(click.ParamType):
    name = "size"

    def convert(self, value: Any, *context: Any) -> int:
        found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", str(value), re.IGNORECASE)
        if not found:
            self.fail(f"{value!r} is not a size such as 500000, 512M or 1.5G.", *context)
        return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))


def _schema(context: click.Context, flag: click.Parameter, value: str | None) -> str | None:
    if value == "-":
        raise click.BadParameter("Give the schema itself, or a file's name.")
    return value if value is None or value.lstrip().startswith("{") else read_input(value)[0]


# All but --device and --threads go to from_pretrained.
MODEL = [
    _flag(
        "--backend",
        click.Choice(["auto", "native", "paddle", "triton"]),
        "What computes: the native C++ kernels (CPU), Paddle's operators, or Triton kernels (GPU).",
    ),
    _flag(
        "--dtype",
        click.Choice(["float32", "bfloat16", "float16"]),
        "Convert the weights to this dtype. By default they lose no precision.",
    ),
    _flag(
        "--quantize", click.Choice(["int8", "int4"]), "Convert the weights to 8 or about 5 bits: smaller and faster."
    ),
    _flag(
        "--compute-dtype",
        click.Choice(["float32", "bfloat16", "float16"]),
        "Round activations to this dtype before each matrix product. bfloat16 is faster on processors that have it.",
    ),
    _flag(
        "--cache-dtype",
        click.Choice(["float32", "bfloat16", "float16", "int8"]),
        "The dtype of the cached keys and values. A smaller one saves memory, and is faster on long texts.",
    ),
    _flag("--device", str, "cpu, gpu or gpu:N. By default Paddle chooses.", metavar="DEVICE"),
    _flag("--threads", click.IntRange(1), "Threads on a CPU. By default one for each core.", metavar="N"),
    _flag("--adapter", str, "A LoRA adapter's folder or name, which is merged at load.", metavar="NAME"),
    _flag("--gguf-file", str, "The GGUF file to take from the folder or repository.", metavar="FILE"),
    _flag("--revision", str, "Branch, tag or commit on the hub."),
    _flag("--subfolder", str, "Where the model lies inside the folder or repository."),
    _flag("--cache-dir", click.Path(), "Where downloads are kept."),
    _flag("--local-files-only", bool, "Use the cache and download nothing."),
]

PARALLEL = [
    _flag("--tensor-parallel", click.IntRange(1), "Split each layer over this many ranks.", metavar="N"),
    _flag("--expert-parallel", bool, "Give each rank of --tensor-parallel whole experts, not a slice of each."),
    _flag("--pipeline-parallel", click.IntRange(1), "Divide the layers among this many ranks.", metavar="N"),
    _flag("--sequence-parallel", click.IntRange(1), "Split each prompt over this many ranks.", metavar="N"),
    _flag(
        "--sequence-mode",
        click.Choice(["all_to_all", "split_gather", "ring"]),
        "How --sequence-parallel splits a prompt. By default all_to_all.",
    ),
    _flag("--data-parallel", click.IntRange(1), "Divide the prompts among this many replicas.", metavar="N"),
]

# These go to LLM.
ENGINE = [
    _flag(
        "--cache-bytes",
        Size(),
        "The memory limit of the key-value cache. By default 2G, or on a GPU a share of its free memory.",
    ),
    _flag("--batch-size", click.IntRange(1), "The most sequences that run at once; 64 by default.", metavar="N"),
    _flag(
        "--assistant-model", str, "A draft model for speculative decoding. The text stays the same.", metavar="MODEL"
    ),
    _flag("--parse-special-tokens", bool, "Let text such as <|im_end|> in a user's message become a control token."),
]

GENERATION = [
    _flag(
        "--max-new-tokens",
        int,
        "The most new tokens. By default the checkpoint's limit, or else 512, or in a chat the rest of the context.",
    ),
    _flag("--min-new-tokens", int, "Allow no end token before this many new tokens."),
    _flag("--max-time", float, "Stop after this many seconds."),
    _flag("--stop-strings --stop", str, "Stop before this text. May be repeated.", multiple=True),
    _flag("--eos-token-id", int, "End at this token in place of the model's own. May be repeated.", multiple=True),
    _flag(
        "--decode-strategy",
        click.Choice(["greedy_search", "sampling", "beam_search"]),
        "The search. By default the one that the other flags imply.",
    ),
    _flag("--do-sample/--no-do-sample", bool, "Sample, or do not, whatever the checkpoint says."),
    _flag("--temperature", float, "Above 0 means sampling, and 0 greedy search."),
    _flag("--top-k", int, "Sample among this many of the likeliest tokens. 0 means no limit."),
    _flag("--top-p", float, "Sample among the likeliest tokens that have this probability together."),
    _flag("--min-p", float, "Sample among tokens with at least this share of the best one's probability."),
    _flag("--seed", int, "The same prompt and seed give the same text."),
    _flag("--num-beams", int, "Above 1 means beam search."),
    _flag("--num-beam-groups", int, "Split the beams into groups that avoid each other's tokens."),
    _flag("--diversity-rate --diversity-penalty", float, "The penalty between groups, or between sibling beams."),
    _flag("--length-penalty", float, "Higher values favour longer beams."),
    _flag("--length-normalization", click.Choice(["gnmt", "power"]), "PaddleNLP's rules for beams, or transformers'."),
    _flag("--early-stopping/--no-early-stopping", bool, "End beam search as soon as enough beams have ended."),
    _flag("--repetition-penalty", float, "Above 1 discourages the tokens seen so far."),
    _flag("--presence-penalty", float, "Taken off the logit of each token that has appeared."),
    _flag("--frequency-penalty", float, "Taken off a token's logit for each time that it has appeared."),
    _flag("--no-repeat-ngram-size", int, "Never repeat a run of this many tokens."),
    _flag("--suppress-tokens", int, "Never produce this token id. May be repeated.", multiple=True),
    _flag("--forced-bos-token-id", int, "Force this id as the first new token."),
    _flag("--forced-eos-token-id", int, "Force this id as the last token, if the length limit is reached."),
    _flag("--json-schema", str, "Write JSON that fits this schema, or the one in this file.", callback=_schema),
    _flag("--regex", str, "Write a text that matches this regular expression."),
    _flag("--choices", str, "Write one of these texts. Repeat it for each.", multiple=True),
    _flag("--prompt-lookup-num-tokens", int, "Draft this many tokens by prompt lookup. The text stays the same."),
]

GENERATION_AND_SAMPLES = [
    *GENERATION,
    _flag("--num-return-sequences", int, "The number of texts for each prompt, from sampling or beams."),
]
SYSTEM = click.option("--system", metavar="TEXT", help="A system message to open the conversation.")


def in_flags(message: str) -> str:
    """Rewrites the option names in a library message as flags. Quoted text stays as it is."""
    flags = [*GENERATION_AND_SAMPLES, *MODEL, *PARALLEL, *ENGINE]
    names = "|".join([*(str(flag.name) for flag in flags if "_" in str(flag.name)), "tool_format", "temperature"])
    # A name that is also a plain word counts only at the message's start, or before an equals sign.
    words = "^(?:seed|regex|choices)|(?:backend|kernels|quantize)(?==)"
    keyword = rf"(?<![\w/.-])({names}|{words})(=True|=|(?![\w/-]|\.\w))"

    def flag(found: re.Match[str]) -> str:
        return "--" + found[1].replace("_", "-") + " " * (found[2] == "=") if found[1] else found[0]

    return re.sub(rf"""(?<!\w)'[^']*'|"[^"]*"|{keyword}""", flag, message)


def with_flags(**groups: list[click.Option]) -> Callable[[click.Command], click.Command]:
    """Adds groups of flags to a command, whose function then gets each group's given values as one dict."""

    def add(command: click.Command) -> click.Command:
        function: Any = command.callback

        @functools.wraps(function)
        def collect(**values: Any) -> None:
            for argument, flags in groups.items():
                group = {flag.name: values.pop(str(flag.name)) for flag in flags}
                values[argument] = {
                    name: list(value) if isinstance(value, tuple) else value
                    for name, value in group.items()
                    if value not in (None, ())
                }
            function(**values)

        command.callback = collect
        command.params += [flag for flags in groups.values() for flag in flags]
        return command

    return add
