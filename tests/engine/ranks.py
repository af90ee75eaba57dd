"""Runs on each of two ranks, and prints what LLM gave there."""

import json
import sys

import paddle

import paddlegen

folder, axis = sys.argv[1:]
mesh = paddlegen.init_parallel(**{axis: 2})
paddle.seed(mesh.rank)
llm = paddlegen.LLM(folder, parallel=mesh, cache_bytes=200_000)
prompts = ["one", "two " * 30, "three"]
try:
    refusal = llm.generate(prompts[mesh.rank]).text
except ValueError as error:
    refusal = str(error)
stream = llm.stream("one", max_new_tokens=40)
next(stream)
stream.close()
report = {
    "beams": [result.text for result in llm.generate(prompts, num_beams=2, max_new_tokens=9)],
    "stream": "".join(llm.stream("one", regex="[a-z ]{30}", temperature=1.0, seed=3, max_new_tokens=20)),
    "unseeded": [result.text for result in llm.generate(prompts, temperature=1.0, max_new_tokens=9)],
    "refusal": refusal,
}
print(json.dumps(report))
