"""Records transformers in float32: `python -m tools.references.from_transformers [PATTERN ...]`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tests.loading.published_configs import PUBLISHED, write_published
from tests.support.references import TINY_TOLERANCE, through_end
from tests.support.tiny import TINY, edit_json, write_tiny
from tools.references import config_fields, recipes, texts, whole_calls
from tools.references.cases import Recipe, UnsoundError, random_prompts
from tools.references.peer import Options, Peer, Tokens
from tools.references.recording import Recording, run

_VISION = re.compile(r"\b(vision_tower|multi_modal_projector|visual)\.")
_SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
# For a tiny text model, the config class that adds a vision tower to it, and that tower's sizes.
_MULTIMODAL = {
    "gemma3": ("Gemma3Config", {**_SMALL_TOWER, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}),
    "qwen3_5": ("Qwen3_5Config", {**_SMALL_TOWER, "depth": 1, "num_heads": 1, "out_hidden_size": 60}),
    "qwen3_5_moe": ("Qwen3_5MoeConfig", {**_SMALL_TOWER, "depth": 1, "num_heads": 1, "out_hidden_size": 60}),
}


class TransformersPeer(Peer):
    def __init__(self, source: str | Path) -> None:
        self.seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.seq2seq else transformers.AutoModelForCausalLM
        # The grouped product of experts refuses the tiny models' sizes.
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.model, report = auto.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **plain)
        if missing := [name for name in report["missing_keys"] if not _VISION.search(name)]:
            raise ValueError(f"{source} leaves {missing} at random values.")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source) if isinstance(source, str) else None
        self.decoder_start = self.model.generation_config.decoder_start_token_id
        # Its cache is sized by T5's encoder, and fails where the decoder is deeper, as in our tiny ones.
        self._use_cache = isinstance(source, str) or not self.seq2seq
        self.model.register_forward_hook(self._disturb)

    def _disturb(self, _model: Any, _inputs: Any, output: Any) -> None:
        if self._noise:
            output.logits += torch.from_numpy(self._jitter(list(output.logits.shape)))

    def forward(self, prompt: Tokens, **keywords: Any) -> Any:
        return self.model(
            **_batch_of_one(input_ids=prompt, attention_mask=[1] * len(prompt), **keywords), use_cache=False
        )

    def logits(self, prompt: Tokens, decoder_ids: Tokens | None) -> np.ndarray:
        return self.forward(prompt, **({"decoder_input_ids": decoder_ids} if decoder_ids else {})).logits[0].numpy()

    def raw_generate(self, prompt: Tokens, options: Options) -> Any:
        keywords = {key: options[key] for key in options.keys() - {"decode_strategy", "length_normalization"}}
        keywords |= _batch_of_one(input_ids=prompt, attention_mask=[1] * len(prompt))
        if "decoder_input_ids" in options:
            keywords |= _batch_of_one(decoder_input_ids=options["decoder_input_ids"])
        if "stop_strings" in options:
            keywords["tokenizer"] = self.tokenizer
        return self.model.generate(
            **keywords, use_cache=self._use_cache, return_dict_in_generate=True, output_scores=True
        )

    def _generate(self, prompt: Tokens, options: Options) -> tuple[list[Tokens], list[float]]:
        out = self.raw_generate(prompt, options)
        given = len(options.get("decoder_input_ids", [self.decoder_start]) if self.seq2seq else prompt)
        end = options.get("eos_token_id", self.model.generation_config.eos_token_id)
        rows = [through_end(row[given:], end) for row in out.sequences.tolist()]
        if "sequences_scores" in out:
            return rows, out.sequences_scores.tolist()
        chosen = [step[0].log_softmax(-1)[token].item() for step, token in zip(out.scores, rows[0], strict=True)]
        return rows, [float(np.mean(chosen))]

    def encode(self, batches: list[list[str]]) -> list[list[Tokens]]:
        return [self.tokenizer(batch)["input_ids"] for batch in batches]


def _batch_of_one(**keywords: Any) -> dict[str, Any]:
    return {key: torch.tensor([value]) if isinstance(value, list) else value for key, value in keywords.items()}


def _open_tiny(scratch: Path, name: str, **overrides: Any) -> tuple[TransformersPeer, Recording]:
    peer = TransformersPeer(write_tiny(scratch / "tiny", name, **overrides))
    return peer, Recording(peer, tiny=name, overrides=overrides)


def _add_decoder_details(recording: Recording, peer: TransformersPeer) -> None:
    prompt = recording.record["prompts"][0]
    out = peer.forward(prompt, output_hidden_states=True, output_attentions=True)
    recording.arrays["hidden_states"] = torch.cat(out.hidden_states).numpy()
    recording.arrays["attentions"] = torch.cat([each for each in out.attentions if each is not None]).numpy()
    # Rotary embeddings see only distances, so a mere offset would show nothing.
    positions = recording.record["position_ids"] = [3, 4, 5, 9, 10, 11, 40, 41, 200]
    recording.arrays["logits_at_positions"] = peer.forward(prompt, position_ids=positions).logits[0].numpy()


def record_tiny(name: str, scratch: Path, **overrides: Any) -> Recording:
    peer, recording = _open_tiny(scratch, name, **overrides)
    recording.add_tiny_logits()
    prompts = recording.record["prompts"]
    labels = next(random_prompts([5, 12, 1])) if peer.seq2seq else [list(prompt) for prompt in prompts]
    labels[0][2] = -100
    recording.record["labels"] = labels
    # The rows differ in length, so the mean over all their tokens is not the mean of the rows' means.
    counts = [sum(label != -100 for label in row[0 if peer.seq2seq else 1 :]) for row in labels]
    losses = [peer.forward(prompt, labels=row).loss.item() for prompt, row in zip(prompts, labels, strict=True)]
    recording.record["loss"] = float(np.average(np.nan_to_num(losses), weights=counts))
    if not peer.seq2seq:
        _add_decoder_details(recording, peer)
    recording.add_cases(recipes.family("power"))
    peer.model.to(getattr(torch, overrides.get("dtype", "float32"))).save_pretrained(scratch / "saved")
    recording.add_saved(scratch / "saved")
    return recording


def record_config_fields(scratch: Path) -> Recording:
    """Logits for one prompt under each variant of a config. They are small, so one recording holds them all."""
    prompt, decoder_ids = next(random_prompts([12, 6]))
    variants, arrays = {}, {}
    for label, (name, overrides, omitted) in config_fields.VARIANTS.items():
        folder = write_tiny(scratch / label, name, **overrides)
        edit_json(folder / "config.json", omitted)
        peer = TransformersPeer(folder)
        arrays[label] = peer.logits(prompt, decoder_ids if peer.seq2seq else None)
        variants[label] = {"tiny": name, "overrides": overrides, "omitted": omitted}
    recording = Recording(peer, prompts=[prompt], decoder_ids=[decoder_ids], variants=variants)
    recording.arrays = arrays
    return recording


def record_published_configs(scratch: Path) -> Recording:
    (prompt,), arrays = next(random_prompts([12])), {}
    for name in PUBLISHED:
        peer = TransformersPeer(write_published(scratch / name, name, for_transformers=True))
        arrays[name] = peer.logits(prompt, None)
    recording = Recording(peer, prompts=[prompt])
    recording.arrays = arrays
    return recording


def record_form(name: str, original_format: bool, scratch: Path) -> Recording:
    """A folder with the tiny model's logits: beside a vision tower, or under the names that the library has inside."""
    peer, recording = _open_tiny(scratch, name)
    model = peer.model
    if name in _MULTIMODAL:
        config_class, tower = _MULTIMODAL[name]
        tied = model.config.tie_word_embeddings
        config = getattr(transformers, config_class)(
            text_config=model.config.to_dict(), vision_config=tower, tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
        for parameter in model.parameters():
            parameter.zero_()
        model.model.language_model.load_state_dict(peer.model.model.state_dict())
        model.lm_head.load_state_dict(peer.model.lm_head.state_dict())
    model.save_pretrained(scratch / "saved", save_original_format=original_format)
    recording.add_saved(scratch / "saved")
    return recording


def record_whole_calls(scratch: Path) -> Recording:
    """Each field of each result, under the call's name. Per-step fields are stacked."""
    calls, arrays = {}, {}
    for label, (name, keywords) in whole_calls.CALLS.items():
        peer = TransformersPeer(write_tiny(scratch / label, name))
        given = {key: torch.tensor(value) if key in whole_calls.TENSORS else value for key, value in keywords.items()}
        torch.manual_seed(0)
        out = peer.model.generate(**given, use_cache=False)
        fields = {"sequences": out} if torch.is_tensor(out) else {key: out[key] for key in out if key != "cache"}
        calls[label] = {"tiny": name, "keywords": keywords, "fields": None if torch.is_tensor(out) else list(fields)}
        if "scores" in fields and not keywords.get("do_sample"):
            beams = fields.get("beam_indices")
            fields["transitions"] = peer.model.compute_transition_scores(out.sequences, out.scores, beams, True)
        for key, value in fields.items():
            arrays[f"{label}/{key}"] = (torch.stack(value) if isinstance(value, tuple) else value).numpy()
    recording = Recording(peer, calls=calls, tensors=whole_calls.TENSORS)
    recording.arrays = arrays
    return recording


def record_longer_ropes(scratch: Path) -> Recording:
    """Greedy tokens and their logits, after a prompt that is longer than max_position_embeddings, and one nearly so."""
    prompts, ropes, arrays = next(random_prompts([100, 44])), {}, {}
    for label, (scaling, context) in config_fields.LONGER_ROPES.items():
        overrides = {"max_position_embeddings": 48, "rope_scaling": scaling}
        folder, tokens = write_tiny(scratch / label, "llama", **overrides), []
        for index, prompt in enumerate(prompts):
            peer = TransformersPeer(folder)  # a dynamic rope remembers the longest sequence that it has seen
            out = peer.raw_generate(prompt, {"max_new_tokens": 8, "eos_token_id": None})
            tokens.append(out.sequences[0, len(prompt) :].tolist())
            arrays[f"{label}/{index}"] = torch.cat(out.scores).numpy()
        ropes[label] = {"overrides": overrides, "context": context, "tokens": tokens}
    recording = Recording(peer, prompts=prompts, ropes=ropes)
    recording.arrays = arrays
    return recording


def record_real(hub_name: str, batches: list[list[str]], cases: dict[str, Recipe], _scratch: Path) -> Recording:
    peer = TransformersPeer(hub_name)
    recording = Recording(peer, hub_name=hub_name)
    prompt_sets = peer.encode(batches)
    recording.add_cases(cases, prompt_sets)
    first = next(iter(recording.record["cases"].values()))
    decoder_ids = [[peer.decoder_start, *row[:16]] for row in first["sequences"]] if peer.seq2seq else None
    recording.add_logits(first["prompts"], decoder_ids)
    for case in recording.record["cases"].values():
        print(*map(repr, peer.tokenizer.batch_decode(case["sequences"])), sep="\n")
    return recording


def _first_draw(peer: TransformersPeer, options: Options, prompt_sets: list[list[Tokens]]) -> dict[str, Any]:
    """The distribution of a first sampled token, for a prompt where no token is near a filter's edge."""
    for prompt in (prompt for prompts in prompt_sets for prompt in prompts):
        outcomes = []
        for factor in (1, 1 + 100 * TINY_TOLERANCE, 1 - 100 * TINY_TOLERANCE):
            nudged = {key: value * factor if key in ("top_p", "min_p") else value for key, value in options.items()}
            out = peer.raw_generate(prompt, {**nudged, "do_sample": True, "max_new_tokens": 1})
            outcomes.append(out.scores[0][0].softmax(-1))
        kept = [outcome.nonzero()[:, 0].tolist() for outcome in outcomes]
        if kept[0] == kept[1] == kept[2] and len(kept[0]) >= 3:
            chances = [round(chance, 6) for chance in outcomes[0][kept[0]].tolist()]
            return {"options": options, "prompt": prompt, "tokens": kept[0], "probabilities": chances}
    raise UnsoundError(f"No prompt suits the filters {options}.")


def record_tiny_decoding(name: str, scratch: Path) -> Recording:
    peer, recording = _open_tiny(scratch, name)
    recording.add_cases(recipes.for_transformers(14))
    for strategy, base in [("greedy", recipes.greedy(10)), ("beams", recipes.beams(10, "power"))]:
        # transformers forces the first token only where the decoder starts from a single one.
        forced = {f"{strategy}-forced-bos": [base, {"forced_bos_token_id": 5}]}
        recording.add_cases(forced, () if peer.seq2seq else random_prompts([1, 1]))
        if peer.seq2seq:
            recording.add_cases(
                {
                    f"{strategy}-decoder-start": [base, {"decoder_start_token_id": 9}],
                    f"{strategy}-decoder-ids": [base, {"decoder_input_ids": [peer.decoder_start, 17, 55, 31]}],
                }
            )
    if not peer.seq2seq:
        prompts = list(random_prompts())
        recording.record["draws"] = {key: _first_draw(peer, value, prompts) for key, value in recipes.FILTERS.items()}
    return recording


def record_few_tokens(scratch: Path) -> Recording:
    _, recording = _open_tiny(scratch, "llama", vocab_size=recipes.FEW_TOKENS)
    recording.add_cases(recipes.for_few_tokens("power"), random_prompts([5] * 8, recipes.FEW_TOKENS))
    return recording


def record_invalid_values(scratch: Path) -> Recording:
    _, recording = _open_tiny(scratch, "llama", nan_tokens=[0, 33, 100])
    recording.add_cases({"greedy-remove-invalid": [recipes.greedy(14), {"remove_invalid_values": True}]})
    return recording


def record_smollm_decoding(_scratch: Path) -> Recording:
    peer = TransformersPeer(texts.SMOLLM)
    recording = Recording(peer, hub_name=texts.SMOLLM)
    # Beams on real weights cost the most, and the tiny models already pair each processor with them.
    skipped = ["best-only", "forced-eos", "bad-words", "sequence-bias", "suppress-tokens", "prefix-allowed"]
    cases = recipes.for_transformers(12)
    cases = {name: recipe for name, recipe in cases.items() if name.removeprefix("beams-") not in skipped}
    stopped = {"greedy-stop-strings": [recipes.greedy(20), {"stop_strings": ["ve 100°", "hat to sh", "user_i"]}]}
    recording.add_cases(stopped, peer.encode(texts.OPENINGS[1:]))
    single_tokens = peer.encode([["In", "When"], ["\n", "If"], ["On", "For"]])
    recording.add_cases({"greedy-forced-bos": [recipes.greedy(8), {"forced_bos_token_id": 260}]}, single_tokens)
    recording.add_cases(cases, peer.encode(texts.SHORT_OPENINGS))
    return recording


def jobs() -> dict[str, Callable[[Path], Recording]]:
    short = {"greedy": [recipes.greedy(16)], "beams": [{**recipes.beams(12, "power"), "num_return_sequences": 2}]}
    whole = {"greedy": [recipes.greedy(32)], "beams": [{**recipes.beams(32, "power"), "num_return_sequences": 2}]}
    real = [
        (texts.SMOLLM, texts.OPENINGS, {"greedy": [recipes.greedy(64)]}),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", texts.SHORT_OPENINGS, {"greedy": [recipes.greedy(32)]}),
        ("openai-community/gpt2", texts.SHORT_OPENINGS, short),
        ("distilbert/distilgpt2", texts.SHORT_OPENINGS, short),
        ("google-t5/t5-small", texts.TRANSLATIONS, whole),
        ("google/flan-t5-small", texts.INSTRUCTIONS, whole),
        ("facebook/bart-large-cnn", texts.ARTICLES, {"own-config": [{}]}),
    ]
    with_experts = ("ernie4_5_moe", "qwen3_moe", "mixtral", "granitemoe", "deepseek_v3")
    return {
        **{f"tiny/{name}": partial(record_tiny, name) for name in TINY},
        **{f"tiny/llama-{dtype}": partial(record_tiny, "llama", dtype=dtype) for dtype in ("bfloat16", "float16")},
        **{f"decoding/{name}": partial(record_tiny_decoding, name) for name in ("llama", "t5")},
        **{f"forms/{name}-multimodal": partial(record_form, name, True) for name in _MULTIMODAL},
        **{f"forms/{name}-multimodal-renamed": partial(record_form, name, False) for name in ("gemma3", "qwen3_5_moe")},
        **{f"forms/{name}-stacked": partial(record_form, name, False) for name in with_experts},
        "config-fields": record_config_fields,
        "published-configs": record_published_configs,
        "whole-calls": record_whole_calls,
        "longer-ropes": record_longer_ropes,
        "decoding/llama-few-tokens": record_few_tokens,
        "decoding/llama-nan": record_invalid_values,
        "decoding/smollm": record_smollm_decoding,
        **{f"real/{job[0].partition('/')[2]}": partial(record_real, *job) for job in real},
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run(transformers, jobs())
