"""Without a compiler the package still builds, and says once that it is slow."""

import os
import shutil
import subprocess
import sys

SCRIPT = """
import warnings
from paddlegen import errors
from paddlegen.backends.choice import make_backend
from paddlegen.backends.precision import Precision

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(*(make_backend(name, "bfloat16").name for name in ("auto", "auto", "paddle")))
print(*(warning.category.__name__ for warning in caught))
for options in [("native", "float32"), ("auto", "float32", Precision("int8"))]:
    try:
        make_backend(*options)
    except errors.OptionError as error:
        print("compiler" in str(error))
"""


def test_a_build_without_a_compiler_falls_back_with_one_warning(pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    shutil.copytree(root / "paddlegen", tmp_path / "paddlegen", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)

    def python(*arguments):
        environment = {**os.environ, "CC": "no-compiler", "CXX": "no-compiler"}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True).stdout

    python("setup.py", "build_ext", "--inplace")
    assert python("-c", SCRIPT).splitlines() == ["paddle paddle paddle", "PaddlegenWarning", "True", "True"]
