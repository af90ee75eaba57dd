"""A float32 Llama in PaddleNLP's layout."""

import shutil
import sys
import tempfile

from paddlenlp.transformers import LlamaForCausalLM

if __name__ == "__main__":
    target, source = sys.argv[1:]
    # PaddleNLP writes into the folder that it converts from.
    with tempfile.TemporaryDirectory(dir=target) as copy:
        shutil.copytree(source, copy, dirs_exist_ok=True)
        LlamaForCausalLM.from_pretrained(copy, convert_from_torch=True, dtype="float32").save_pretrained(target)
