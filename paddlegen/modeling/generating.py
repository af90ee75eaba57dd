"""How paddlegen's own models meet the generation mixin: with the paged cache, speculation and plug-ins."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.sequence import Runner
from paddlegen.decoding.speculative.proposers import DraftModel, PromptLookup, Proposer
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import OptionError, UnknownOptionError
from paddlegen.generation import intake
from paddlegen.generation.custom_layer import hooks
from paddlegen.generation.inputs import refuse_patterns
from paddlegen.generation.intake import GenerateCall
from paddlegen.generation.mixin import GenerationMixin
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.parallel.mesh import Mesh


class NetworkGeneration(GenerationMixin):
    """A subclass that overrides `forward` or its inputs falls back to the mixin's own methods, and so to the hooks."""

    config: Any
    _network: LoadedNetwork
    _plugin_keywords: tuple[str, ...]
    _plugin: Any

    def reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        return cache.select(beam_idx)

    def _has_own_hooks(self) -> bool:
        """Whether a subclass has changed how inputs reach the network, so that only its hooks can drive it."""
        bases = [base for base in type(self).__mro__ if issubclass(base, NetworkGeneration) and "forward" in vars(base)]
        return any(hooks.overrides(self, name, bases[-1]) for name in ("forward", "prepare_inputs_for_generation"))

    def _with_cache(self, inputs: dict[str, Any], keywords: dict[str, Any], per_token: list[str]) -> dict[str, Any]:
        """Adds the cache to the default hook's inputs, if such a subclass's `forward` takes one."""
        if not {"past_key_values", "use_cache"} <= set(hooks.parameters(self)):  # type: ignore[arg-type]
            return inputs
        past = keywords.get("past_key_values")
        if past is not None:
            inputs |= {name: inputs[name][:, -1:] for name in per_token if inputs.get(name) is not None}
        return inputs | {"past_key_values": past, "use_cache": keywords.get("use_cache", True)}

    def _input_keywords(self) -> list[str]:
        if self._has_own_hooks():
            return super()._input_keywords()
        return [*intake.INPUT_KEYWORDS, *(intake.ENCODER_KEYWORDS if self.config.is_encoder_decoder else ())]

    def _read_plan(
        self, generation_config: Any, keywords: dict[str, Any], inputs: list[str], check: Any = None
    ) -> SearchPlan:
        if self._has_own_hooks():
            for name in ("assistant_model", *self._plugin_keywords):
                if name not in inputs and keywords.get(name, getattr(self, name, None)) is not None:
                    raise UnknownOptionError(
                        f"{name} is not an option of {type(self).__name__}, which overrides forward or "
                        "prepare_inputs_for_generation."
                    )
            return super()._read_plan(generation_config, keywords, inputs, check)
        others = [*inputs, "assistant_model", *self._plugin_keywords]
        plan = intake.read_plan(self, generation_config, keywords, others, check)
        plan.plugin, plan.assistant = self._plugin(keywords, plan), keywords.get("assistant_model")
        if hooks.overrides(self, "adjust_logits_during_generation"):
            plan.processors = plan.processors.preceded_by(self.adjust_logits_during_generation)
        if plan.assistant is not None or plan.config.prompt_lookup_num_tokens:
            self._check_speculation(plan, keywords)
        return plan

    def _check_speculation(self, plan: SearchPlan, inputs: dict[str, Any]) -> None:
        config, assistant = plan.config, plan.assistant
        name = "prompt_lookup_num_tokens" if assistant is None else "assistant_model"
        clashes = {
            "beam search": plan.beams,
            getattr(plan.plugin, "name", ""): plan.plugin,
            "use_cache=False": not config.use_cache,
            "output_attentions": config.output_attentions,
            "output_hidden_states": config.output_hidden_states,
            "prompt_lookup_num_tokens": assistant is not None and config.prompt_lookup_num_tokens,
            "inputs_embeds": assistant is not None and inputs.get("inputs_embeds") is not None,
            "encoder_output": assistant is not None
            and any(inputs.get(name) is not None for name in ("encoder_output", "encoder_outputs")),
        }
        for other in filter(clashes.get, clashes):
            raise OptionError(f"{name} does not go with {other}.")
        if assistant is None:
            return
        if not isinstance(assistant, NetworkGeneration) or assistant._mesh.world.size > 1:
            raise OptionError("assistant_model must be one of paddlegen's own models, loaded without parallel=.")
        if assistant.config.is_encoder_decoder != self.config.is_encoder_decoder:
            raise OptionError("assistant_model must be an encoder-decoder exactly if the model is one.")
        if assistant.config.vocab_size != self.config.vocab_size:
            sizes = f"{assistant.config.vocab_size} tokens, and the model {self.config.vocab_size}"
            raise OptionError(f"assistant_model must have the model's vocabulary, but it has {sizes}.")

    def _read_call(self, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> GenerateCall:
        call = super()._read_call(plan, input_ids, inputs)
        if not self._has_own_hooks():
            refuse_patterns(inputs.get("attention_mask"))
            if self.config.is_encoder_decoder and inputs.get("position_ids") is not None:
                raise OptionError("An encoder-decoder takes no position_ids.")
            intake.place_prompts(call.prompts, call.batch, inputs.get("position_ids"))  # type: ignore[arg-type]
        return call

    def _runner(self, call: GenerateCall, cache_of: Callable[[Any], KVCache]) -> tuple[Runner, Proposer | None]:
        if self._has_own_hooks():
            return super()._runner(call, cache_of)
        plan, assistant = call.plan, call.plan.assistant
        runner = ModelRunner(
            self._network, cache_of(None), "hidden_states" in plan.recorded, "attentions" in plan.recorded
        )
        if assistant is not None:
            return runner, DraftModel(ModelRunner(assistant._network, cache_of(assistant)), assistant.context_length)
        lookup_tokens = plan.config.prompt_lookup_num_tokens
        return runner, PromptLookup(lookup_tokens) if lookup_tokens else None

    def _engine_mesh(self) -> Mesh:
        return super()._engine_mesh() if self._has_own_hooks() else self._mesh
