"""Generation options under transformers' names."""

from collections.abc import Mapping
from typing import Any

from paddlegen._advice import LACKING
from paddlegen.decoding.config import generation_config, stored
from paddlegen.errors import OptionError

_TOTALS = {"max_length": "max_total_length", "min_length": "min_total_length"}
# These say how transformers reaches a result, not what it is.
_ABOUT_SPEED = (
    "cache_implementation",
    "compile_config",
    "disable_compile",
    "prefill_chunk_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
)


def translated(options: Mapping[str, Any]) -> dict[str, Any]:
    """transformers' options as paddlegen's, less those that change nothing."""
    if options.get("cache_implementation") == "quantized":
        raise OptionError("cache_implementation='quantized' is not supported. Load with cache_dtype='int8'.")
    return {
        _TOTALS.get(name, name): value
        for name, value in options.items()
        if name not in _ABOUT_SPEED and not (name in LACKING and value in (LACKING[name], None))
    }


class GenerationConfig(generation_config.GenerationConfig):
    """paddlegen's `GenerationConfig`, in which `max_length` and `min_length` count the prompt."""

    def __init__(self, /, **options: Any) -> None:
        super().__init__(**translated(options))

    def __setattr__(self, name: str, value: Any) -> None:
        for own in translated({name: value}):
            super().__setattr__(own, value)

    @property
    def max_length(self) -> int | None:  # type: ignore[override]
        return self.max_total_length

    @property
    def min_length(self) -> int | None:  # type: ignore[override]
        return self.min_total_length

    def update(self, /, **options: Any) -> dict[str, Any]:
        return super().update(**translated(options))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "GenerationConfig":
        """Fields that bear no library's mark count as transformers'."""
        options = stored.read({"transformers_version": "", **fields})
        # Only another library's file leaves these two, and there they count new tokens.
        for end in ("max", "min"):
            if f"{end}_length" in options:
                options.setdefault(f"{end}_new_tokens", options.pop(f"{end}_length"))
        config = cls()
        generation_config.GenerationConfig.update(config, **options)
        return config
