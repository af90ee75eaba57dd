"""Runs an export with only `paddle` and `tokenizers` installed.

python examples/run_export.py out/model "The capital of France is" --max-new-tokens 20
"""

import argparse
import os

import numpy as np
from paddle import inference, set_flags
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description="Continue a prompt with a program that paddlegen has exported.")
parser.add_argument("path", help="the path that to_static got")
parser.add_argument("prompt")
parser.add_argument("--max-new-tokens", type=int, default=20)
parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
parser.add_argument("--top-k", type=int, default=50, help="0 sets no limit")
parser.add_argument("--top-p", type=float, default=1.0)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

set_flags({"FLAGS_eager_delete_tensor_gb": 0.0001})  # frees tensors in batches, which is much faster
config = inference.Config(f"{arguments.path}.json", f"{arguments.path}.pdiparams")
config.disable_glog_info()
config.disable_onednn()  # with it, the loop runs at under half the speed
config.set_cpu_math_library_num_threads(os.cpu_count())
predictor = inference.create_predictor(config)
tokenizer = Tokenizer.from_file(f"{arguments.path}.tokenizer.json")
if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
    tokenizer = tokenizer.compile()

input_ids = np.array([tokenizer.encode(arguments.prompt).ids], np.int64)
inputs = {
    "input_ids": input_ids,
    "attention_mask": np.ones_like(input_ids),
    "max_new_tokens": np.array([arguments.max_new_tokens], np.int64),
    # A beam search program has only the three above.
    "temperature": np.array([arguments.temperature], np.float32),
    "top_k": np.array([arguments.top_k], np.int64),
    "top_p": np.array([arguments.top_p], np.float32),
    "seed": np.array([arguments.seed], np.int64),
}
for name in predictor.get_input_names():
    predictor.get_input_handle(name).copy_from_cpu(inputs[name])
predictor.run()
ids, scores = (predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names())
if np.isnan(scores).any():
    raise SystemExit("The prompt is empty, is longer than the model's context, or has no token to go on with.")
print(tokenizer.decode(ids[0].tolist()))
