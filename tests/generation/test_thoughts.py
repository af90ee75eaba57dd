"""Hidden thoughts, held to a plain reference that has no cache, on seeded weights."""

import json

import numpy as np
import paddle
import pytest

from paddlegen import ThoughtConfig
from paddlegen.errors import CheckpointError, OptionError
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import tiny_weights

PROMPTS = [[5, 9, 33, 100, 7], [41], [6, 7, 8]]
WIDTH, VOCABULARY, MARKERS = 60, 101, [99, 100]
PAPER = {"use_concat_talk_head": True, "use_complex_talk_head": True, "use_weighted_talk_head": True}
HEADS = {
    "as in the paper": {},
    "one layer": {"use_complex_talk_head": False},
    "the later state alone": {"use_concat_talk_head": False},
    "shallow": {"use_weighted_talk_head": False, "use_shallow_talk": True},
    "logits": {"use_weighted_talk_head": False, "use_complex_talk_head": False},
    "merged": {"merged_lm_and_talk_heads": True},
}


def head_weights(**flags):
    flags, random = PAPER | flags, np.random.RandomState(1)
    shapes = {"start_embedding": (2, WIDTH), "end_embedding": (2, WIDTH)}
    inputs = WIDTH * (1 + flags["use_concat_talk_head"])
    outputs = 1 if flags["use_weighted_talk_head"] else WIDTH if flags.get("use_shallow_talk") else VOCABULARY
    layers = {"0.weight": (outputs, inputs)}
    if flags["use_complex_talk_head"]:
        layers = {"0.weight": (WIDTH, inputs), "0.bias": (WIDTH,), "2.weight": (WIDTH, WIDTH), "2.bias": (WIDTH,)}
        layers["4.weight"] = (outputs, WIDTH)
    if not flags.get("merged_lm_and_talk_heads"):
        shapes |= {f"talk_head.0.{name}": shape for name, shape in layers.items()}
    return {
        name: (random.randn(*shape) * (0.004 if "embed" in name else 0.15)).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.fixture
def checkpoint(tiny):
    def checkpoint(family="mistral", **flags):
        folder = tiny(family, **flags)
        write_safetensors(folder / "model.safetensors", tiny_weights(family) | head_weights(**flags))
        (folder / "added_tokens.json").write_text(
            json.dumps({"<|startthought|>": MARKERS[0], "<|endthought|>": MARKERS[1]})
        )
        return folder

    return checkpoint


class Reference:
    """Runs the plain decoder over the whole text, for each state that it needs."""

    def __init__(self, model, flags):
        self.model, self.flags, self.weights = model, PAPER | flags, tiny_weights("mistral") | head_weights(**flags)

    def state(self, tokens):
        table = {"start": 100 * self.weights["start_embedding"][0], "end": 100 * self.weights["end_embedding"][0]}
        embeds = np.stack([table[t] if t in table else self.weights["model.embed_tokens.weight"][t] for t in tokens])
        return self.model(inputs_embeds=embeds[None], output_hidden_states=True).hidden_states[-1][0, -1].numpy()

    def unmarked(self, logits):
        logits[MARKERS] = -np.inf
        return logits

    def best_thought(self, tokens, length):
        thought = []
        for _ in range(length):
            logits = self.weights["lm_head.weight"] @ self.state([*tokens, "start", *thought])
            thought.append(int(self.unmarked(logits).argmax()))
        return thought

    def logprobs(self, tokens, thought, ending=("end",)):
        before, after, lm_head = (
            self.state(tokens),
            self.state([*tokens, "start", *thought, *ending]),
            self.weights["lm_head.weight"],
        )
        x = np.concatenate([before, after]) if self.flags["use_concat_talk_head"] else after
        for name in (f"talk_head.0.{number}" for number in (0, 2, 4) if f"talk_head.0.{number}.weight" in self.weights):
            x = self.weights[f"{name}.weight"] @ x
            x = np.maximum(x + self.weights[f"{name}.bias"], 0) if f"{name}.bias" in self.weights else x
        if self.flags.get("merged_lm_and_talk_heads"):
            x = lm_head @ after
        elif self.flags["use_weighted_talk_head"]:
            x = lm_head @ ((1 - x) * before + x * after)
        elif self.flags.get("use_shallow_talk"):
            x = lm_head @ x
        return self.unmarked(x) - np.logaddexp.reduce(x)


def think(model, prompts, thoughts, **options):
    options = {"max_new_tokens": 5, "eos_token_id": None, **options}
    return model.generate(prompts, thoughts=thoughts, return_dict_in_generate=True, **options)


@pytest.mark.parametrize("head", HEADS)
def test_each_kind_of_head(load, load_tiny, checkpoint, backend, head):
    out = think(load(checkpoint(**HEADS[head]), backend), PROMPTS, ThoughtConfig(n_ahead=5, temperature=0))
    reference = Reference(load_tiny("mistral"), HEADS[head])
    for row, tokens in enumerate(map(list, PROMPTS)):
        for step in range(5):
            thought = reference.best_thought(tokens, 2)
            logprobs = reference.logprobs(tokens, thought)
            tokens.append(int(logprobs.argmax()))
            assert (out.thoughts[row, step].tolist(), out.sequences[row, step].item()) == (thought, tokens[-1])
            assert out.token_logprobs[row, step].item() == pytest.approx(logprobs.max(), abs=1e-4)


@pytest.mark.parametrize("n_ahead", [2, 3, 4, 7])
@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampling", "beams"])
def test_sampled_thoughts_explain_the_scores_and_ignore_the_batch(load, load_tiny, checkpoint, n_ahead, search):
    model, reference, count = load(checkpoint()), Reference(load_tiny("mistral"), {}), 2 if search else 1
    options = {**search, "num_return_sequences": count, "seed": 3}
    out = think(model, PROMPTS, ThoughtConfig(n_ahead), **options)
    assert out.thoughts.shape == [3 * count, 5, max(n_ahead - 3, 0)]
    for row, (spoken, thoughts) in enumerate(zip(out.sequences.tolist(), out.thoughts.numpy().tolist(), strict=True)):
        for step, token in enumerate(spoken):
            logprobs = reference.logprobs(PROMPTS[row // count] + spoken[:step], thoughts[step], ["end"][: n_ahead - 2])
            assert out.token_logprobs[row, step].item() == pytest.approx(logprobs[token], abs=1e-4)
    alone = think(model, PROMPTS[2:], ThoughtConfig(n_ahead), **options)
    assert alone.sequences.tolist() == out.sequences[-count:].tolist()
    assert alone.thoughts.numpy().tolist() == out.thoughts.numpy()[-count:].tolist()


def test_thoughts_follow_the_seed_and_markers_are_never_produced(load, checkpoint):
    model, hot = load(checkpoint()), {"do_sample": True, "temperature": 50.0, "top_k": 0, "max_new_tokens": 40}
    first, second = (
        think(model, PROMPTS, ThoughtConfig(6, temperature=50), **hot, seed=[seed, 5, 6], num_return_sequences=3)
        for seed in (1, 2)
    )
    assert first.thoughts[0].tolist() != second.thoughts[0].tolist()
    assert first.thoughts[0, 0].tolist() != first.thoughts[1, 0].tolist()
    assert first.thoughts[3:].tolist() == second.thoughts[3:].tolist()
    for tokens in (first.sequences, first.thoughts):
        assert len(np.unique(tokens.numpy())) > 90
        assert not np.isin(tokens.numpy(), MARKERS).any()
    paddle.seed(0)
    assert (
        think(model, PROMPTS, ThoughtConfig()).thoughts.tolist()
        != think(model, PROMPTS, ThoughtConfig()).thoughts.tolist()
    )


def test_attaching_saving_and_not_thinking(load, load_tiny, checkpoint, tmp_path):
    config, flags = ThoughtConfig(n_ahead_talk=4, start_token_id=99, end_token_id=100), HEADS["shallow"]
    loaded, attached = load(checkpoint("llama", **flags)), load_tiny("llama")
    plain = attached.generate(PROMPTS)[0].tolist()
    with pytest.raises(CheckpointError, match=r"talk_head\.0\.4\.weight"):
        attached.attach_talk_head(head_weights(**flags))
    with pytest.raises(OptionError, match="no talk head"):
        think(attached, PROMPTS, config)
    attached.attach_talk_head(head_weights(**flags), **flags)
    loaded.save_pretrained(tmp_path / "saved")
    wanted = think(loaded, PROMPTS, ThoughtConfig(), seed=1).token_logprobs.tolist()
    assert think(attached, PROMPTS, config, seed=1).token_logprobs.tolist() == wanted
    assert think(load(tmp_path / "saved"), PROMPTS, ThoughtConfig(), seed=1).token_logprobs.tolist() == wanted
    assert attached.generate(PROMPTS)[0].tolist() == loaded.generate(PROMPTS)[0].tolist() == plain


def test_the_last_thought_fits_the_context(load_tiny):
    model = load_tiny("gpt2", n_positions=16)
    model.attach_talk_head(head_weights())
    out = think(model, PROMPTS, ThoughtConfig(6), max_new_tokens=99)
    assert (out.lengths, out.finish_reasons) == ([7, 11, 9], ["length"] * 3)


def test_refusals(load, checkpoint):
    model = load(checkpoint())
    with pytest.raises(OptionError, match="n_ahead"):
        ThoughtConfig(n_ahead=0)
    with pytest.raises(OptionError, match="ThoughtConfig"):
        model.generate(PROMPTS, thoughts=4)
    with pytest.raises(OptionError, match="does not go with thoughts"):
        model.generate(PROMPTS, thoughts=ThoughtConfig(), prompt_lookup_num_tokens=2)
