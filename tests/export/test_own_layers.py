"""A user's own Layer with the mixin."""

import paddle
import pytest
from paddle import nn

from paddlegen import ExportedModel, GenerationMixin, LlamaForCausalLM
from paddlegen.errors import OptionError
from tests.export.comparing import PROMPTS, assert_same, calls, eager
from tests.support.tiny import write_tiny


class Bag(nn.Layer, GenerationMixin):
    """It takes no mask, so padding would change its answers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.dropout, self.head = nn.Embedding(101, 16), nn.Dropout(0.5), nn.Linear(16, 101)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        x = x + x.mean(1, keepdim=True)
        if input_ids.shape[1] > 7:
            x = -x
        return self.head(self.dropout(x)) * 20


class Cached(nn.Layer, GenerationMixin):
    """As PaddleNLP's models are written."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(101, 16), nn.Embedding(64, 16)
        self.attention, self.head = nn.MultiHeadAttention(16, 2), nn.Linear(16, 101)

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None):
        x = (self.tokens(input_ids) + self.positions(position_ids)) * 5
        seen = x if cache is None else paddle.concat([cache[0], x], 1)
        mask = (attention_mask.astype("float32").unsqueeze([1, 2]) - 1) * 1e9
        return self.head(x + self.attention(x, seen, seen, mask)) * 4, [seen]

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, cache=None, **others):
        positions = paddle.clip(attention_mask.cumsum(1) - 1, min=0)
        if cache is not None:
            input_ids, positions = input_ids[:, -1:], positions[:, -1:]
        return {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": positions, "cache": cache}


class Translator(nn.Layer, GenerationMixin):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head = nn.Embedding(101, 16), nn.Embedding(101, 16), nn.Linear(16, 101)

    def get_encoder(self):
        return self.encoder

    def forward(self, input_ids, decoder_input_ids, encoder_output):
        return self.head(self.decoder(decoder_input_ids).cumsum(1) + encoder_output.mean(1, keepdim=True)) * 20


class Counting(nn.Layer, GenerationMixin):
    """It has no weights."""

    def forward(self, input_ids):
        return 3 * nn.functional.one_hot((input_ids + 1) % 101, 101)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (Bag, {}),
        (Counting, {"pad_token_id": 0}),
        (Cached, {"num_beams": 3}),
        (Translator, {"decoder_start_token_id": 0}),
        pytest.param(Bag, {"num_beams": 3}, marks=pytest.mark.slow),
        pytest.param(Cached, {"do_sample": True, "num_return_sequences": 2}, marks=pytest.mark.slow),
        pytest.param(Translator, {"decoder_start_token_id": 0, "num_beams": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_layer_exports(tmp_path, kind, config):
    paddle.seed(0)
    model, config = kind(), {"eos_token_id": list(range(20, 35)), **config}
    names = list(model.state_dict())
    model.to_static(tmp_path / "model", config)
    assert model.training
    assert list(model.state_dict()) == names
    model.eval()
    exported = ExportedModel(tmp_path / "model")
    for call in calls("num_beams" in config):
        assert_same(eager(exported, {}, call), eager(model, config, call))


def test_a_layer_that_leaves_the_graph_is_refused(tmp_path):
    class OnTheHost(Bag):
        def forward(self, input_ids):
            return self.head(self.embedding(paddle.to_tensor(input_ids.tolist())))

    with pytest.raises(OptionError, match="OnTheHost cannot be exported"):
        OnTheHost().to_static(tmp_path / "model")


def test_subclasses_of_our_models(tmp_path):
    class Adjusted(LlamaForCausalLM):
        def adjust_logits_during_generation(self, logits):
            return -logits

    class Forwarding(LlamaForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids)

    folder = write_tiny(tmp_path / "llama", "llama", num_hidden_layers=1)
    model = Adjusted.from_pretrained(folder)
    model.to_static(tmp_path / "model")
    assert_same(ExportedModel(tmp_path / "model").generate(PROMPTS), model.generate(PROMPTS))
    with pytest.raises(OptionError, match="Forwarding cannot be exported, since it overrides forward"):
        Forwarding.from_pretrained(folder).to_static(tmp_path / "model")
