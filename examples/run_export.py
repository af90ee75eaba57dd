"""Runs an export with only `paddle` and `tokenizers` installed.

python examples/run_export.py out/model "The capital of France is" --max-new-tokens 20 --stream
"""

import argparse
import os

import paddle
from paddle import inference
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description="Continue a prompt with a program that paddlegen has exported.")
parser.add_argument("path", help="the path that to_static got")
parser.add_argument("prompt")
parser.add_argument("--max-new-tokens", type=int, default=20)
parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
parser.add_argument("--top-k", type=int, default=50, help="0 sets no limit")
parser.add_argument("--top-p", type=float, default=1.0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--stream", action="store_true", help="print the text as it is made; not for beam search")
arguments = parser.parse_args()

# A native export brings its operators. They are code, so run only an export that you trust.
library = os.path.abspath(f"{arguments.path}.operators.so")
native = os.path.exists(library)
if native:
    load_op_meta_info_and_register_op(library)

paddle.set_flags({"FLAGS_eager_delete_tensor_gb": 0.0001})  # frees tensors in batches, which is much faster
program = f"{arguments.path}.steps.json" if arguments.stream else f"{arguments.path}.json"
config = inference.Config(program, f"{arguments.path}.pdiparams")
config.disable_glog_info()
config.disable_onednn()  # with it, the loop runs at under half the speed
config.set_cpu_math_library_num_threads(1 if native else os.cpu_count())  # the native operators have their own
predictor = inference.create_predictor(config)
tokenizer = Tokenizer.from_file(f"{arguments.path}.tokenizer.json")
if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
    tokenizer = tokenizer.compile()

input_ids = tokenizer.encode(arguments.prompt).ids
values = {
    "input_ids": [input_ids],
    "attention_mask": [[1] * len(input_ids)],
    "max_new_tokens": [arguments.max_new_tokens],
    # A beam search program has only the three above.
    "temperature": [arguments.temperature],
    "top_k": [arguments.top_k],
    "top_p": [arguments.top_p],
    "seed": [arguments.seed],
    # Only the program in steps.json has these two, and a state, which it ignores in the first run.
    "steps": [4],
    "resume": [0],
}
inputs, shown, ended = {name: paddle.to_tensor(value) for name, value in values.items()}, "", False
while not ended:
    ids, scores, *state = predictor.run([inputs.get(name, inputs["resume"]) for name in predictor.get_input_names()])
    if scores.isnan().any():
        raise SystemExit("The prompt is empty, is longer than the model's context, or has no token to go on with.")
    # The output "next_state.x" is the next run's input "state.x".
    names = [name.removeprefix("next_") for name in predictor.get_output_names()[2:]]
    inputs |= dict(zip(names, state, strict=True), resume=paddle.to_tensor([1]))
    ended = not arguments.stream or bool(inputs["state.reasons"].all())
    text = tokenizer.decode(ids[0].tolist())
    text = text if ended else text.rstrip("\ufffd")  # the next token may complete a character
    print(text[len(shown) :], end="\n" if ended else "", flush=True)
    shown = text
