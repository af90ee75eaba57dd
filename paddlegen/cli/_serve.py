"""`paddlegen serve`."""

import ipaddress
import re
import socket
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note
from paddlegen.cli._source import checkpoint_or_export
from paddlegen.cli._startup import require_extra
from paddlegen.errors import OptionError


def _origins(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    # Browsers send an origin in lower case, and without the last slash that their address bar shows.
    origins = [value.lower().removesuffix("/") for value in values]
    for value, origin in zip(values, origins, strict=True):
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*,?#]+", origin):
            raise click.BadParameter(f"{value!r} is not an origin, such as http://localhost:3000, or * for all.")
    return origins


@_options.with_flags(loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL)
@click.command(short_help="Serve a model with OpenAI's protocol.")
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free port.")
@click.option("--api-key", envvar="PADDLEGEN_API_KEY", show_envvar=True, help="Refuse requests that lack this key.")
@click.option("--served-model-name", metavar="NAME", help="The model's name in responses. By default MODEL.")
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=1024,
    metavar="N",
    help="The most prompts that run or wait; 1024 by default. More get status 429.",
)
@click.option(
    "--max-body-bytes",
    type=_options.Size(),
    help="The size limit of a request's body. By default 4M, or 64M for a model that reads pictures. A larger"
    " body gets status 413.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN",
    help="Let web pages from this origin call the server; * allows all. May be repeated.",
)
@click.option("--split-reasoning", is_flag=True, help="Give a model's thoughts as reasoning_content, not in content.")
@click.option("--tool-format", metavar="NAME", help="The format of the model's tool calls. By default, its template's.")
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    served_model_name: str | None,
    max_requests: int,
    max_body_bytes: int | None,
    allow_origin: list[str],
    split_reasoning: bool,
    tool_format: str | None,
    loading: dict[str, Any],
    parallel: dict[str, Any],
) -> None:
    """Serve MODEL, a folder, a Hugging Face name or an export, at /v1/chat/completions and /v1/completions.

    Ctrl-C or SIGTERM lets the running requests finish.
    """
    require_extra("serve", ["fastapi", "uvicorn", "prometheus_client", "llguidance"], "The server")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise click.UsageError("The API key is empty, or has white space around it.")
    if max_body_bytes == 0:
        raise click.UsageError("--max-body-bytes must be more than 0.")
    if tool_format is not None:
        loading = loading | {"tool_format": tool_format}
    source = checkpoint_or_export(model, loading, parallel)
    if not is_first_rank():
        source.follow_llm()
        return
    # The port is bound first, so that a port in use is reported before the model loads.
    with _bound(host, port) as listener, source.open_llm() as llm:
        from paddlegen.server import process
        from paddlegen.server.app import make_app

        name = served_model_name or model
        app = make_app(llm, name, api_key, max_requests, allow_origin, split_reasoning, max_body_bytes)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note("Warning: Whoever can reach this address can use the model. --api-key restricts that.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        process.run(app, listener, lambda: note(f"Listening on {url}"))


def _bound(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, which is what clients mostly mean by a name.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}.") from error
    return listener
