"""Models as users write them, each of which computes the same function of a row's tokens in another way."""

from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn

from paddlegen import GenerationMixin

VOCABULARY, WIDTH = 101, 9
_random = np.random.RandomState(0)
TOKENS, POSITIONS, HEAD = (
    _random.normal(size=shape).astype(np.float32) for shape in [(VOCABULARY, WIDTH), (40, WIDTH), (WIDTH, VOCABULARY)]
)


def next_logits(ids, shift=0):
    """That function. Every token, its place and any padding would show in it."""
    return np.sin((np.tanh(TOKENS[ids] + POSITIONS[: len(ids)])).sum(0, dtype=float) + shift) @ HEAD


def embed(ids):
    return nn.functional.embedding(ids, paddle.to_tensor(TOKENS))


def features(embeds, positions=None):
    positions = paddle.arange(embeds.shape[1]) if positions is None else positions
    return paddle.tanh(embeds + nn.functional.embedding(positions, paddle.to_tensor(POSITIONS)))


def head(sums):
    return paddle.sin(sums) @ paddle.to_tensor(HEAD)


class Base(nn.Layer, GenerationMixin):
    def __init__(self):
        super().__init__()
        self.shapes = []  # of the ids of each call


class ForwardOnly(Base):
    def forward(self, tokens):
        return head(features(embed(tokens)).cumsum(1))


class Masked(Base):
    """Takes padded batches, with a mask of 2 or 4 axes, and inputs of its own."""

    def get_input_embeddings(self):
        return embed

    def forward(self, input_ids, attention_mask, position_ids=None, inputs_embeds=None, image=None, marks=None):
        x = features(embed(input_ids) if inputs_embeds is None else inputs_embeds, position_ids)
        self.shapes.append(list(x.shape[:2]))
        seen = attention_mask > (-1 if attention_mask.is_floating_point() else 0)
        if marks is not None:
            image = (input_ids[:, : marks.shape[1]] * marks).sum(1, keepdim=True)
        shift = 0 if image is None else image.astype("float32").unsqueeze(1)
        if seen.ndim == 2:
            return (head((x * seen.astype("float32").unsqueeze(2)).cumsum(1) + shift),)
        return SimpleNamespace(logits=head(seen[:, 0].astype("float32") @ x + shift))


class Cached(Base):
    """Its cache is one tensor in a list, [rows, tokens, width] or, with `axis=1`, [tokens, rows, width]."""

    axis = 0

    def prepare_inputs_for_generation(self, input_ids, cache=None, position_ids=None, attention_mask=None, **kwargs):
        if position_ids is None:
            position_ids = paddle.arange(input_ids.shape[1]).expand(input_ids.shape)
        new = slice(None if cache is None else -1, None)
        inputs = {"input_ids": input_ids[:, new], "position_ids": position_ids[:, new]}
        return {**inputs, "attention_mask": attention_mask, "cache": cache}

    def forward(self, input_ids, position_ids, attention_mask, cache):
        self.shapes.append(list(input_ids.shape))
        x = features(embed(input_ids), position_ids)
        order = [self.axis, 1 - self.axis, 2]
        x = x if cache is None else paddle.concat([cache[0].transpose(order), x], 1)
        return head((x * attention_mask.astype("float32").unsqueeze(2)).sum(1)), [x.transpose(order)]


class TimeFirst(Cached):
    axis = 1


class TimeFirstReordered(TimeFirst):
    def reorder_cache(self, cache, beam_idx):
        return [paddle.index_select(cache[0], beam_idx, 1)]


class Recurrent(Base):
    """Carries a state under a name of its own: [rows, width], or with `layers`, [layers, rows, width]."""

    def __init__(self, layers=0):
        super().__init__()
        self.layers = layers

    def prepare_inputs_for_generation(self, input_ids, state=None, **kwargs):
        start = 0 if state is None else input_ids.shape[1] - 1
        return {"ids": input_ids[:, start:], "start": start, "state": state}

    def forward(self, ids, start, state):
        sums = features(embed(ids), start + paddle.arange(ids.shape[1])).sum(1)
        sums = sums if state is None else sums + (state[-1] if self.layers else state)
        return {"logits": head(sums), "state": paddle.stack([sums] * self.layers) if self.layers else sums}

    def update_model_kwargs_for_generation(self, outputs, model_kwargs, is_encoder_decoder=False):
        model_kwargs["state"] = outputs["state"]
        return model_kwargs


class Translator(Base):
    """Its decoder's function is shifted by the sum of the source's features."""

    def get_encoder(self):
        def encoder(input_ids, attention_mask):
            self.shapes.append(list(input_ids.shape))
            return features(embed(input_ids))

        return encoder

    def forward(self, input_ids, attention_mask, decoder_input_ids, encoder_output):
        shift = (encoder_output * attention_mask.astype("float32").unsqueeze(2)).sum(1, keepdim=True)
        return head(features(embed(decoder_input_ids)).cumsum(1) + shift)
