"""An OpenVINO model and its tokenizer, with weights of the given format (fp16, int8, int4)."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    target, source, weights = sys.argv[1:]
    options = ["--model", source, "--task", "text-generation-with-past", "--weight-format", weights]
    subprocess.run([Path(sys.executable).with_name("optimum-cli"), "export", "openvino", *options, target], check=True)
