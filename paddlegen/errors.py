"""paddlegen's exceptions and warnings. Each message names the cause in one line."""

from collections.abc import Iterable

from paddlegen import _names


class PaddlegenError(Exception):
    """Base class of paddlegen's errors. Each one is also a ValueError, a TypeError or an OSError."""


class InputError(PaddlegenError, ValueError):
    """A prompt, mask, message or other input cannot be used."""


class ContextLengthError(InputError):
    """A prompt has more tokens than the model's context."""


class OptionError(PaddlegenError, ValueError):
    """An option has a bad value, or does not go with another."""


class UnknownOptionError(OptionError, TypeError):
    """No option has this name."""


class GenerationError(PaddlegenError, ValueError):
    """Decoding cannot go on, for instance because every token is banned."""


class CheckpointError(PaddlegenError, ValueError, OSError):
    """A model's files are damaged, do not fit together, or describe something unsupported."""


class ModelNotFoundError(PaddlegenError, OSError):
    """A folder, hub name or revision cannot be found or reached."""


class ParallelError(PaddlegenError, OSError):
    """Another rank has ended, or is not making the same call."""


class MissingDependencyError(PaddlegenError, OSError):
    """A package that the call needs is not installed."""


class PaddlegenWarning(UserWarning):
    """Something works, but probably not as the caller meant."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name that was probably meant, or nothing where there is none."""
    found = _names.meant(name, known)
    return f" Did you mean {found!r}?" if found else ""
