"""Advice for a command line that was written for another program, such as vLLM or llama.cpp."""

from collections.abc import Sequence

import click

# Each of our flags, and the flags of other programs that do its job.
_EQUIVALENTS = {
    "--max-new-tokens": "--max-tokens --max-length --n-predict --predict -n",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--system": "--system-prompt -sys",
    "--input": "--file -f",
    "--threads": "-t",
    "--quantize": "--quantization",
    "--adapter": "--lora --lora-modules",
    "--device": "--n-gpu-layers --gpu-layers -ngl",
    "--batch-size": "--max-num-seqs -np",
    "--cache-bytes": "--gpu-memory-utilization --kv-cache-memory-bytes",
    "--cache-dtype": "--kv-cache-dtype",
    "--assistant-model": "--speculative-model --model-draft -md",
    "--tensor-parallel": "--tensor-parallel-size -tp",
    "--pipeline-parallel": "--pipeline-parallel-size -pp",
    "--data-parallel": "--data-parallel-size -dp",
    "--tool-format": "--tool-call-parser",
    "--split-reasoning": "--reasoning-parser",
}
# Flags without an equivalent, by the advice for them.
_OTHERS = {
    "Give the model as the first argument, without a flag.": "--model --model-name-or-path -m",
    "`paddlegen generate` takes the prompt as its second argument, without a flag.": "--prompt -p",
    "The context has the model's own length, and --cache-bytes limits its memory.": "--max-model-len --ctx-size -c",
    "Leave it out: paddlegen never runs code from a checkpoint.": "--trust-remote-code",
    "Leave it out: chat templates and tools need no flag.": "--enable-auto-tool-choice --jinja",
}
_EXTRA_ARGUMENTS = {
    "generate": "Put a prompt of several words in quotes.",
    "chat": "chat reads its messages from stdin. For one answer, use `paddlegen generate --chat`.",
}


def usage_message(error: click.UsageError, arguments: Sequence[str]) -> str:
    """Click's message, or one with advice where the mistake is a known one."""
    message = error.format_message()
    if error.ctx is None:
        return message
    command = error.ctx.command
    if isinstance(error, click.NoSuchOption):
        # Click takes -tp for -t and -p, so the whole flag is looked up among the arguments.
        for typed in (argument.partition("=")[0] for argument in arguments if argument.startswith(error.option_name)):
            if advice := _advice(typed.replace("_", "-"), command):
                return f"No such option {typed!r}. {advice}"
    elif "unexpected extra argument" in message and (advice := _EXTRA_ARGUMENTS.get(str(command.name))):
        return f"{message}. {advice}"
    return message


def _advice(flag: str, command: click.Command) -> str | None:
    own = {name for parameter in command.params for name in parameter.opts}
    tables = _OTHERS | {f"Use {ours}.": theirs for ours, theirs in _EQUIVALENTS.items() if ours in own}
    return next((advice for advice, flags in tables.items() if flag in flags.split()), None)
