"""Generation as its documentation describes it: one prompt, NumPy in float64, no cache, and no code of paddlegen's."""

import functools
from typing import NamedTuple

import numpy as np

from tests.support.tiny import tiny_config, tiny_weights


class Text(NamedTuple):
    tokens: list
    score: float
    reason: str


def llama(**overrides):
    """A function from ids to the tiny Llama's logits of the next token."""
    config = tiny_config("llama", **overrides)
    weights = {name: array.astype(float) for name, array in tiny_weights("llama", **overrides).items()}
    heads = config["num_attention_heads"]
    size = config["hidden_size"] // heads

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotated(x):
        angles = np.arange(len(x))[:, None, None] * config["rope_theta"] ** (-np.arange(0, size, 2) / size)
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{part}_proj").reshape(len(x), -1, size) for part in "qkv")
        k, v = (np.repeat(each, heads // each.shape[1], 1) for each in (k, v))
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotated(q), rotated(k)) / size**0.5))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        return linear(mixed.reshape(len(x), -1), f"{name}.o_proj")

    @functools.cache
    def logits(ids):
        x = weights["model.embed_tokens.weight"][list(ids)]
        for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
            x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            y = norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (linear(y, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return linear(norm(x[-1], "model.norm"), "lm_head")

    return lambda ids: logits(tuple(ids)).copy()


def log_softmax(x):
    return x - np.logaddexp.reduce(x)


def gumbel(seed, sample, step, size):
    def mix(x):
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    key = mix(mix(mix(seed % 2**32 ^ 0x5BD1E995) ^ (seed >> 32) % 2**32) ^ sample)
    bits = mix(mix(np.arange(size, dtype=np.int64)) ^ mix(key ^ mix(step)))
    return -np.log(-np.log((bits + 0.5) / 2**32))


def filtered(logits, temperature=1.0, top_k=50, top_p=1.0, min_p=0.0, **others):
    """The log-probabilities that a draw follows."""
    x = logits / temperature
    if 0 < top_k < len(x):
        x[x < np.sort(x)[-top_k]] = -np.inf
    if top_p < 1:
        order = np.argsort(-x)
        shares = np.exp(log_softmax(x))[order]
        x[order[1:][shares.cumsum()[:-1] >= top_p]] = -np.inf
    x[np.exp(x - x.max()) < min_p] = -np.inf
    return log_softmax(x)


def _ends_with(ids, end):
    return not end or ids[-len(end) :] == end


def _endings(options):
    ends = options.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    return [end if isinstance(end, list) else [end] for end in ends]


def _ended(new, options):
    return any(_ends_with(new, end) for end in _endings(options))


def processed(scores, prompt, new, options, rivals=()):
    x, ids, get = scores.copy(), prompt + new, options.get
    for words, bias in get("sequence_bias", []):
        x[words[-1]] += bias * _ends_with(ids, words[:-1])
    for token in rivals:
        x[token] -= options["diversity_rate"]
    for token in set(ids):
        x[token] *= get("repetition_penalty", 1) ** (1 if x[token] < 0 else -1)
    for token in set(new):
        x[token] -= get("presence_penalty", 0) + get("frequency_penalty", 0) * new.count(token)
    size = get("no_repeat_ngram_size", 0)
    ngrams = [ids[at : at + size] for at in range(len(ids) - size + 1)] if size else []
    bad_words = [words for words in get("bad_words_ids", []) if len(words) > 1 or words not in _endings(options)]
    x[[words[-1] for words in ngrams + bad_words if _ends_with(ids, words[:-1])]] = -np.inf
    if len(new) < get("min_new_tokens", 0):
        x[[end[-1] for end in _endings(options) if _ends_with(new, end[:-1])]] = -np.inf
    for name, step in [("forced_bos_token_id", 0), ("forced_eos_token_id", options["max_new_tokens"] - 1)]:
        if name in options and len(new) == step:
            x = np.where(np.arange(len(x)) == options[name], 0, -np.inf)
    x[get("suppress_tokens", []) + ([] if new else get("begin_suppress_tokens", []))] = -np.inf
    x[get("vocab_limit", len(x)) :] = -np.inf
    return x


def _sample(model, prompt, options, number):
    new, logprobs = [], []
    while len(new) < options["max_new_tokens"] and not _ended(new, options):
        x = merits = processed(model(prompt + new), prompt, new, options)
        if options.get("do_sample"):
            merits = filtered(x, **options) + gumbel(options["seed"], number, len(new), len(x))
        new.append(int(merits.argmax()))
        logprobs.append(log_softmax(x)[new[-1]])
    return Text(new, np.mean(logprobs), "eos" if _ended(new, options) else "length")


def beam_score(total, length, ended, options):
    base = length if options.get("length_normalization") == "power" else (length - ended + 5) / 6
    return total / base ** options.get("length_penalty", 1)


class _Group:
    def __init__(self, model, prompt, options):
        self.model, self.prompt, self.options = model, prompt, options
        self.size = options["num_beams"] // options.get("num_beam_groups", 1)
        self.running, self.finished, self.done = [(0.0, [])], [], False

    def candidates(self, rivals):
        """Sums and tokens, the best first."""
        rate = 0 if "num_beam_groups" in self.options else self.options.get("diversity_rate", 0)
        found, enough = [], self.size + len(_endings(self.options))
        for total, new in self.running:
            x = total + processed(log_softmax(self.model(self.prompt + new)), self.prompt, new, self.options, rivals)
            found += [(x[t] - rate * rank, x[t], [*new, t]) for rank, t in enumerate(np.argsort(-x)[:enough].tolist())]
        return [(total, new) for _, total, new in sorted(found, reverse=True) if total > -np.inf]

    def finish(self, candidates, reason):
        for total, new in candidates:
            self.finished.append(Text(new, beam_score(total, len(new), reason == "eos", self.options), reason))
        self.finished = sorted(self.finished, key=lambda text: -text.score)[: self.size]

    def step(self, length, rivals):
        options, candidates = self.options, self.candidates(rivals)
        self.finish([each for each in candidates[: self.size] if _ended(each[1], options)], "eos")
        self.running = [each for each in candidates if not _ended(each[1], options)][: self.size]
        power, stopping = options.get("length_normalization") == "power", options.get("early_stopping")
        best = max((total for total, _ in self.running), default=-np.inf)
        if stopping == "never" and options.get("length_penalty", 1) > 0:
            hope = beam_score(best, options["max_new_tokens"], False, options)
        elif power:
            hope = beam_score(best, length, False, options)
        else:
            hope = beam_score(max(candidates)[0], length, True, options)
        full = len(self.finished) == self.size
        self.done = not self.running or (full and (stopping is True or self.finished[-1].score >= hope))
        if length == options["max_new_tokens"] and (power or not self.done):
            self.finish(self.running, "length")


def generate(model, prompt, **options):
    """`model` gives the next token's logits from a list of ids. Returns a `Text` for each sequence."""
    count = options.get("num_return_sequences", 1)
    if "num_beams" not in options:
        return [_sample(model, prompt, options, number) for number in range(count)]
    groups = [_Group(model, prompt, options) for _ in range(options.get("num_beam_groups", 1))]
    for length in range(1, options["max_new_tokens"] + 1):
        rivals = []
        for group in [group for group in groups if not group.done]:
            group.step(length, rivals)
            rivals += [new[-1] for _, new in group.running]
    return sorted((text for group in groups for text in group.finished), key=lambda text: -text.score)[:count]
