"""Add the special and added tokens of tokenizer_config.json to a tokenizer.json spec."""

from typing import Any

from paddlegen.errors import CheckpointError
from paddlegen.text._settings import ROLES, content_of
from paddlegen.text._spec import Spec, added_token, framing, vocabulary_of

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def add_tokens(spec: Spec, stated: dict[str, Any], defaults: dict[str, Any], source: str) -> dict[str, Any]:
    """Adds the settings' tokens to `spec` in place. Returns the merged settings, with special tokens as strings.

    `stated` holds the settings from the files and the caller, and `defaults` those of the tokenizer's family.
    """
    added = _AddedTokens(spec, source)
    # A null special token, such as `"bos_token": null`, removes that token. Any other null keeps the default.
    stated = {name: value for name, value in stated.items() if value is not None or name in ROLES}
    settings = defaults | stated

    sentinels = [token for token in sentinels_of(settings) if token in added.ids]
    for index, token in sorted((int(index), token) for index, token in stated.get("added_tokens_decoder", {}).items()):
        added.add(token, special=isinstance(token, dict) and bool(token.get("special")), index=index)

    extra = stated.get("extra_special_tokens") or stated.get("additional_special_tokens") or sentinels
    # Skip a default special token that the vocabulary lacks: the model was never trained on it.
    roles = {role: settings.get(role) for role in ROLES if role in stated or defaults.get(role) in added.ids}
    named = {name: token for name, token in (roles | (extra if isinstance(extra, dict) else {})).items() if token}
    listed = [] if isinstance(extra, dict) else extra
    for token in [*named.values(), *listed]:
        added.add(token, special=True)

    spec["added_tokens"] = sorted(added.entries.values(), key=lambda entry: entry["id"])
    return {name: value for name, value in settings.items() if name not in ROLES} | {
        "special_tokens": {name: content_of(token) for name, token in named.items()},
        "additional_special_tokens": [content_of(token) for token in listed],
    }


def sentinels_of(settings: dict[str, Any]) -> list[str]:
    """T5's sentinel tokens, <extra_id_0> onwards. Their ids count down from the end of the vocabulary."""
    return [f"<extra_id_{number}>" for number in range(int(settings.get("extra_ids") or 0))]


def frame_texts(spec: Spec, settings: dict[str, Any]) -> None:
    """Sets the spec's post-processor to add BOS and EOS, as add_bos_token and add_eos_token ask."""
    ids = {entry["content"]: entry["id"] for entry in spec["added_tokens"]}

    def wanted(role: str) -> dict[str, int]:
        token = settings["special_tokens"].get(role)
        return {token: ids[token]} if token and settings.get(f"add_{role}") else {}

    spec["post_processor"] = framing(wanted("bos_token"), wanted("eos_token"))


class _AddedTokens:
    def __init__(self, spec: Spec, source: str) -> None:
        self._source = source
        self.entries = {entry["content"]: entry for entry in spec.get("added_tokens") or []}
        self.ids = vocabulary_of(spec) | {content: entry["id"] for content, entry in self.entries.items()}
        self._next_id = max(self.ids.values()) + 1

    def add(self, token: str | dict[str, Any], special: bool, index: int | None = None) -> None:
        content = content_of(token)
        if content not in self.ids:
            self.ids[content] = self._next_id
            self._next_id += 1
        if index not in (None, self.ids[content]):
            raise CheckpointError(
                f"The tokenizer files of {self._source} disagree: the added token {content!r} is listed with id "
                f"{index}, but the vocabulary gives it {self.ids[content]}."
            )
        if content in self.entries:
            self.entries[content]["special"] |= special
        else:
            flags = {name: token.get(name) for name in _FLAGS} if isinstance(token, dict) else {}
            self.entries[content] = added_token(content, self.ids[content], special, **flags)
