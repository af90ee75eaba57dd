"""One call of a kernel as plain data, and how to compile it or to run it under Triton's interpreter."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource

from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.triton.cuda import current_gpu, show_gpus_to_triton

INTERPRETED = bool(triton.knobs.runtime.interpret)
ALIGNMENT = 16  # bytes; a kernel is compiled to rely on it for every pointer
ARRAY_DTYPES = DTYPES | {name: np.dtype(name) for name in ("int8", "int32", "int64", "float64")}
_SIGNATURES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float64": "fp64",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}


class Pointer(NamedTuple):
    address: int
    dtype: str

    def advanced(self, elements: int) -> "Pointer":
        return Pointer(self.address + elements * ARRAY_DTYPES[self.dtype].itemsize, self.dtype)


class Launch(NamedTuple):
    """A kernel's call. `arguments` are pointers, numbers, or None for no pointer. `constants` are compiled in."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most a thread may have; without a limit, the assembler may spill to fit more

    def compiled(self, target: Any = None) -> Any:
        """The kernel, compiled for the current GPU unless a `GPUTarget` is given."""
        options = ("num_warps", self.warps), ("num_stages", self.stages), ("maxnreg", self.registers)
        types = tuple((name, _type_of(value)) for name, value in self.arguments.items())
        # A compiled kernel stays on the GPU that first ran it, so each GPU needs its own.
        target = current_gpu() if target is None else target
        return _compile(self.kernel, types, tuple(self.constants.items()), options, target)

    def run(self, stream: int) -> None:
        grid = (*self.grid, 1, 1)[:3]
        if INTERPRETED:
            arguments = {name: _interpreted(value) for name, value in self.arguments.items()}
            with np.errstate(all="ignore"):  # masked lanes compute with infinities
                self.kernel[grid](**arguments, **self.constants)
            return
        given = self.arguments | self.constants
        values = [given[name] for name in _parameters(self.kernel)]
        self.compiled()[grid](*[each.address if type(each) is Pointer else each for each in values], stream=stream)


def _type_of(value: Any) -> str:
    if isinstance(value, Pointer):
        return "*" + _SIGNATURES[value.dtype]
    return "constexpr" if value is None else "fp32" if isinstance(value, float) else "i32"


@functools.cache
def _parameters(kernel: Any) -> list[str]:
    return list(inspect.signature(kernel.fn).parameters)


@functools.cache
def _compile(kernel: Any, types: tuple, constants: tuple, options: tuple, target: Any) -> Any:
    """Compiles ahead of time, since Triton's launcher specializes on addresses and counts, and needs PyTorch."""
    if isinstance(target, int):
        show_gpus_to_triton()
        target = triton.runtime.driver.active.get_current_target()
    signature = {name: dict(types).get(name, "constexpr") for name in _parameters(kernel)}
    fixed = {name: dict(constants).get(name) for name, kind in signature.items() if kind == "constexpr"}
    aligned = {(at,): [["tt.divisibility", ALIGNMENT]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
    # Where the compiler fuses a multiplication with an addition could differ between the forms of one kernel.
    chosen = dict(options, enable_fp_fusion=False)
    return triton.compile(ASTSource(kernel, signature, fixed, aligned), target=target, options=chosen)


def _interpreted(value: Any) -> Any:
    """The interpreter takes only PyTorch's tensors as pointers, so they are given to it in its inner form."""
    if not isinstance(value, Pointer):
        return value
    from triton.runtime.interpreter import TensorHandle

    assert value.address % ALIGNMENT == 0  # which only a GPU would notice
    kind = tl.pointer_type(getattr(tl, value.dtype))
    return tl.tensor(TensorHandle(np.array([value.address], np.uint64), kind), kind)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
