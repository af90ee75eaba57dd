"""Jobs in which something goes wrong, or is measured. Each rank saves what it saw."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

import paddlegen
from paddlegen import AutoModelForCausalLM, AutoModelForSeq2SeqLM, init_parallel

PROMPTS = [[5, 9, 33, 100], [41, 7]]
LONG = np.random.RandomState(0).randint(3, 101, (3, 200))


def outcome(call, *arguments, **options):
    try:
        result = call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return result[0].tolist() if isinstance(result, tuple) else "no error"


def at_step(step, action):
    """A logits processor that does something once."""

    def processor(input_ids, logits):
        if input_ids.shape[1] == len(PROMPTS[0]) + step:
            action()
        return logits

    return processor


class Closing(paddlegen.generation.BaseStreamer):
    puts = 0

    def put(self, value):
        self.puts += 1
        if self.puts == 4:
            self.close()

    def end(self):
        pass


def mistakes(folder, axis):
    seen = {
        "too many ranks": outcome(init_parallel, **{axis: 3}),
        "a mode without its axis": outcome(init_parallel, **{axis: 2}, sequence_mode="all_to_all"),
        "different degrees": outcome(init_parallel, **{axis if dist.get_rank() else "data": 2}),
    }
    mesh = init_parallel(**{axis: 2})
    load, second = AutoModelForCausalLM.from_pretrained, mesh.rank == 1
    seen["a damaged folder on one rank"] = outcome(load, folder / ("damaged" if second else "llama"), parallel=mesh)
    seen["no folder on one rank"] = outcome(load, folder / ("none" if second else "llama"), parallel=mesh)
    seen["an encoder-decoder"] = outcome(AutoModelForSeq2SeqLM.from_pretrained, folder / "t5", parallel=mesh)
    model = load(folder / "llama", parallel=mesh)
    seen["different prompts"] = outcome(model.generate, [[5, 6 + mesh.rank]])
    seen["different options"] = outcome(model.generate, PROMPTS, max_new_tokens=5 + mesh.rank)
    seen["different methods"] = outcome(model if second else model.generate, PROMPTS)
    seen["a bad id on one rank"] = outcome(model.generate, [[5, 500 if second else 6]])
    failing = at_step(2, lambda: second and 1 / 0)
    seen["an exception on one rank"] = outcome(model.generate, PROMPTS, logits_processors=[failing])
    seen["all banned"] = outcome(model.generate, PROMPTS, do_sample=True, suppress_tokens=list(range(101)))
    seen["saving onto a file"] = outcome(model.save_pretrained, folder / "llama/config.json")
    seen["other degrees later"] = outcome(init_parallel, data=2)
    blocks = model._network.decoder.blocks
    block, failures = blocks[0], [second]
    # Reading the shape keeps the block in Python, so that one rank fails while the other waits inside the pass.
    blocks[0] = lambda x, context: (x.shape, failures and failures.pop() and 1 / 0, block(x, context))[2]
    model._network.decoder._compiled.clear()
    seen["an exception inside a pass"] = outcome(model.generate, PROMPTS)
    endless = {"max_new_tokens": 200, "eos_token_id": None}
    seen["a closed stream"] = outcome(model.generate, PROMPTS[:1], streamer=None if second else Closing(), **endless)
    seen["out of time"] = outcome(model.generate, PROMPTS, max_time=0, **endless)
    seen["afterwards"] = outcome(model.generate, PROMPTS)
    return seen


def start(folder, axes):
    mesh = init_parallel(**dict.fromkeys(axes.split(","), 2))
    return outcome(
        AutoModelForCausalLM.from_pretrained(folder / "llama", parallel=mesh).generate, LONG, max_new_tokens=4
    )


def death(folder, axis):
    mesh = init_parallel(**{axis: 2})
    model = AutoModelForCausalLM.from_pretrained(folder / "llama", parallel=mesh)
    (folder / f"{mesh.rank}.pid").write_text(str(os.getpid()))
    (folder / f"{mesh.rank}.maps").write_text(Path("/proc/self/maps").read_text())

    def die():
        if mesh.rank == 1:
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    model.generate(PROMPTS, logits_processors=[at_step(2, die)])


def slowness(folder, axis):
    mesh = init_parallel(**{axis: 2})
    time.sleep(61 * (mesh.rank == 1))
    model = AutoModelForCausalLM.from_pretrained(folder / "llama", parallel=mesh)
    blocks = model._network.decoder.blocks
    block, naps = blocks[0], [61 * (mesh.rank == 0)]
    # Reading the shape keeps the block in Python, so that the nap falls inside the first pass.
    blocks[0] = lambda x, context: (x.shape, time.sleep(naps.pop() if naps else 0), block(x, context))[2]
    return outcome(model.generate, LONG)


def status(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


def costs(folder, axis):
    mesh = init_parallel(**{axis: 2})
    AutoModelForCausalLM.from_pretrained(folder / "llama", parallel=mesh)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    model = AutoModelForCausalLM.from_pretrained(folder / "wide", parallel=mesh)
    seen = {"cpus": sorted(os.sched_getaffinity(0))}
    seen |= {"peak": status("VmHWM") - before, "weights": sum(x.size for x in model.state_dict().values())}
    for name in ("few tokens", "many tokens"):
        model = AutoModelForCausalLM.from_pretrained(folder / name, parallel=mesh)
        for search, options in {
            "greedy": {},
            "top-k": {"do_sample": True, "top_k": 20},
            "beams": {"num_beams": 2},
        }.items():
            before = mesh.links.sent_bytes
            model.generate(PROMPTS[:1], eos_token_id=None, seed=1, **options)
            seen[f"{search}, {name}"] = mesh.links.sent_bytes - before
    return seen


class Summing(paddle.nn.Layer, paddlegen.GenerationMixin):
    """A user's own sharded model: every forward pass needs every rank."""

    def forward(self, input_ids):
        ranks = paddle.ones([1], "int64")
        dist.all_reduce(ranks)
        return paddle.nn.functional.one_hot((input_ids + ranks) % 20, 20)


def own_fleet(folder, axis):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    seen = {"other degrees": outcome(init_parallel, pipeline=2)}
    mesh = init_parallel()
    seen["mesh"] = repr(mesh)
    seen["tokens"] = outcome(AutoModelForCausalLM.from_pretrained(folder / "llama", parallel=mesh).generate, LONG)
    seen["synced"] = outcome(Summing().generate, [[2 + 6 * mesh.rank]], eos_token_id=10, synced_gpus=True)
    return seen


if __name__ == "__main__":
    name, place, along = sys.argv[1:]
    result = globals()[name](Path(place), along)
    (Path(place) / f"{dist.get_rank()}.json").write_text(json.dumps(result))
