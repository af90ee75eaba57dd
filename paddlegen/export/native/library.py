"""The operators' library: a thin wrapper, compiled against the installed Paddle, around the kernels of the install."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from paddlegen.backends.native import runtime
from paddlegen.errors import MissingDependencyError

_NATIVE = Path(runtime.__file__).parent
_ARCHIVE, _WRAPPER = _NATIVE / "libkernels.a", _NATIVE / "csrc" / "export" / "operators.cc"
_STOCK = "An export of Paddle's stock operators, kernels='paddle', needs none."
# The kernels' names stay inside, so that they cannot meet those of the Python extension or of another export's copy.
_FLAGS = ("-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,--exclude-libs,ALL")


def path() -> Path:
    """The library's file in the user's cache. It is built once for each version of the kernels and of Paddle."""
    if runtime.kernels is None or not _ARCHIVE.is_file():
        raise MissingDependencyError(
            f"A native export needs the C++ kernels: install paddlegen again, with a C++17 compiler. {_STOCK}"
        )
    sources = [each.read_bytes() for each in (_ARCHIVE, _WRAPPER, _WRAPPER.with_name("interface.h"))]
    flags = [*_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    key = hashlib.sha256(b"".join([*sources, repr((flags, paddle.version.commit)).encode()])).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paddlegen")
    library = cache / f"operators-{paddle.__version__}-{key}.so"
    if not library.is_file():
        _build(library, flags)
    return library


def _build(library: Path, flags: list[str]) -> None:
    compiler, include = shlex.split(os.environ.get("CXX") or "c++"), paddle.sysconfig.get_include()
    paths = [f"-I{include}", f"-I{include}/third_party", f"-L{paddle.sysconfig.get_lib()}"]
    # The operators' errors name their source file, and should leave out its folder.
    paths.append(f"-fmacro-prefix-map={_WRAPPER.parent}/=")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Ranks may build it at the same time, so each renames a whole file into place.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder, library.name)
        command = [*compiler, *flags, *paths, _WRAPPER, _ARCHIVE, "-lphi_core", "-lcommon", "-o", draft]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
        except OSError as error:
            raise MissingDependencyError(
                f"A native export needs a C++ compiler, but {compiler[0]} cannot be run: {error.strerror}. {_STOCK}"
            ) from None
        if done.returncode:
            raise MissingDependencyError(
                f"A native export needs a C++ compiler that works, but {compiler[0]} failed. {_STOCK}\n"
                + done.stderr[-2000:]
            )
        draft.replace(library)


@functools.cache
def _loaded() -> ctypes.CDLL:
    library = str(path())
    load_op_meta_info_and_register_op(library)
    functions = ctypes.CDLL(library)
    functions.paddlegen_checksum.restype = ctypes.c_int64
    python = ctypes.pythonapi
    lock = python.PyGILState_Check, python.PyEval_SaveThread, python.PyEval_RestoreThread
    functions.paddlegen_share_lock((ctypes.c_void_p * 3)(*(ctypes.cast(each, ctypes.c_void_p) for each in lock)))
    return functions


def load() -> None:
    """Makes the operators known to Paddle, with the instruction set and the threads of the eager kernels."""
    functions, (instruction_set, threads) = _loaded(), runtime.settings()
    functions.paddlegen_configure(instruction_set.encode(), ctypes.c_int64(threads))


def checksum(address: int, size: int) -> int:
    """The checksum of `size` bytes, as the operators compute it."""
    return _loaded().paddlegen_checksum(ctypes.c_void_p(address), ctypes.c_int64(size))
