"""What a model is asked, on one process and on many. Run under the launcher, it saves each rank's answers."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import paddle

import paddlegen
from paddlegen.loading.auto import load_model
from tests.generation.test_thoughts import HEADS, head_weights

PROMPTS = [[5, 9, 33, 100, 7, 64, 12, 80, 3], [41], [100, 8, 8, 19], [6, 7], [77, 3, 50, 21, 4, 90]]


def lower_odd_tokens(input_ids, logits):
    return logits - (paddle.arange(logits.shape[1]) % 2 * input_ids.shape[1]).astype("float32") * 0.3


def last_token_above_90(input_ids, scores):
    return input_ids[:, -1] > 90


SAMPLE = {"do_sample": True, "seed": [3, 1, 4, 1, 5], "temperature": 1.5}
SEARCHES = {
    "greedy": {},
    "rows that end apart": {"eos_token_id": list(range(10, 24))},
    "plain sampling": {**SAMPLE, "top_k": 0, "num_return_sequences": 2},
    "top-k": {**SAMPLE, "top_k": 7},
    "top-k beyond a shard": {**SAMPLE, "top_k": 70, "min_p": 0.05},
    "top-p": {**SAMPLE, "top_k": 0, "top_p": 0.4},
    "all filters": {**SAMPLE, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "top_logprobs": 3, "output_scores": True},
    "only the last id": {**SAMPLE, "top_k": 0, "suppress_tokens": list(range(100))},
    "penalties": {
        "repetition_penalty": 1.4,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[99], [5, 6]],
        "forced_bos_token_id": 100,
        "forced_eos_token_id": 2,
        "min_new_tokens": 4,
    },
    "the user's own": {"logits_processors": [lower_odd_tokens], "stopping_criteria": [last_token_above_90]},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": list(range(10, 16))},
    "beam groups": {"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 0.7, "num_return_sequences": 4},
    "prompt lookup": {"prompt_lookup_num_tokens": 3, "sequence_bias": {(7,): 4.0, (8,): 4.0}},
    "no tokens": {"max_new_tokens": 0},
}
FEW = ("greedy", "top-p", "beams")
# Loading options under which the kernels round activations. The least difference between ranks would then grow.
ROUNDED = {"int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}, "int8 cache": {"cache_dtype": "int8"}}


class Collector:
    def __init__(self):
        self.steps = []

    def put(self, value):
        self.steps.append(value.tolist())

    def end(self):
        self.steps.append("end")


def generated(model, prompts, **options):
    out = model.generate(prompts, **{"max_new_tokens": 10, "return_dict_in_generate": True, **options})
    extras = {name: out[name].numpy() for name in ("top_token_ids", "top_logprobs") if name in out}
    if out.scores:
        extras["scores"] = paddle.stack(out.scores).numpy()
    return {"ids": out.sequences.numpy(), "sums": out.sequence_scores.numpy(), "why": out.finish_reasons, **extras}


def answers(model, full):
    found = {name: generated(model, PROMPTS, **SEARCHES[name]) for name in (SEARCHES if full else FEW)}
    ids = np.array([[0] * (9 - len(prompt)) + prompt for prompt in PROMPTS])
    labels = np.where(ids % 4 == 0, -100, ids)
    extra = {"decoder_input_ids": ids[:, ::-1] + 0} if model.config.is_encoder_decoder else {}
    found["forward"] = {
        "logits": model(ids, ids > 0, **extra).logits.numpy(),
        "loss": model(ids, ids > 0, labels=labels, **extra).loss.numpy(),
    }
    if full:
        # Lengths that the ranks do not divide, and one that is more than a small message holds.
        for length in [*range(1, 10), 250]:
            rows = np.random.RandomState(length).randint(3, 101, (1 if length < 250 else 3, length))
            found[f"{length} tokens"] = {
                "logits": model(rows).logits.numpy(),
                **generated(model, rows, max_new_tokens=3),
            }
        embeds = model.get_input_embeddings()(PROMPTS[:1])
        found["embeddings"] = generated(model, None, inputs_embeds=embeds)
        past = model(PROMPTS[:1], use_cache=True).past_key_values
        found["cached forward"] = {"logits": model([[4, 5, 6]], past_key_values=past).logits.numpy()}
        found["a draft model"] = generated(model, PROMPTS, **SAMPLE, assistant_model=load_model(model._files.name))
    return found


def thinking(source, mesh=None):
    found = {}
    for head in ("as in the paper", "logits"):
        model = load_model(source, parallel=mesh)
        model.attach_talk_head(head_weights(**HEADS[head]), **HEADS[head])
        out = model.generate(
            PROMPTS, max_new_tokens=4, thoughts=paddlegen.ThoughtConfig(5), seed=2, return_dict_in_generate=True
        )
        found[head] = {
            "ids": out.sequences.numpy(),
            "thoughts": out.thoughts.numpy(),
            "scores": out.sequence_scores.numpy(),
        }
    return found


def traces(model):
    out = model(PROMPTS[:1], output_attentions=True, output_hidden_states=True)
    return {"attentions": paddle.stack(out.attentions).numpy(), "states": paddle.stack(out.hidden_states).numpy()}


def real_answers(model):
    prompts = [[504, 3575, 282, 4649, 314], [6403, 1980, 253, 655, 28, 665, 436]]
    searches = {
        "greedy": {},
        "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9, "seed": 5},
        "beams": {"num_beams": 3},
    }
    found = {name: generated(model, prompts, **options) for name, options in searches.items()}
    found["forward"] = {
        "logits": model(prompts[:1]).logits.numpy(),
        "loss": model(prompts[1:], labels=prompts[1:]).loss.numpy(),
    }
    return found


def answers_of(source, backend, kind, mesh=None):
    model = load_model(source, backend=backend, parallel=mesh, **ROUNDED.get(kind, {}))
    return real_answers(model) if kind == "real" else answers(model, kind == "full")


def main(folder):
    plan = json.loads((folder / "plan.json").read_text())
    found = {}
    for mode in plan["modes"]:
        options = {"expert_parallel": True} if mode == "experts" else {"sequence_mode": mode}
        mesh = paddlegen.init_parallel(**plan["degrees"], **options)
        paddle.seed(1000 + mesh.rank)
        for source, backend, kind in plan["models"]:
            found[mode, source, backend, kind] = answers_of(source, backend, kind, mesh)
        model = load_model(plan["models"][0][0], parallel=mesh)
        found[mode, "unseeded"] = model.generate(PROMPTS, do_sample=True, temperature=3.0)[0].numpy()
        streamer = Collector()
        model.generate(
            PROMPTS[:1] if mesh.data.size > 1 else PROMPTS, eos_token_id=list(range(10, 24)), streamer=streamer
        )
        found[mode, "streamed"] = streamer.steps
        found[mode, "thoughts"] = thinking(plan["models"][0][0], mesh)
        found[mode, "traces"] = traces(model)
    for index, (source, options, keep) in enumerate(plan["saved"]):
        load_model(source, parallel=mesh, **options).save_pretrained(folder / f"saved {index}", keep_quantized=keep)
    (folder / f"{mesh.rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
