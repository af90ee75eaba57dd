"""A client of `paddlegen serve`, which runs as a process of its own on loopback."""

import http.client
import json
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from paddlegen import __version__

from . import Call, Job

_HOST = "127.0.0.1"
_JSON = {"Content-Type": "application/json"}
# Stands for each token that the server says it made, since the protocol has no ids.
_UNKNOWN = -1


class Engine:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        threads: int,
        backend: str,
        stream: bool = False,
        flags: Sequence[str] = (),
    ) -> None:
        self._streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        flags = ["--backend", backend, "--host", _HOST, "--port", "0", *flags]
        # It stays in the worker's process group, so it stops and ends with it.
        self._server = subprocess.Popen(
            [sys.executable, "-m", "paddlegen", "serve", folder, *flags],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        said, line = self._server.stderr, ""
        assert said is not None
        for line in said:
            if listening := re.search(r"Listening on http://\S+:(\d+)", line):
                self._port = int(listening[1])
                # A full pipe would block the server.
                threading.Thread(target=shutil.copyfileobj, args=(said, sys.stderr), daemon=True).start()
                return
        raise RuntimeError(f"the server did not start: {line.strip()}")

    def versions(self) -> dict[str, str]:
        return {"paddlegen": __version__}

    def prepare(self, job: Job) -> Call:
        body = {"max_tokens": job.new, "min_new_tokens": job.new, **self._streaming}

        def request(prompt: list[int]) -> list[int]:
            connection = http.client.HTTPConnection(_HOST, self._port)
            connection.request("POST", "/v1/completions", json.dumps(body | {"prompt": prompt}), _JSON)
            response = connection.getresponse()
            text = response.read().decode()
            connection.close()
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {text}")
            last = re.findall(r"^data: (\{.*)$", text, re.MULTILINE)[-1] if self._streaming else text
            return [_UNKNOWN] * json.loads(last)["usage"]["completion_tokens"]

        def call() -> list[list[int]]:
            with ThreadPoolExecutor(len(job.prompts)) as clients:
                return list(clients.map(request, job.prompts))

        return call
