"""`paddlegen info`."""

import platform

import click

import paddlegen
from paddlegen.cli._startup import start_paddle


@click.command(short_help="Show versions, the device, the backend and its threads.")
def info() -> None:
    """Show versions, the device, backend, instruction set and threads that a model would use, and the fastest flags."""
    from importlib.metadata import version

    libraries = {name: version(name) for name in ("numpy", "safetensors", "tokenizers", "huggingface_hub")}
    # These come first, so that they show even where Paddle is missing.
    _print({"paddlegen": paddlegen.__version__, "python": platform.python_version(), **libraries})
    paddle = start_paddle()

    from paddlegen.backends.choice import describe

    _print({"paddle": paddle.__version__, "device": paddle.get_device(), **describe()})


def _print(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        click.echo(f"{name + ':':<17}{value}")
