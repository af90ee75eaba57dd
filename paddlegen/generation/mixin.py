"""`generate`, for our models and for anyone's Layer."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from paddlegen.backends.arrays import integers
from paddlegen.decoding.ids import as_ids
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import Done, Progress
from paddlegen.decoding.sequence import Runner
from paddlegen.decoding.speculative.proposers import Proposer
from paddlegen.engine.core import Engine
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.request import EngineRequest, Event
from paddlegen.errors import OptionError
from paddlegen.generation import intake, stream
from paddlegen.generation.custom_layer import hooks
from paddlegen.generation.custom_layer.runner import HookRunner
from paddlegen.generation.intake import GenerateCall
from paddlegen.generation.outputs import assemble
from paddlegen.generation.paddlenlp.methods import PaddleNLPMethods
from paddlegen.generation.streamers import BaseStreamer, TextIteratorStreamer
from paddlegen.parallel.mesh import SINGLE, Mesh


class GenerationMixin(PaddleNLPMethods, hooks.Hooks):
    """Gives every decoding strategy to a `paddle.nn.Layer` whose `forward(input_ids)` returns logits."""

    _mesh = SINGLE
    _network: Any  # only paddlegen's own models have one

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

        def read() -> GenerateCall:
            keywords["stopping_criteria"] = stopping_criteria
            plan = self._read_plan(generation_config, keywords, self._input_keywords())
            return self._read_call(plan, input_ids, keywords)

        return self._generate(read, assemble, streamer, synced_gpus)

    def _generate(
        self,
        read: Callable[[], GenerateCall],
        result: Callable[[GenerateCall, list[Done]], Any],
        streamer: Any,
        synced_gpus: bool | None,
    ) -> Any:
        """Runs the call that `read` checks. That happens in here, so that a refusal ends the stream on all ranks."""
        mesh = self._mesh
        # Only rank 0 streams, but a reader on another rank must not wait for ever.
        ended = streamer if mesh.rank == 0 or isinstance(streamer, TextIteratorStreamer) else None
        with stream.ending(ended), paddle.no_grad(), mesh.together():
            call = read()
            plan, call.synced = call.plan, bool(synced_gpus)
            if streamer is not None and plan.beams:
                raise OptionError("Beam search cannot stream: its best sequence is known only at the end.")
            intake.draw_seeds(plan, call.prompts)
            intake.agree_on_call(mesh, call)
            streamed, closable = mesh.world.broadcast_object((streamer is not None, isinstance(streamer, BaseStreamer)))
            if closable:
                plan.stops.cancelled = mesh.relay(lambda: streamer.closed)
            return result(call, self._run_call(call, streamed, None if mesh.rank else streamer))

    def to_static(self, path: str | os.PathLike[str], config: Any = None, kernels: str = "paddle") -> None:
        """Exports the whole generation loop as one Paddle program, whose files all start with `path`.

        `config` is a dict or a `GenerationConfig`. `paddlegen.ExportedModel(path)` runs the result.
        `kernels` is "paddle" for Paddle's stock operators, or "native" for paddlegen's faster ones on a CPU.
        """
        importlib.import_module("paddlegen.export.writer").export(self, path, config, kernels)

    def _run_call(self, call: GenerateCall, streamed: bool, streamer: Any) -> list[Done]:
        """Submits the prompts to an engine of their own, and steps it on this thread until they are done."""
        runner, proposer = self._runner(call, lambda draft: KVCache((draft or self)._network))
        feeder = None if streamer is None else stream.StreamFeeder(streamer, call)
        finished: dict[int, Done] = {}

        def deliver(index: int, event: Event) -> None:
            if isinstance(event, Exception):
                raise event
            if not isinstance(event, Progress):
                finished[index] = event
            elif feeder is not None:
                feeder.put(index, event)

        engine, cancelled = Engine(self._engine_mesh()), call.plan.stops.cancelled
        for index, prompt in enumerate(call.prompts):
            request = EngineRequest(prompt, call.plan, runner, proposer, streamed)
            request.id, request.deliver = index, partial(deliver, index)
            engine.add(request)
        while engine.busy:
            engine.step()
            if cancelled is not None:
                cancelled()  # on rank 0, asking passes the answer on to the ranks that search
        runner.finish()
        return [finished[index] for index in range(len(call.prompts))]

    # paddlegen's own models override the methods below. These forms drive a user's Layer through its hooks.

    def _input_keywords(self) -> list[str]:
        takers = [self, self.prepare_inputs_for_generation, self.expand_inputs_for_generation]
        names: list[str] = []
        if hooks.is_encoder_decoder(self):
            takers.append(self.get_encoder())  # type: ignore[attr-defined]
            names += intake.ENCODER_KEYWORDS
        names += [name for taker in takers for name in hooks.parameters(taker) if name != "expand_size"]  # type: ignore[arg-type]
        return [*names, *intake.INPUT_KEYWORDS, *hooks.PER_TOKEN, "seq_len"]

    def _read_plan(
        self, generation_config: Any, keywords: dict[str, Any], inputs: list[str], check: Any = None
    ) -> SearchPlan:
        """Leaves only the `inputs` in `keywords`. `check` gets the merged options, and may refuse or edit them."""
        plan = intake.read_plan(self, generation_config, keywords, inputs, check)
        if plan.config.prompt_lookup_num_tokens:
            raise OptionError("prompt_lookup_num_tokens needs one of paddlegen's own models, with its own forward.")
        return plan

    def _read_call(self, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> GenerateCall:
        if "encoder_outputs" in inputs:
            inputs["encoder_output"] = inputs.pop("encoder_outputs")
        unmasked = input_ids is not None and inputs.get("attention_mask") is None
        if unmasked and hasattr(input_ids, "shape") and hooks.overrides(self, "prepare_attention_mask_for_generation"):
            ids, config = integers(as_ids(input_ids, "input_ids")), plan.config
            mask = self.prepare_attention_mask_for_generation(ids, config.pad_token_id, config.eos_token_id)
            inputs["attention_mask"] = mask
        return intake.read_call(self, plan, input_ids, inputs)

    def _runner(self, call: GenerateCall, cache_of: Callable[[Any], KVCache]) -> tuple[Runner, Proposer | None]:
        """The call's runner and proposer. `cache_of` gives a draft model's cache, or for None this model's."""
        return HookRunner(self, call), None

    def _engine_mesh(self) -> Mesh:
        """The ranks that the engine knows of. A user's Layer hides any sharding inside its `forward`."""
        return SINGLE
