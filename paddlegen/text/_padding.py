"""The padding and truncation options of a tokenizer's call, under transformers' names."""

from typing import Any

from paddlegen.errors import OptionError
from paddlegen.text._settings import check_overrides

_PADDING = {False: None, None: None, "do_not_pad": None, True: "longest", "longest": "longest", "max_length": "fixed"}
_TRUNCATION = {False: False, "do_not_truncate": False, True: True, "longest_first": True, "only_first": True}


class Padding:
    """The checked padding options of one call. `strategy` is "longest", "fixed" or None."""

    def __init__(self, tokenizer: Any, padding: Any, max_length: Any, multiple: Any, side: str | None) -> None:
        self._tokenizer, self._side, self._multiple = tokenizer, side or tokenizer.padding_side, multiple
        check_overrides({"padding_side": self._side})
        for name, count in [("max_length", max_length), ("pad_to_multiple_of", multiple)]:
            if count is not None and (not hasattr(count, "__index__") or count < 1):
                raise OptionError(f"{name} must be a whole number above 0, not {count!r}.")
        self.strategy = _strategy("padding", padding, _PADDING)
        self._fixed_width = max_length or tokenizer.model_max_length
        if multiple and not self.strategy:
            raise OptionError("pad_to_multiple_of needs padding=True.")
        if self.strategy == "fixed" and self._fixed_width >= 2**31:
            raise OptionError(f'padding="max_length" needs max_length, because {tokenizer.name_or_path} states none.')

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` has lists of rows. The result also has an attention mask."""
        rows = fields["input_ids"]
        fields = fields | {"attention_mask": fields.get("attention_mask") or [[1] * len(row) for row in rows]}
        if not self.strategy:
            return fields
        width = self._fixed_width if self.strategy == "fixed" else max(map(len, rows))
        width += -width % (self._multiple or 1)
        fillers = {"input_ids": self._pad_id(), "attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1}
        return {
            name: [self._padded(row, width, fillers[name]) for row in values] if name in fillers else values
            for name, values in fields.items()
        }

    def _padded(self, row: list[int], width: int, filler: int) -> list[int]:
        fill = [filler] * (width - len(row))
        return fill + row if self._side == "left" else row + fill

    def _pad_id(self) -> int:
        # The attention mask hides padding, so a tokenizer without a pad token (GPT-2's) can pad with EOS.
        for index in (self._tokenizer.pad_token_id, self._tokenizer.eos_token_id):
            if index is not None:
                return index
        raise OptionError(f"{self._tokenizer.name_or_path} has no token to pad with. Set tokenizer.pad_token.")


def truncates(truncation: Any, max_length: int | None, padding: Padding) -> bool:
    """Whether a call truncates. As in transformers, `max_length` without padding implies that it does."""
    if truncation is None:
        truncation = max_length is not None and not padding.strategy
    wanted = _strategy("truncation", truncation, _TRUNCATION)
    if max_length is not None and not wanted and padding.strategy != "fixed":
        raise OptionError('max_length needs truncation=True or padding="max_length".')
    return wanted


def _strategy(name: str, value: Any, known: dict[Any, Any]) -> Any:
    if not isinstance(value, bool | str | None) or value not in known:
        words = ", ".join(repr(word) for word in known if isinstance(word, str))
        raise OptionError(f"{name} must be True, False or one of {words}, not {value!r}.")
    return known[value]
