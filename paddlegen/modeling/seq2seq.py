"""Encoder-decoder models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.decoding.ids import as_ids
from paddlegen.decoding.output import Fields
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import InputError
from paddlegen.generation.inputs import check_fits, read_batch
from paddlegen.generation.intake import prompts_of, read_source
from paddlegen.modeling.base import Model
from paddlegen.modeling.scoring import IGNORED, PastKeyValues, collective, new_columns, padded, read_labels, score


@dataclass
class EncoderOutput(Fields):
    last_hidden_state: Tensor  # [rows, tokens, hidden]


class Seq2SeqLM(Model):
    """The base of an encoder-decoder family, which sets `config_class` and defines `build`."""

    def get_encoder(self) -> Any:
        """A function of `input_ids`, `attention_mask` and `inputs_embeds`, whose result serves as `encoder_output`."""
        return self._encode

    @collective
    def _encode(self, input_ids: Any = None, attention_mask: Any = None, inputs_embeds: Any = None) -> EncoderOutput:
        batch = read_batch(input_ids, attention_mask, inputs_embeds, vocabulary=self.config.vocab_size)
        check_fits(int(batch.real.sum(axis=1).max()), self.context_length)
        runner = ModelRunner(self._network, KVCache(self._network))
        return EncoderOutput(padded(runner.encode(prompts_of(batch)), batch.real))

    @collective
    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_output: Any = None,
        inputs_embeds: Any = None,
        past_key_values: PastKeyValues | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_logits: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """The decoder's `ModelOutput`. Without `decoder_input_ids`, it reads the start token and then the labels."""
        vocabulary = self.config.vocab_size
        if decoder_input_ids is None:
            if labels is None:
                raise InputError("An encoder-decoder's forward needs decoder_input_ids or labels.")
            shifted = np.roll(as_ids(labels, "labels"), 1, axis=1)
            shifted[:, 0] = self.config.decoder_start_token_id
            decoder_input_ids = np.where(shifted == IGNORED, self.config.pad_token_id or 0, shifted)
        mask = new_columns(decoder_attention_mask, past_key_values, decoder_input_ids)
        batch = read_batch(decoder_input_ids, mask, vocabulary=vocabulary, name="decoder_input_ids")
        prompts = prompts_of(batch)
        # A cache holds all that the decoder needs of the encoder.
        if past_key_values is None:
            inputs = {
                "attention_mask": attention_mask,
                "inputs_embeds": inputs_embeds,
                "encoder_output": encoder_output,
            }
            _, sources = read_source(input_ids, inputs, vocabulary, None)
            if len(sources) != len(prompts):
                raise InputError(f"The decoder's input has {len(prompts)} rows, but the encoder's has {len(sources)}.")
            for prompt, source in zip(prompts, sources, strict=True):
                check_fits(len(source.ids), self.context_length)
                prompt.source = source
        output = score(
            self._network,
            prompts,
            batch.real,
            None if labels is None else np.concatenate(read_labels(labels, batch.real, vocabulary)),
            past_key_values,
            self.context_length,
            use_cache=use_cache,
            output_logits=output_logits,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
        )
        return output.to_tuple() if return_dict is False else output

    def prepare_inputs_for_generation(self, input_ids: Any, **model_kwargs: Any) -> dict[str, Any]:
        """Only a subclass with a `forward` of its own is driven through this."""
        inputs = super().prepare_inputs_for_generation(input_ids, **model_kwargs)
        return self._with_cache(inputs, model_kwargs, ["decoder_input_ids"])
