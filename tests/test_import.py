import os
import subprocess
import sys

SCRIPT = """
import importlib, os, pkgutil, threading
import paddle

def state():
    return dict(os.environ), threading.active_count(), paddle.get_device(), paddle.get_default_dtype()

before = state()
import paddlegen
for module in pkgutil.walk_packages(paddlegen.__path__, "paddlegen."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
assert state() == before
try:
    paddlegen.LlamaForCausalLM(paddlegen.LlamaConfig(num_hidden_layers=1, hidden_size=64), backend="native")
except paddlegen.PaddlegenError as error:
    print(error)
"""


def test_importing_configures_nothing_so_a_bad_setting_shows_only_at_its_first_use():
    variables = os.environ | {"PADDLEGEN_NUM_THREADS": "many"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "PADDLEGEN_NUM_THREADS must be a whole number" in result.stdout
