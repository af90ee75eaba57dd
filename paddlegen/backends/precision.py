"""The choices that trade a model's precision for speed or memory."""

from typing import NamedTuple

from paddlegen.errors import OptionError

_CHOICES = {
    "quantize": ("int8", "int4"),
    "compute_dtype": ("float32", "bfloat16", "float16"),
    "cache_dtype": ("float32", "bfloat16", "float16", "int8"),
}


class Precision(NamedTuple):
    """None leaves a choice to the backend."""

    quantize: str | None = None  # the weights' integer format
    compute_dtype: str | None = None  # what activations are rounded to before a product
    cache_dtype: str | None = None  # of keys and values

    def check(self) -> None:
        for name, value in self._asdict().items():
            if value is not None and value not in _CHOICES[name]:
                raise OptionError(f"{name} must be None or {' or '.join(map(repr, _CHOICES[name]))}, not {value!r}.")

    def roundings(self) -> list[str]:
        """The choices, as keywords, that ask for less than float32."""
        return [f"{name}={value!r}" for name, value in self._asdict().items() if value not in (None, "float32")]
