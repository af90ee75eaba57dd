"""Runs on each stage of a pipeline, and prints what LLM gave there and how it scheduled."""

import json
import sys

import paddlegen

KINDS = [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3, "temperature": 0.3, "seed": 1}]
PROMPTS = [[5, 6, 7] * 12 + [last] * last for last in range(3, 11)] + [[9] * 200]


def answers(llm):
    results = [each for kind in KINDS for each in llm.generate(PROMPTS, max_new_tokens=20, **kind)]
    return [each.token_ids for each in results], sum(each.cached_tokens for each in results)


if __name__ == "__main__":
    llm = paddlegen.LLM(sys.argv[1], parallel=paddlegen.init_parallel(pipeline=2), cache_bytes=int(sys.argv[2]))
    print(json.dumps([*answers(llm), llm._engine.load[:6]]))
