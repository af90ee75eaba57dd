"""Runs jobs on two hosts of two ranks each, which are network namespaces: `python -m tools.two_hosts`.

It checks their tokens against one process's, times them with and without an added delay, and then cuts the link. It
needs root and iproute2. The wire between the hosts is two TUN devices, whose packets this process carries.
"""

import contextlib
import fcntl
import functools
import json
import os
import queue
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = [{"tensor": 4}, {"tensor": 2, "pipeline": 2}]
DELAYS = (0.0, 0.001)  # seconds, each way
_PROMPT, _NEW = list(range(300, 364)), 16
_SUM_KILOBYTES = (4, 64, 1024)
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Wire:
    def __init__(self) -> None:
        self.delay, self.cut = 0.0, False

    def carry(self, source: int, target: int) -> None:
        packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def read() -> None:
            while True:
                packet = os.read(source, 1 << 16)
                packets.put((time.monotonic() + self.delay, packet))

        def write() -> None:
            while True:
                due, packet = packets.get()
                time.sleep(max(due - time.monotonic(), 0))
                if not self.cut:
                    os.write(target, packet)

        for work in (read, write):
            threading.Thread(target=_quiet, args=[work], daemon=True).start()


def _quiet(work: Any) -> None:
    with contextlib.suppress(OSError):  # the device ends with its namespace
        work()


@contextlib.contextmanager
def hosts(wire: Wire) -> Iterator[list[str]]:
    names, devices = [f"paddlegen-{os.getpid()}-{index}" for index in (1, 2)], []
    with contextlib.ExitStack() as stack:
        for index, name in enumerate(names, 1):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            devices.append(os.open("/dev/net/tun", os.O_RDWR))
            device = f"pg{os.getpid()}-{index}"
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH", device.encode(), _TUN_WITHOUT_HEADER))
            subprocess.run(["ip", "link", "set", device, "netns", name, "name", "wire", "mtu", "9000"], check=True)
            for command in (f"address add 10.77.0.{index}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        wire.carry(*devices)
        wire.carry(*devices[::-1])
        yield names


def generate(model: Any, count: int) -> tuple[list[int], float]:
    start = time.perf_counter()
    ids = model.generate([_PROMPT], max_new_tokens=count, eos_token_id=None)[0].tolist()[0]
    return ids, time.perf_counter() - start


def time_sums(axis: Any) -> dict[str, float]:
    """Milliseconds for a sum, by its size and by what carries it between the hosts."""
    import paddle

    from paddlegen.parallel import cpu_axis

    usual, found = cpu_axis._SMALL_BYTES, {}
    for kilobytes in _SUM_KILOBYTES:
        for carrier, cpu_axis._SMALL_BYTES in {"links": sys.maxsize, "gloo": 0}.items():
            seconds = timeit.repeat(functools.partial(axis.sum, paddle.ones([kilobytes * 256])), number=1, repeat=15)
            found[f"{kilobytes} KB on {carrier}"] = round(statistics.median(seconds) * 1000, 1)
    cpu_axis._SMALL_BYTES = usual
    return found


def rank(folder: Path, degrees: dict[str, int]) -> None:
    """The stages are files, since the ranks and their controller share a file system but no network."""
    import paddlegen

    mesh = paddlegen.init_parallel(**degrees)
    model = paddlegen.AutoModelForCausalLM.from_pretrained(MODEL, parallel=mesh)
    generate(model, 2)
    for stage in range(len(DELAYS)):
        wait_for(folder / f"start {stage}")
        prompt = min(generate(model, 1)[1] for _ in range(3))
        ids, whole = min((generate(model, 1 + _NEW) for _ in range(3)), key=lambda each: each[1])
        sums = time_sums(mesh.tensor) if mesh.tensor.size == 4 else {}
        if mesh.rank == 0:
            publish(folder / f"end {stage}", [ids, len(_PROMPT) / prompt, _NEW / (whole - prompt), sums])
    try:
        while True:
            generate(model, 100)
    except paddlegen.PaddlegenError as error:
        publish(folder / f"error {mesh.rank}", f"{type(error).__name__}: {error}")


def publish(path: Path, value: Any) -> None:
    path.with_suffix(".partial").write_text(json.dumps(value))
    path.with_suffix(".partial").rename(path)


def wait_for(path: Path) -> Any:
    deadline = time.monotonic() + 240
    while not path.exists():
        if time.monotonic() > deadline:
            logs = [log.read_text()[-2000:] for log in path.parent.glob("*/workerlog.*")]
            raise TimeoutError("\n".join([f"No {path.name!r} came.", *logs]))
        time.sleep(0.05)
    return json.loads(path.read_text())


def job(degrees: dict[str, int], wanted: list[int]) -> None:
    wire = Wire()
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"GLOO_SOCKET_IFNAME": "wire", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as place, hosts(wire) as names, contextlib.ExitStack() as stack:
        folder = Path(place)
        for index, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "paddle.distributed.launch", "--nnodes", "2"]
            command += ["--master", "10.77.0.1:8090", "--host", f"10.77.0.{index + 1}", "--rank", str(index)]
            command += ["--nproc_per_node", "2", "--log_dir", f"{place}/{index}", __file__, place, json.dumps(degrees)]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            launcher = stack.enter_context(subprocess.Popen(command, env=environment, **quiet))
            stack.callback(launcher.terminate)  # it then ends its ranks
        for stage, wire.delay in enumerate(DELAYS):
            publish(folder / f"start {stage}", None)
            ids, prefill, decode, sums = wait_for(folder / f"end {stage}")
            print(f"{degrees}, {wire.delay * 1000:g} ms: prefill {prefill:.0f} and decode {decode:.1f} tokens a second")
            for name, milliseconds in sums.items():
                print(f"  a sum of {name}: {milliseconds} ms")
            if ids != wanted:
                raise SystemExit(f"The tokens are {ids}, but one process gives {wanted}.")
        time.sleep(1)
        wire.cut, start = True, time.monotonic()
        errors = {wait_for(folder / f"error {each}") for each in range(4)}
        print(f"{time.monotonic() - start:.0f} s after the cut, all ranks had raised:", *sorted(errors), sep="\n  ")


def main() -> None:
    import paddlegen

    wanted = generate(paddlegen.AutoModelForCausalLM.from_pretrained(MODEL), 1 + _NEW)[0]
    for degrees in LAYOUTS:
        job(degrees, wanted)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rank(Path(sys.argv[1]), json.loads(sys.argv[2]))
    else:
        main()
