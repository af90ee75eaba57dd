"""From results to what transformers' `generate` returns."""

from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.sampling import SamplingParams
from paddlegen.decoding.config.checks import single_ids
from paddlegen.decoding.output import Fields
from paddlegen.decoding.results import Done
from paddlegen.generation import outputs
from paddlegen.generation.intake import GenerateCall

_Steps = tuple[Tensor, ...] | None
_Layers = tuple[tuple[Tensor, ...], ...] | None


@dataclass
class TransformersOutput(Fields):
    """transformers' fields, in its order. N is the prompts times `num_return_sequences`."""

    sequences: Tensor  # [N, prompt and new tokens]
    sequences_scores: Tensor | None = None  # [N], for beam search with `output_scores`
    scores: _Steps = None  # after the processors and the sampling filters
    logits: _Steps = None  # before them
    beam_indices: Tensor | None = None
    attentions: _Layers = None
    hidden_states: _Layers = None
    decoder_attentions: _Layers = None
    decoder_hidden_states: _Layers = None


def assemble(call: GenerateCall, finished: list[Done]) -> Tensor | TransformersOutput:
    plan, config = call.plan, call.plan.config
    # Under beam search, transformers takes a padding id of 0 for none, and fills with the end token.
    ends = single_ids(config.eos_token_id)
    fill = ends[0] if plan.beams and not plan.pad_token_id and ends else plan.pad_token_id
    results = outputs.results_of(finished)
    sequences = to_tensor(np.hstack([outputs.prompt_ids(call), outputs.new_ids(results, fill)]))
    if not config.return_dict_in_generate:
        return sequences

    output, records = (
        TransformersOutput(sequences),
        {name: outputs.records(plan, finished, name) for name in plan.recorded},
    )
    steps = records.pop("scores", ())
    if config.output_scores:
        output.scores = tuple(_filtered(step[0], plan.sampling) for step in steps)
    if plan.processors.keeps_logits:
        output.logits = tuple(step[1] for step in steps)
    if plan.beams:
        output.beam_indices = outputs.beam_indices(plan, results)
        if config.output_scores:
            output.sequences_scores = to_tensor(np.array([result.score for result in results], np.float32))
    for name, layers in records.items():
        setattr(output, name if call.prompts[0].source is None else f"decoder_{name}", layers)
    return output


def _filtered(scores: Tensor, params: SamplingParams) -> Tensor:
    """Scores over the temperature, and minus infinity for the tokens that the sampler could not draw."""
    if not params.temperature:
        return scores
    scaled = scores.numpy().astype(np.float64) / params.temperature
    ranked = -np.sort(-scaled, axis=1)
    weights = np.exp(ranked - ranked[:, :1])
    if 0 < params.top_k < ranked.shape[1]:
        weights[ranked < ranked[:, params.top_k - 1, None]] = np.nan
    kept = weights >= params.min_p
    if params.top_p < 1:
        kept &= np.nancumsum(weights, 1) - weights < params.top_p * np.nansum(weights, 1, keepdims=True)
    least = np.where(kept, ranked, ranked[:, :1]).min(1, keepdims=True)
    return to_tensor(np.where(scaled < least, -np.inf, scaled).astype(np.float32))
