"""A folder as `paddlegen quantize` writes it, in int4 or int8."""

import subprocess
import sys

if __name__ == "__main__":
    target, source, kind = sys.argv[1:]
    subprocess.run([sys.executable, "-m", "paddlegen", "quantize", source, target, "--quantize", kind], check=True)
