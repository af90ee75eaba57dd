"""What the fields of a stored generation config mean, which depends on the library that wrote them."""

from collections.abc import Mapping
from typing import Any

from paddlegen._advice import LACKING
from paddlegen._warnings import warn
from paddlegen.errors import OptionError

FORMAT = 1
TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
# In a model's config, fields that start so are about training or about something else.
_NOT_OPTIONS = ("output_", "return_", "seed", "use_cache", "choices", "regex", "json_schema", "paddlegen")
# The defaults that the other libraries write into a config.
_THEIR_DEFAULTS = {
    "max_new_tokens": 20,
    "min_new_tokens": 0,
    "min_length": 0,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "diversity_rate": 0,
    "early_stopping": False,
}


def fields_of(config: Any) -> dict[str, Any]:
    """The fields that were set in a dict or in another library's config object."""
    if isinstance(config, Mapping):
        return dict(config)
    if not hasattr(config, "to_dict"):
        return {**vars(type(config)), **getattr(config, "__dict__", {})}
    fields = config.to_dict()
    if _by_transformers(fields) and hasattr(config, "to_diff_dict"):
        return config.to_diff_dict() | {"do_sample": fields.get("do_sample")}
    return {
        name: value for name, value in fields.items() if name not in _THEIR_DEFAULTS or value != _THEIR_DEFAULTS[name]
    }


def token_ids(model_config: Any) -> dict[str, Any]:
    """The special tokens that a model's config names, be it an object or a dict."""
    fields = model_config if isinstance(model_config, Mapping) else {}
    return _set_in({name: fields.get(name, getattr(model_config, name, None)) for name in TOKEN_IDS})


def options_in_model_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    # Old configs hold every default, this length too.
    return {n: v for n, v in fields.items() if not n.startswith(_NOT_OPTIONS) and (n, v) != ("max_length", 20)}


def read(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields under our names and with our meanings. Fields that are not options are passed through."""
    for name, idle in LACKING.items():
        if fields.get(name) not in (idle, None):
            warn(f"The generation config sets {name}, which paddlegen does not apply.")
    if "paddlegen" in fields:
        return _from_ours(fields)
    options = (_from_transformers if _by_transformers(fields) else _from_paddlenlp)(_set_in(fields))
    if options.get("do_sample") is True and options.get("num_beams", 1) != 1:
        warn("The generation config asks for beam sampling, which paddlegen lacks. Its beams do not sample.")
        del options["do_sample"]
    return options


def _set_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    # Some checkpoints write -1 for "none".
    return {n: v for n, v in fields.items() if v is not None and not (n in TOKEN_IDS and v == -1)}


def _by_transformers(fields: Mapping[str, Any]) -> bool:
    return "transformers_version" in fields and "paddlenlp_version" not in fields


def _from_ours(fields: Mapping[str, Any]) -> dict[str, Any]:
    own = fields["paddlegen"]
    if not isinstance(own, dict) or own.get("format") != FORMAT or not isinstance(own.get("renamed", {}), dict):
        raise OptionError(f"it is in a format that this paddlegen does not read ({own!r}). Upgrade paddlegen.")
    renamed = {"max_length": "max_total_length", "min_length": "min_total_length", **own.get("renamed", {})}
    return {str(renamed.get(name, name)): value for name, value in fields.items()}


def _from_transformers(fields: dict[str, Any]) -> dict[str, Any]:
    for end in ("max", "min"):
        total = fields.pop(f"{end}_length", None)
        if total is not None and f"{end}_new_tokens" not in fields:
            fields[f"{end}_total_length"] = total
    if "length_penalty" in fields or fields.get("num_beams", 1) != 1:
        fields.setdefault("length_normalization", "power")
    return fields


def _from_paddlenlp(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("max_length") in (0, 20):
        del fields["max_length"]
    if "max_length" in fields and fields.get("max_new_tokens") == 20:
        del fields["max_new_tokens"]
    if "min_length" in fields and fields.get("min_new_tokens") == 0:
        del fields["min_new_tokens"]
    # PaddleNLP derives decode_strategy when the object is made, and does not update it after later edits.
    if fields.get("decode_strategy") == "greedy_search" and (
        fields.get("do_sample") or fields.get("num_beams", 1) != 1
    ):
        del fields["decode_strategy"]
    elif "decode_strategy" in fields:
        fields.pop("do_sample", None)
    return fields


def write(options: dict[str, Any], strategy: str) -> dict[str, Any]:
    """Options as fields under transformers' names, with a table of those that have other names here."""
    if strategy != "greedy_search" or {"decode_strategy", "do_sample", "num_beams"} & options.keys():
        options.update(do_sample=strategy == "sampling", decode_strategy=strategy)
    renamed = {}
    for end in ("max", "min"):
        new, either, total = f"{end}_new_tokens", f"{end}_length", f"{end}_total_length"
        if either in options:
            renamed[f"unused_{either}" if new in options else new] = either
        if total in options:
            renamed[either] = total
    if strategy != "beam_search" and options.get("num_beams", 1) > 1:
        renamed["unused_num_beams"] = "num_beams"
    if options.get("num_beam_groups", 1) > 1 and "diversity_rate" in options:
        renamed["diversity_penalty"] = "diversity_rate"
    theirs = {ours: name for name, ours in renamed.items()}
    return {"paddlegen": {"format": FORMAT, "renamed": renamed}} | {theirs.get(n, n): v for n, v in options.items()}
