"""Decoder-only models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.decoding.quiet_star.mixin import AttachesTalkHead
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import UnknownOptionError
from paddlegen.generation.inputs import read_batch
from paddlegen.generation.intake import prompts_of
from paddlegen.modeling.base import Model
from paddlegen.modeling.scoring import IGNORED, PastKeyValues, collective, new_columns, read_labels, score


class CausalLM(Model, AttachesTalkHead):
    """The base of a decoder-only family, which sets `config_class` and defines `build`."""

    @collective
    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        position_ids: Any = None,
        inputs_embeds: Any = None,
        past_key_values: PastKeyValues | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_logits: bool | None = None,
        return_dict: bool | None = None,
        **pictures: Any,
    ) -> Any:
        """A `ModelOutput`. `labels` are shifted inside, and -100 is ignored.

        With `output_logits=False` the loss never holds all logits at once. That is the default for a sharded model
        that is given labels. `pictures` are `pixel_values` and the like, for a family that reads them.
        """
        mask = new_columns(attention_mask, past_key_values, input_ids if inputs_embeds is None else inputs_embeds)
        batch = read_batch(input_ids, mask, inputs_embeds, vocabulary=self.config.vocab_size)
        targets = None
        if labels is not None:
            rows = read_labels(labels, batch.real, self.config.vocab_size)
            targets = np.concatenate([np.append(row[1:], IGNORED) for row in rows])
        prompts = prompts_of(batch, position_ids)
        self._take_pictures(prompts, pictures)
        output = score(
            self._network,
            prompts,
            batch.real,
            targets,
            past_key_values,
            self.context_length,
            use_cache=use_cache,
            output_logits=output_logits,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
        )
        return output.to_tuple() if return_dict is False else output

    def _take_pictures(self, prompts: Sequence[Prompt], inputs: dict[str, Any]) -> None:
        for name in inputs:
            raise UnknownOptionError(f"{type(self).__name__}.forward takes no input {name!r}.")

    def prepare_inputs_for_generation(self, input_ids: Any, **model_kwargs: Any) -> dict[str, Any]:
        """Only a subclass with a `forward` of its own is driven through this."""
        inputs = super().prepare_inputs_for_generation(input_ids, **model_kwargs)
        return self._with_cache(inputs, model_kwargs, ["input_ids", "position_ids"])
