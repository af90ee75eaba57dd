"""PaddleNLP's helper functions, for a user's own decoding loop."""

from typing import Any

import paddle
from paddle import Tensor

from paddlegen.decoding.config import checks


def TopKProcess(probs: Tensor, top_k: int, min_tokens_to_keep: int = 1) -> Tensor:
    """Zeroes all but the `top_k` largest probabilities of each row, and any that tie with them. 0 keeps all."""
    width = probs.shape[-1]
    count = min(max(checks.count("top_k", top_k) or width, min_tokens_to_keep), width)
    wide = probs.astype("float32")
    return probs.masked_fill(wide < paddle.topk(wide, count)[0][:, -1:], 0)


def TopPProcess(probs: Tensor, top_p: float, min_tokens_to_keep: int = 1) -> Tensor:
    """Keeps each probability while the larger ones sum to less than `top_p`, and zeroes the rest."""
    wide = probs.astype("float64")
    falling = paddle.sort(wide, descending=True)
    inside = (falling.cumsum(-1) - falling < checks.fraction("top_p", top_p)).astype("int64").sum(-1, keepdim=True)
    last = paddle.clip(inside, min(max(min_tokens_to_keep, 1), probs.shape[-1])) - 1
    return probs.masked_fill(wide < paddle.index_sample(falling, last), 0)


def get_unfinished_flag(input_ids: Tensor, unfinished_flag: Tensor, eos_token_id: Any) -> Tensor:
    """`unfinished_flag` [rows, 1], cleared where a row ends with an end token or one of the sequences."""
    ends = checks.as_lists(checks.end_tokens("eos_token_id", eos_token_id))
    going = [[all(row[-len(end) :] != end for end in ends)] for row in input_ids.tolist()]
    return unfinished_flag & paddle.to_tensor(going)
