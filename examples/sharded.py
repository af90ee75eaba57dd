"""python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node 2 examples/sharded.py"""

import paddlegen

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

mesh = paddlegen.init_parallel(tensor=2)
tokenizer = paddlegen.AutoTokenizer.from_pretrained(NAME)
model = paddlegen.AutoModelForCausalLM.from_pretrained(NAME, parallel=mesh)

ids, scores = model.generate(**tokenizer(["The capital of France is"], return_tensors="pd"), max_new_tokens=12)
print(f"rank {mesh.rank}:{tokenizer.decode(ids[0])}")
