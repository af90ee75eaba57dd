"""The flags that commands share. A flag is a Python option with dashes, and is passed on only where it is given."""

import functools
from collections.abc import Callable
from typing import Any

import click


def _flag(names: str, kind: Any, explanation: str, **settings: Any) -> click.Option:
    if kind is bool:
        return click.Option(names.split(), is_flag=True, default=None, help=explanation)
    return click.Option(names.split(), type=kind, help=explanation, **settings)


# All but --device and --threads go to from_pretrained.
MODEL = [
    _flag("--backend", click.Choice(["auto", "native", "paddle"]), "C++ kernels (CPU), or Paddle's own operators."),
    _flag("--dtype", click.Choice(["float32", "bfloat16", "float16"]), "Convert the weights. By default none is lost."),
    _flag("--device", str, "cpu, gpu or gpu:N. By default Paddle chooses.", metavar="DEVICE"),
    _flag("--threads", click.IntRange(1), "Threads of the native backend. By default one for each core.", metavar="N"),
    _flag("--revision", str, "Branch, tag or commit on the hub."),
    _flag("--subfolder", str, "Where the model lies inside the folder or repository."),
    _flag("--cache-dir", click.Path(), "Where downloads are kept."),
    _flag("--local-files-only", bool, "Use the cache and download nothing."),
]

GENERATION = [
    _flag("--max-new-tokens", int, "By default the checkpoint's limit, or else 512."),
    _flag("--min-new-tokens", int, "No end token before this many."),
    _flag("--max-time", float, "Stop after this many seconds."),
    _flag("--stop-strings --stop", str, "Stop before this text. May be repeated.", multiple=True),
    _flag("--eos-token-id", int, "End at this token in place of the model's own. May be repeated.", multiple=True),
    _flag(
        "--decode-strategy",
        click.Choice(["greedy_search", "sampling", "beam_search"]),
        "By default, what the other flags imply.",
    ),
    _flag("--do-sample/--no-do-sample", bool, "Sample, or do not, whatever the checkpoint says."),
    _flag("--temperature", float, "Above 0 means sampling, and 0 greedy search."),
    _flag("--top-k", int, "Sample among the likeliest tokens. 0 means no limit."),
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
    _flag("--forced-bos-token-id", int, "The first new token."),
    _flag("--forced-eos-token-id", int, "The last token, where the length limit is reached."),
]

SYSTEM = click.option("--system", metavar="TEXT", help="A system message to open the conversation.")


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
