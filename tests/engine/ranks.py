"""Runs on each rank, and prints what LLM gave there."""

import json
import sys

import paddle

import paddlegen

folder, *axes = sys.argv[1:]
mesh = paddlegen.init_parallel(**dict.fromkeys(axes, 2))
paddle.seed(mesh.rank)
llm = paddlegen.LLM(folder, parallel=mesh, cache_bytes=200_000)
prompts = ["one", "two " * 30, "three"]
try:
    refusal = llm.generate(prompts[min(mesh.rank, 1)]).text
except ValueError as error:
    refusal = str(error)
stream = llm.stream("one", max_new_tokens=40)
next(stream)
stream.close()


def fail_on_the_long_prompt(ids, logits):
    return logits if ids.shape[1] < 30 else 1 / 0


try:
    failure = len(llm.generate(prompts, logits_processors=[fail_on_the_long_prompt], max_new_tokens=9))
except ZeroDivisionError as error:
    failure = str(error)

# How many steps are in flight when another begins.
engine, ahead = llm._engine, []
execute = engine._execute
engine._execute = lambda scheduled: ahead.append(len(engine._in_flight)) or execute(scheduled)
drafted = llm.generate(
    ["one", "two", "three", "four"], prompt_lookup_num_tokens=3, min_new_tokens=20, max_new_tokens=20
)
engine._execute = execute
traces = llm.model([[5, 6, 7], [8, 9, 10]], output_hidden_states=True, output_attentions=True)
report = {
    "traces": [x.flatten().tolist() for x in (*traces.hidden_states, *traces.attentions)],
    "drafted": [result.text for result in drafted],
    "steps overlap": sum(ahead) > 0.7 * len(ahead),
    "failure": failure,
    "beams": [result.text for result in llm.generate(prompts, num_beams=2, max_new_tokens=9)],
    "stream": "".join(llm.stream("one", regex="[a-z ]{30}", temperature=1.0, seed=3, max_new_tokens=20)),
    "unseeded": [result.text for result in llm.generate(prompts, temperature=1.0, max_new_tokens=9)],
    "scores": [each.logprob for each in llm.score("one two", [" three", " four five" * 9])],
    "refusal": refusal,
}
print(json.dumps(report))
