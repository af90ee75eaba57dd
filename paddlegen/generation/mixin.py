"""`generate`, for our models and for anyone's Layer."""

import importlib
import os
from typing import Any

import paddle

from paddlegen._advice import advice
from paddlegen.errors import OptionError, UnknownOptionError
from paddlegen.generation import hooks, options, stream
from paddlegen.generation.config import ALIASES, OPTIONS
from paddlegen.generation.decoder import Decoder, Prompt
from paddlegen.generation.driver import Listener, drive
from paddlegen.generation.entries import Entries
from paddlegen.generation.hook_decoder import HookDecoder
from paddlegen.generation.inputs import as_ids
from paddlegen.generation.outputs import assemble
from paddlegen.generation.recorder import Recorder
from paddlegen.generation.request import (
    ENCODER_KEYWORDS,
    INPUT_KEYWORDS,
    RULE_KEYWORDS,
    Request,
    Rules,
    read_causal,
    read_seq2seq,
)
from paddlegen.generation.search import Result
from paddlegen.generation.stops import Reason
from paddlegen.generation.streamers import BaseStreamer, TextIteratorStreamer
from paddlegen.ops.arrays import integers
from paddlegen.parallel.mesh import SINGLE


class GenerationMixin(Entries, hooks.Hooks):
    """Gives every decoding strategy to a `paddle.nn.Layer` whose `forward(input_ids)` returns logits."""

    _mesh = SINGLE

    def generate(
        self,
        input_ids: Any = None,
        generation_config: Any = None,
        stopping_criteria: Any = None,
        streamer: Any = None,
        synced_gpus: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """Continues each prompt, and returns the new ids [N, tokens] and their scores [N, 1].

        `keywords` are the options of `GenerationConfig`, the inputs `attention_mask` and `inputs_embeds`,
        `logits_processors`, `prefix_allowed_tokens_fn`, `tokenizer` for stop strings, and whatever the model's
        `forward` names. With `return_dict_in_generate=True` the result is a `GenerateOutput`.
        """
        mesh = self._mesh
        # Only rank 0 streams, but a reader on another rank must not wait for ever.
        ended = streamer if mesh.rank == 0 or isinstance(streamer, TextIteratorStreamer) else None
        with stream.ending(ended), paddle.no_grad(), mesh.together():
            request = self._read_request(input_ids, generation_config, stopping_criteria, keywords)
            request.synced = bool(synced_gpus)
            if streamer is not None and request.rules.beams:
                raise OptionError("Beam search cannot stream: its best sequence is known only at the end.")
            if streamer is not None and min(mesh.data.size, len(request.prompts)) > 1:
                raise OptionError("With data replicas, only a single prompt can stream.")
            mesh.agree(request.facts)
            # Unseeded, each rank has drawn seeds of its own.
            seeds, closable = mesh.world.broadcast_object(
                ([prompt.seed for prompt in request.prompts], isinstance(streamer, BaseStreamer))
            )
            for prompt, seed in zip(request.prompts, seeds, strict=True):
                prompt.seed = seed
            if closable:
                request.rules.cancelled = mesh.relay(lambda: streamer.closed)
            return self._run_request(request, self._decoder(request), None if mesh.rank else streamer)

    def to_static(self, path: str | os.PathLike[str], config: Any = None) -> None:
        """Exports the whole generation loop as one Paddle program, whose files all start with `path`.

        `config` is a dict or a `GenerationConfig`. `paddlegen.ExportedModel(path)` runs the result.
        """
        importlib.import_module("paddlegen.export.writer").export(self, path, config)

    def _read_request(
        self, input_ids: Any, generation_config: Any, stopping_criteria: Any, keywords: dict[str, Any]
    ) -> Request:
        chosen = {name: keywords.pop(name) for name in list(keywords) if name in OPTIONS or name in ALIASES}
        extras = {name: keywords.pop(name) for name in RULE_KEYWORDS if name in keywords}
        seq2seq = hooks.is_encoder_decoder(self)
        known = [*INPUT_KEYWORDS, *(ENCODER_KEYWORDS if seq2seq else ()), *self._model_keywords()]
        for name in keywords.keys() - known:
            hint = advice(name, [*OPTIONS, *ALIASES, *RULE_KEYWORDS, *known, "streamer", "stopping_criteria"])
            raise UnknownOptionError(f"generate has no option {name!r}, and the model takes no such input.{hint}")
        if "encoder_outputs" in keywords:
            keywords["encoder_output"] = keywords.pop("encoder_outputs")

        config = options.for_model(self, generation_config, chosen)
        rules = Rules(config, stopping_criteria, **extras)
        unmasked = input_ids is not None and keywords.get("attention_mask") is None
        if unmasked and hasattr(input_ids, "shape") and hooks.overrides(self, "prepare_attention_mask_for_generation"):
            ids = integers(as_ids(input_ids, "input_ids"))
            keywords["attention_mask"] = self.prepare_attention_mask_for_generation(
                ids, config.pad_token_id, config.eos_token_id
            )
        model_config = getattr(self, "config", None)
        request = (read_seq2seq if seq2seq else read_causal)(
            rules, input_ids, keywords, getattr(model_config, "vocab_size", None)
        )
        rules.admit(
            request.prompts, getattr(self, "context_length", getattr(model_config, "max_position_embeddings", None))
        )
        request.model_keywords = {
            name: value
            for name, value in keywords.items()
            if not name.startswith(("decoder_input_ids", "decoder_attention_mask"))
        }
        return request

    def _model_keywords(self) -> list[str]:
        takers = [self, self.prepare_inputs_for_generation, self.expand_inputs_for_generation]
        if hooks.is_encoder_decoder(self):
            takers.append(self.get_encoder())  # type: ignore[attr-defined]
        named = [name for taker in takers for name in hooks.parameters(taker)]  # type: ignore[arg-type]
        return [name for name in (*named, *hooks.PER_TOKEN, "seq_len") if name != "expand_size"]

    def _decoder(self, request: Request) -> Decoder:
        return HookDecoder(self, request)

    def _drive(
        self,
        request: Request,
        prompts: list[Prompt],
        decoder: Decoder,
        recorder: Recorder | None,
        listener: Listener | None,
    ) -> list[Result]:
        if request.rules.config.prompt_lookup_num_tokens:
            raise OptionError("prompt_lookup_num_tokens needs one of paddlegen's own models, with its own forward.")
        return drive(request.rules, prompts, decoder, recorder, listener)

    def _run_request(self, request: Request, decoder: Decoder, streamer: Any) -> Any:
        rules = request.rules
        recorder = Recorder.for_options(rules.config, decoder.vocabulary)
        listener = None if streamer is None else stream.Stream(streamer, request)
        prompts = [prompt for prompt in request.prompts if prompt.limit]
        replicas = decoder.mesh.data
        own = prompts[replicas.rank :: replicas.size]
        found = self._drive(request, own, decoder, recorder, listener) if own else []
        decoder.finish()

        results = [
            Result(prompt.index, rank, [], [], 0.0, Reason.LENGTH, [])
            for prompt in request.prompts
            if not prompt.limit
            for rank in range(rules.config.num_return_sequences)
        ]
        notes = {}
        for its_results, its_notes in replicas.gather_objects((found, recorder.notes if recorder else {})):
            results += its_results
            notes.update(its_notes)
        return assemble(request, results, notes)
