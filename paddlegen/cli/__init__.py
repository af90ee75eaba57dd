"""The command line. Modules here import the library inside functions, so that `--help` answers at once."""

import atexit
import functools
import gc
import io
import sys
import warnings
from typing import NoReturn

import click

import paddlegen
from paddlegen.cli import _chat, _export, _generate, _info, _perplexity, _quantize, _serve
from paddlegen.cli._advice import usage_message
from paddlegen.cli._console import INTERRUPTED, note
from paddlegen.cli._options import in_flags
from paddlegen.errors import InputError, OptionError, PaddlegenError


@click.group(
    commands=[
        _chat.chat,
        _export.export,
        _generate.generate,
        _info.info,
        _perplexity.perplexity,
        _quantize.quantize,
        _serve.serve,
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(paddlegen.__version__, message="paddlegen %(version)s")
@click.pass_context
def _commands(context: click.Context) -> None:
    """Fast, repeatable text generation for PaddlePaddle."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> NoReturn:
    """Runs a command. A user's error is reported in one line on stderr, with a non-zero exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    atexit.register(_shorten_exit)
    warnings.showwarning = lambda message, *_: _warn_once(str(message))
    try:
        # Click itself exits quietly on a broken pipe.
        sys.exit(_commands.main(prog_name="paddlegen", standalone_mode=False))
    except (click.Abort, KeyboardInterrupt):
        sys.exit(INTERRUPTED)
    except click.UsageError as error:
        _fail(usage_message(error, sys.argv[1:]), error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (InputError, OptionError) as error:
        _fail(in_flags(str(error)))
    except (PaddlegenError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("There is not enough memory.")


def _shorten_exit() -> None:
    """Spares the last garbage collections a search of all of Paddle's objects, which takes a third of a second."""
    if "triton" in sys.modules:
        gc.unfreeze()  # Triton lists its uncollected objects as leaks, and the server has frozen them
    else:
        gc.freeze()


@functools.lru_cache
def _warn_once(message: str) -> None:
    note(f"Warning: {in_flags(message)}")


def _fail(message: str, status: int = 1) -> NoReturn:
    note("Error: " + " ".join(message.splitlines()))
    sys.exit(status)
