"""A model of PaddleNLP, or of its successor PaddleFormers."""

from typing import Any

import numpy as np
import paddle

from tests.support.references import through_end
from tools.references.peer import Options, Peer, Tokens


class PaddlePeer(Peer):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.seq2seq = model.config.is_encoder_decoder
        self.decoder_start = model.config.decoder_start_token_id if self.seq2seq else None
        model.eval()
        model.adjust_logits_during_generation = lambda logits: logits + paddle.to_tensor(self._jitter(logits.shape))

    def logits(self, prompt: Tokens, decoder_ids: Tokens | None) -> np.ndarray:
        keywords = {"decoder_input_ids": paddle.to_tensor([decoder_ids])} if decoder_ids else {}
        with paddle.no_grad():
            return self.model(**_inputs(prompt), **keywords, return_dict=True).logits[0].numpy()

    def _generate(self, prompt: Tokens, options: Options) -> tuple[list[Tokens], list[float] | None]:
        keywords = {key: value for key, value in options.items() if key != "length_normalization"}
        ids, scores = self.model.generate(**_inputs(prompt), **keywords)
        rows = [through_end(row, options.get("eos_token_id", self.model.config.eos_token_id)) for row in ids.tolist()]
        # Its greedy scores are means of raw logits.
        return rows, scores[:, 0].tolist() if "num_beams" in options else None


def _inputs(prompt: Tokens) -> dict[str, paddle.Tensor]:
    ids = paddle.to_tensor([prompt])
    return {"input_ids": ids, "attention_mask": paddle.ones_like(ids)}
