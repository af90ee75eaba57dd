"""Runs on each rank, and prints the tokens of a sharded model on the Triton backend, and what its graphs hold."""

import json
import sys

import paddlegen
from tools.gpu_check.interpreter import quicker_interpreter

folder, prompts, searches = sys.argv[1], *map(json.loads, sys.argv[2:])
mesh = paddlegen.init_parallel(tensor=2)
model = paddlegen.AutoModelForCausalLM.from_pretrained(folder, backend="triton", dtype="float32", parallel=mesh)
device, graphs = model._network.backend.device, []
capture = device.capture
device.capture = lambda launches: graphs.append(launches) or capture(launches)
with quicker_interpreter():
    tokens = [model.generate(prompts, max_new_tokens=3, eos_token_id=[], **each)[0].tolist() for each in searches]
sums = [sum(type(each).__name__ == "_InPlaceSum" for each in graph) for graph in graphs]
print(json.dumps({"tokens": tokens, "sums": sums}))
