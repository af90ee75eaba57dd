"""How our own models meet the generation mixin: with the block cache, speculation and thoughts."""

import dataclasses
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.errors import OptionError
from paddlegen.generation import hooks
from paddlegen.generation.decoder import Decoder, Prompt
from paddlegen.generation.driver import Listener
from paddlegen.generation.guessers import Draft, Guesser, Lookup
from paddlegen.generation.inputs import refuse_patterns
from paddlegen.generation.mixin import GenerationMixin
from paddlegen.generation.outputs import GenerateOutput
from paddlegen.generation.recorder import Recorder
from paddlegen.generation.request import Request, fresh_seeds, prompts_of
from paddlegen.generation.search import Result
from paddlegen.generation.speculation import drive_guessing
from paddlegen.generation.thoughts import OutputWithThoughts, ThoughtConfig
from paddlegen.models.runner import Built, Runner
from paddlegen.models.thinking import ThinkingRunner, thought_key
from paddlegen.ops.arrays import to_tensor


class Decoding(GenerationMixin):
    config: Any
    context_length: Any
    thoughts: ThoughtConfig | None = None  # for calls that do not pass their own
    _built: Built
    _marker_ids: list[int | None]

    def reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        return cache.select(beam_idx)

    def _has_own_hooks(self) -> bool:
        """Whether a subclass has changed how inputs reach the network, so that only its hooks can drive it."""
        bases = [base for base in type(self).__mro__ if issubclass(base, Decoding) and "forward" in vars(base)]
        return any(hooks.overrides(self, name, bases[-1]) for name in ("forward", "prepare_inputs_for_generation"))

    def _with_cache(self, inputs: dict[str, Any], keywords: dict[str, Any], per_token: list[str]) -> dict[str, Any]:
        """Adds the cache to the default hook's inputs, if such a subclass's `forward` takes one."""
        if not {"past_key_values", "use_cache"} <= set(hooks.parameters(self)):  # type: ignore[arg-type]
            return inputs
        past = keywords.get("past_key_values")
        if past is not None:
            inputs |= {name: inputs[name][:, -1:] for name in per_token if inputs.get(name) is not None}
        return inputs | {"past_key_values": past, "use_cache": keywords.get("use_cache", True)}

    def _model_keywords(self) -> list[str]:
        return super()._model_keywords() if self._has_own_hooks() else ["assistant_model", "thoughts"]

    def _read_request(self, *arguments: Any) -> Request:
        request = super()._read_request(*arguments)
        if self._has_own_hooks():
            return request
        refuse_patterns(request.model_keywords.get("attention_mask"))
        positions = request.model_keywords.get("position_ids")
        if positions is not None:
            if request.source is not None:
                raise OptionError("An encoder-decoder takes no position_ids.")
            for prompt, placed in zip(
                request.prompts, prompts_of(request.batch._replace(embeds=None), positions), strict=True
            ):
                prompt.positions = placed.positions
        thoughts = request.model_keywords.setdefault("thoughts", self.thoughts)
        if thoughts is not None:
            request.model_keywords["thoughts"] = self._prepare_thoughts(thoughts, request)
        self._check_speculation(request)
        return request

    def _prepare_thoughts(self, thoughts: Any, request: Request) -> ThoughtConfig:
        config = request.rules.config
        if not isinstance(thoughts, ThoughtConfig):
            raise OptionError(f"thoughts must be a ThoughtConfig, not {thoughts!r}.")
        if self._built.talk is None:
            raise OptionError("This model has no talk head for thoughts. Load a Quiet-STaR checkpoint, or attach one.")
        if config.output_attentions or config.output_hidden_states:
            raise OptionError("output_attentions and output_hidden_states are not supported with thoughts.")
        seeds = (
            fresh_seeds(len(request.prompts)) if config.seed is None and not request.rules.draw.temperature else None
        )
        for place, prompt in enumerate(request.prompts):
            prompt.seed = prompt.seed if seeds is None else seeds[place]
            if self.context_length is not None:
                # The last token's thought needs positions too.
                prompt.limit = max(min(prompt.limit, self.context_length - len(prompt.ids) - thoughts.n_ahead + 2), 0)
        known = dict(zip(("start_token_id", "end_token_id"), self._marker_ids, strict=True))
        return dataclasses.replace(thoughts, **{name: known[name] for name in known if getattr(thoughts, name) is None})  # type: ignore[arg-type]

    def _check_speculation(self, request: Request) -> None:
        config, assistant = request.rules.config, request.model_keywords.get("assistant_model")
        if assistant is None and not config.prompt_lookup_num_tokens:
            return
        name = "prompt_lookup_num_tokens" if assistant is None else "assistant_model"
        clashes = {
            "beam search": request.rules.beams,
            "thoughts": request.model_keywords["thoughts"],
            "use_cache=False": not config.use_cache,
            "output_attentions": config.output_attentions,
            "output_hidden_states": config.output_hidden_states,
            "prompt_lookup_num_tokens": assistant is not None and config.prompt_lookup_num_tokens,
            "inputs_embeds": assistant is not None and request.model_keywords.get("inputs_embeds") is not None,
            "encoder_output": assistant is not None and request.model_keywords.get("encoder_output") is not None,
        }
        for other in filter(clashes.get, clashes):
            raise OptionError(f"{name} does not go with {other}.")
        if assistant is None:
            return
        if not isinstance(assistant, Decoding) or assistant._mesh.world.size > 1:
            raise OptionError("assistant_model must be one of paddlegen's own models, loaded without parallel=.")
        if assistant.config.is_encoder_decoder != self.config.is_encoder_decoder:
            raise OptionError("assistant_model must be an encoder-decoder exactly if the model is one.")
        if assistant.config.vocab_size != self.config.vocab_size:
            sizes = f"{assistant.config.vocab_size} tokens, and the model {self.config.vocab_size}"
            raise OptionError(f"assistant_model must have the model's vocabulary, but it has {sizes}.")

    def _decoder(self, request: Request) -> Decoder:
        if self._has_own_hooks():
            return super()._decoder(request)
        config, thoughts = request.rules.config, request.model_keywords["thoughts"]
        if thoughts is not None:
            runner: Runner = ThinkingRunner(self._built, thoughts, request.rules.beams, config.use_cache)
        else:
            runner = Runner(
                self._built,
                use_cache=config.use_cache,
                hidden_states=config.return_dict_in_generate and config.output_hidden_states,
                attentions=config.return_dict_in_generate and config.output_attentions,
            )
        if hooks.overrides(self, "adjust_logits_during_generation"):
            runner.adjust = self.adjust_logits_during_generation
        return runner

    def _drive(
        self,
        request: Request,
        prompts: list[Prompt],
        decoder: Decoder,
        recorder: Recorder | None,
        listener: Listener | None,
    ) -> list[Result]:
        rules, assistant = request.rules, request.model_keywords.get("assistant_model")
        if not isinstance(decoder, Runner) or (assistant is None and not rules.config.prompt_lookup_num_tokens):
            return super()._drive(request, prompts, decoder, recorder, listener)
        guesser: Guesser = Lookup(rules.config.prompt_lookup_num_tokens)
        if assistant is not None:
            guesser = Draft(Runner(assistant._built), rules.draw, assistant.context_length)
        return drive_guessing(rules, prompts, decoder, guesser, recorder, listener)

    def _run_request(self, request: Request, decoder: Decoder, streamer: Any) -> Any:
        output = super()._run_request(request, decoder, streamer)
        if isinstance(decoder, ThinkingRunner) and isinstance(output, GenerateOutput):
            return OutputWithThoughts(**vars(output), thoughts=_thoughts_of(output, request, decoder))
        return output


def _thoughts_of(output: GenerateOutput, request: Request, runner: ThinkingRunner) -> Tensor:
    known = {key: ids for replica in runner.mesh.data.gather_objects(runner.thoughts) for key, ids in replica.items()}
    width, size = max(output.lengths), max(request.model_keywords["thoughts"].n_ahead - 3, 0)
    thoughts = np.full((len(output.lengths), width, size), -1, np.int64)
    for row, ids in enumerate(output.sequences.tolist() if size else ()):
        prompt, rank = divmod(row, request.rules.config.num_return_sequences)
        spoken = ids[len(ids) - width :]
        for step in range(output.lengths[row]):
            thoughts[row, step] = known[thought_key(prompt, 0 if request.rules.beams else rank, spoken[:step])]
    return to_tensor(thoughts)
