"""The part of a model class that loads, saves and switches on a talk head."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from paddlegen.checkpoint.source import Source, StoredSource
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.quiet_star import PLUGIN_KEYWORDS
from paddlegen.decoding.quiet_star.config import ThoughtConfig
from paddlegen.decoding.quiet_star.search import Thinking
from paddlegen.decoding.quiet_star.talk_head import FLAGS, TalkHead
from paddlegen.errors import InputError, OptionError, UnknownOptionError, suggestion
from paddlegen.hub import ModelFiles
from paddlegen.layers import Weights

# The config's field for each marker's id, and its text in the tokenizer.
_MARKERS = {"start_token_id": "<|startthought|>", "end_token_id": "<|endthought|>"}


class QuietStarMixin:
    """Implements the plug-in hooks of `Model`."""

    thoughts: ThoughtConfig | None = None  # for calls that do not pass their own
    _plugin_keywords = PLUGIN_KEYWORDS

    def _load_extras(self: Any, source: Source, weights: Weights) -> TalkHead | None:
        stored = isinstance(source, StoredSource) and source.has("start_embedding")
        return TalkHead(self.config, weights) if stored and not self.config.is_encoder_decoder else None

    def _read_extra_files(self: Any, files: ModelFiles) -> None:
        """Copies the markers' ids from the tokenizer's files into the config, with which they are then saved."""
        added: dict[str, Any] = {}
        if files.has("tokenizer.json"):
            added = {each["content"]: each["id"] for each in files.read_json("tokenizer.json").get("added_tokens", [])}
        if files.has("tokenizer_config.json"):
            listed = files.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
            added |= {each["content"]: int(number) for number, each in listed.items()}
        if files.has("added_tokens.json"):
            added |= files.read_json("added_tokens.json")
        for field, text in _MARKERS.items():
            if getattr(self.config, field, None) is None and text in added:
                setattr(self.config, field, added[text])

    def _plugin(self: Any, keywords: Mapping[str, Any], plan: SearchPlan) -> Thinking | None:
        thoughts = keywords.get("thoughts", self.thoughts)
        if thoughts is None:
            return None
        if not isinstance(thoughts, ThoughtConfig):
            raise OptionError(f"thoughts must be a ThoughtConfig, not {thoughts!r}.")
        if self._network.extras is None:
            raise OptionError("This model has no talk head for thoughts. Load a Quiet-STaR checkpoint, or attach one.")
        if plan.config.output_attentions or plan.config.output_hidden_states:
            raise OptionError("output_attentions and output_hidden_states are not supported with thoughts.")
        known = {field: getattr(self.config, field, None) for field in _MARKERS if getattr(thoughts, field) is None}
        return Thinking(dataclasses.replace(thoughts, **known), self._network)  # type: ignore[arg-type]


class AttachesTalkHead:
    def attach_talk_head(self: Any, state_dict: Mapping[str, Any], **flags: bool) -> None:
        """Lets the model decode with `thoughts=`.

        `state_dict` has Quiet-STaR's `start_embedding`, `end_embedding` and `talk_head.0.*`, and `flags` are its
        config's, such as `use_complex_talk_head`.
        """
        for name in flags.keys() - FLAGS.keys():
            raise UnknownOptionError(f"A talk head has no flag {name!r}.{suggestion(name, FLAGS)}")
        if "start_embedding" not in state_dict:
            raise InputError("A talk head's state dict must have start_embedding and end_embedding.")
        config, whole = self.config, self._unsharded
        self.config = copy.deepcopy(config)
        vars(self.config).update(FLAGS | flags)
        self._unsharded = {name: entry for name, entry in whole.items() if not name.startswith("talk_head.")}
        try:
            self.set_state_dict(state_dict)
        except Exception:
            self.config, self._unsharded = config, whole
            raise
