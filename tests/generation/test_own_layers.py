"""The mixin on a user's Layer, and on a subclass of one of our models."""

import functools
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddlegen
from paddlegen.errors import GenerationError, InputError, OptionError, UnknownOptionError
from tests.generation import own_layers as own
from tests.support.calls import COMMON_ENDS, PROMPTS, assert_same, slow_texts, texts, tokens
from tests.support.references import padded

# As many rows as tokens, so that a shape does not say which axis is the batch.
SQUARE = [[11, 50, 7], [64, 3, 3], [35, 9, 81]]
ENDS = list(range(3, 101, 4))


@pytest.fixture
def options(strategy):
    return strategy | {"eos_token_id": ENDS, "repetition_penalty": 1.2}


@pytest.mark.parametrize("prompts", [PROMPTS, SQUARE, [[5]]], ids=["ragged", "square", "one"])
@pytest.mark.parametrize("layer", [own.ForwardOnly, own.Masked, own.Cached, own.TimeFirstReordered, own.Recurrent])
def test_each_row_is_its_prompt_alone(layer, prompts, options):
    assert_same(texts(layer(), **padded(prompts), **options), slow_texts(own.next_logits, prompts, **options))


@pytest.mark.parametrize("prompts", [PROMPTS, SQUARE, [[5]]], ids=["ragged", "square", "one"])
@pytest.mark.parametrize("make", [own.TimeFirst, lambda: own.Recurrent(1), lambda: own.Recurrent(3)])
def test_a_state_that_is_not_batch_first_samples_and_refuses_beams(make, prompts):
    for count in (1, 2):
        options = {
            "do_sample": True,
            "seed": 1,
            "num_return_sequences": count,
            "eos_token_id": ENDS,
            "max_new_tokens": 9,
        }
        assert_same(texts(make(), prompts, **options), slow_texts(own.next_logits, prompts, **options))
    with pytest.raises(OptionError, match="reorder_cache"):
        make().generate(prompts, num_beams=5, max_new_tokens=6)


def test_the_cache_is_used_and_finished_rows_leave():
    first = tokens(own.Cached(), PROMPTS, max_new_tokens=1)[0]
    for use_cache, shapes in [(True, [[3, 7], [2, 1]]), (False, [[3, 7], [2, 8]])]:
        model = own.Cached()
        model.generate(PROMPTS, max_new_tokens=2, eos_token_id=first, use_cache=use_cache)
        assert model.shapes == shapes


def test_a_prompt_is_computed_once_for_all_its_beams():
    model = own.Cached()
    model.generate(PROMPTS, max_new_tokens=2, num_beams=4)
    assert model.shapes == [[3, 7], [12, 1]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_axes(options, side, additive):
    batch = padded(PROMPTS, side)
    mask = np.tril(batch["attention_mask"].numpy()[:, None, None].repeat(7, 2))
    mask = paddle.to_tensor((mask - 1) * np.float32(1e4) if additive else mask)
    actual = texts(own.Masked(), batch["input_ids"], attention_mask=mask, **options)
    assert_same(actual, slow_texts(own.next_logits, PROMPTS, **options))


def shifted(prompts, shifts, options):
    models = [functools.partial(own.next_logits, shift=shift) for shift in shifts]
    return [text for model, row in zip(models, prompts, strict=True) for text in slow_texts(model, [row], **options)]


@pytest.mark.parametrize("convert", [paddle.to_tensor, np.asarray])
def test_a_keyword_of_its_own_follows_its_row(options, convert):
    images = np.random.RandomState(0).normal(size=(3, own.WIDTH)).astype(np.float32)
    assert_same(texts(own.Masked(), PROMPTS, image=convert(images), **options), shifted(PROMPTS, images, options))


def test_integers_in_the_shape_of_the_ids_are_repadded_with_them(options):
    marks = padded([[1] + [0] * (len(prompt) - 1) for prompt in PROMPTS], "right", 0)["input_ids"]
    actual = texts(own.Masked(), **padded(PROMPTS, "right"), marks=marks, **options)
    assert_same(actual, shifted(PROMPTS, [prompt[0] for prompt in PROMPTS], options))


def test_embeddings(strategy):
    batch = padded(PROMPTS)
    actual = texts(own.Masked(), inputs_embeds=own.embed(batch.pop("input_ids")), **batch, **strategy)
    assert_same(actual, slow_texts(own.next_logits, PROMPTS, **strategy))


def test_the_inputs_for_each_token_grow():
    class Typed(own.Base):
        def forward(self, input_ids, token_type_ids, role_ids, position_ids, seq_len):
            self.shapes.append([x.tolist() for x in (token_type_ids, role_ids, position_ids, seq_len)])
            return paddle.ones([len(input_ids), 5])

    model, inputs = Typed(), {"token_type_ids": [[0, 1]], "role_ids": [[3, 2]], "position_ids": [[4, 6]]}
    model.generate([[1, 2]], **inputs, seq_len=paddle.to_tensor([2]), max_new_tokens=2)
    assert model.shapes[1] == [[[0, 1, 1]], [[3, 2, 2]], [[4, 6, 7]], [2]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoder_decoder(options, side):
    model = own.Translator()
    shifts = [own.features(own.embed(paddle.to_tensor([prompt]))).numpy()[0].sum(0) for prompt in PROMPTS]
    expected = shifted([[1]] * 3, shifts, options)
    assert_same(texts(model, **padded(PROMPTS, side), decoder_start_token_id=1, **options), expected)
    assert sum(rows for rows, _ in model.shapes) == 3
    batch = padded(PROMPTS)
    ready = {"encoder_output": model.get_encoder()(**batch), "attention_mask": batch["attention_mask"]}
    assert_same(texts(model, **ready, decoder_input_ids=[[1]] * 3, **options), expected)


def test_a_later_base_class_has_the_hooks():
    class Library:
        def adjust_logits_during_generation(self, logits):
            logits[:, 42] = 99
            return logits

        @staticmethod
        def prepare_attention_mask_for_generation(input_ids, pad_token_id, eos_token_id):
            return input_ids != 7

    class Both(own.Masked, Library):
        pass

    model = Both()
    assert tokens(model, paddle.to_tensor([[7, 7, 5]]), max_new_tokens=1) == [[42]]
    assert model.shapes == [[1, 1]]


@pytest.mark.parametrize("form", [SimpleNamespace, dict])
def test_its_config_gives_the_special_tokens(form):
    model, [[first]] = own.ForwardOnly(), tokens(own.ForwardOnly(), [[5]], max_new_tokens=1)
    model.config = form(bos_token_id=5, eos_token_id=first)
    assert tokens(model) == [[first]]


@pytest.mark.parametrize(
    ("layer", "inputs", "error", "cause"),
    [
        (own.Masked, {"images": 1}, UnknownOptionError, "images.*'image'"),
        (own.ForwardOnly, {"inputs_embeds": np.ones((1, 1, 9))}, InputError, "cannot take inputs_embeds"),
        (own.Cached, {"inputs_embeds": np.ones((1, 1, 9))}, InputError, "inputs_embeds.*drops it"),
        (own.ForwardOnly, {"position_ids": [[3]]}, InputError, "cannot take position_ids"),
        (own.Masked, {"position_ids": [[3, 4]]}, InputError, "position_ids has the shape"),
        (own.Translator, {}, InputError, "decoder_start_token_id"),
        (own.ForwardOnly, {"output_attentions": True, "return_dict_in_generate": True}, OptionError, "attentions"),
    ],
)
def test_what_a_layer_cannot_take(layer, inputs, error, cause):
    with pytest.raises(error, match=cause):
        layer().generate([[5]], **inputs)


@pytest.mark.parametrize("result", [None, (), {"scores": 1}, np.ones((1, 1, 5))], ids=str)
def test_a_forward_that_gives_no_logits(result):
    class Wrong(own.Base):
        def forward(self, input_ids):
            return result

    with pytest.raises(GenerationError, match="forward must return logits"):
        Wrong().generate([[5]])


class Steered(paddlegen.LlamaForCausalLM):
    def forward(
        self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None, nudge=None
    ):
        self.widths.append(input_ids.shape[1])
        out = super().forward(
            input_ids, attention_mask, position_ids=position_ids, past_key_values=past_key_values, use_cache=use_cache
        )
        out.logits = out.logits + nudge.unsqueeze(1)
        return out


class Wrapped(paddlegen.T5ForConditionalGeneration):
    def forward(self, input_ids, attention_mask, decoder_input_ids, encoder_output, past_key_values, use_cache):
        inputs = dict(locals())
        return super().forward(**{name: value for name, value in inputs.items() if name not in ("self", "__class__")})


def test_a_subclass_with_its_own_forward(tiny, backend, slow_llama, strategy):
    model, options = Steered.from_pretrained(tiny(), backend=backend), strategy | {"eos_token_id": COMMON_ENDS}
    model.widths, nudges = [], np.random.RandomState(0).normal(size=(3, 101)).astype(np.float32)
    expected = [
        slow_texts(lambda ids, n=n: slow_llama(ids) + n, [p], **options) for p, n in zip(PROMPTS, nudges, strict=True)
    ]
    actual = texts(model, **padded(PROMPTS), nudge=paddle.to_tensor(nudges), **options)
    assert_same(actual, [text for row in expected for text in row])
    assert set(model.widths[1:]) == {1}


def test_a_subclass_of_an_encoder_decoder(tiny, load, strategy):
    folder = tiny("t5")
    expected = texts(load(folder, seq2seq=True), PROMPTS, **strategy)
    assert_same(texts(Wrapped.from_pretrained(folder), **padded(PROMPTS, "left"), **strategy), expected)


def test_a_subclass_that_only_adjusts_the_logits(tiny, backend, slow_llama, strategy):
    class Contrary(paddlegen.LlamaForCausalLM):
        def adjust_logits_during_generation(self, logits):
            return -logits

    actual = texts(Contrary.from_pretrained(tiny(), backend=backend), PROMPTS, **strategy)
    assert_same(actual, slow_texts(lambda ids: -slow_llama(ids), PROMPTS, **strategy))


@pytest.mark.parametrize("layer", [own.ForwardOnly, own.Cached])
def test_the_context_of_its_config_holds(layer):
    model = layer()
    model.config = SimpleNamespace(max_position_embeddings=9)
    output = model.generate([[5] * 7, [6] * 2], max_new_tokens=5, return_dict_in_generate=True)
    assert (output.lengths, output.finish_reasons) == ([2, 5], ["length"] * 2)
    with pytest.raises(InputError, match=r"10 tokens.* 9"):
        model.generate([[5] * 10])
