"""Linear attention's gated delta rule in Paddle's operators, in float32. The slots and the dense cache both use it."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.operations import LinearAttention
from paddlegen.backends.recurrent import StateSpec

# The most tokens of a row in one call of `advance`, whose work grows with their square.
CHUNK = 64


def remembered(spec: StateSpec) -> int:
    """How many of the convolution's last inputs a state holds. At least one, so that no tensor is empty."""
    return max(spec.taps - 1, 1)


def _softplus(x: Tensor) -> Tensor:
    # On a CPU, Paddle's own rounds `1 + exp(x)`, and a large rate would magnify that error.
    return F.relu(x) + paddle.log1p(paddle.exp(-x.abs()))


def token_terms(operation: LinearAttention, windows: Tensor, gates: Tensor) -> Tensor:
    """What does not depend on the state: [tokens, value_heads, query | key | value | strength | log of the decay].

    `windows` [tokens, taps, channels] are each token's inputs to the convolution, and `gates` is [b | a].
    """
    spec = operation.spec
    mixed = F.silu((windows * operation.convolution).sum(1))
    both, values = mixed.split([2 * spec.key_heads * spec.key_dim, -1], 1)
    both = both.reshape([-1, 2 * spec.key_heads, spec.key_dim])
    both = both * paddle.rsqrt((both * both).sum(-1, keepdim=True) + 1e-6)
    if spec.value_heads > spec.key_heads:
        both = paddle.tile(both, [1, 1, spec.value_heads // spec.key_heads])
    queries, keys = both.reshape([-1, 2 * spec.value_heads, spec.key_dim]).split(2, 1)
    b, a = gates.split(2, 1)
    strengths, log_decays = F.sigmoid(b), -_softplus(a + operation.step_biases) * operation.rates
    values = values.reshape([-1, spec.value_heads, spec.value_dim])
    return paddle.concat(
        [queries * spec.key_dim**-0.5, keys, values, strengths.unsqueeze(2), log_decays.unsqueeze(2)], 2
    )


def advance(spec: StateSpec, terms: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs [rows, tokens, value_heads, value_dim] of a chunk, and the state after it.

    `terms` is [rows, tokens, value_heads, ...], and `state` [rows, value_heads, key_dim, value_dim]. A token whose
    terms are zero is padding, and leaves the state as it is.
    """
    widths = [spec.key_dim, spec.key_dim, spec.value_dim, 1, 1]
    queries, keys, values, strengths, log_decays = terms.transpose([0, 2, 1, 3]).split(widths, 3)
    if terms.shape[1] == 1:
        state = state * paddle.exp(log_decays)
        state = state + paddle.matmul(keys, strengths * (values - paddle.matmul(keys, state)), transpose_x=True)
        return paddle.matmul(queries, state).transpose([0, 2, 1, 3]), state

    # decays[t, s] is what token t still sees of token s. Each sums its own logs, since a difference of two running
    # sums would lose the small logs that follow a large one.
    ones = paddle.ones_like(log_decays).transpose([0, 1, 3, 2])
    decays = paddle.tril(paddle.exp(paddle.tril(log_decays * ones, -1).cumsum(2)))
    from_start = paddle.exp(log_decays.cumsum(2))
    # A token's update to the state is linear in the earlier updates, so one triangular system gives them all.
    coupling = strengths * decays * paddle.matmul(keys, keys, transpose_y=True)
    alone = strengths * (values - from_start * paddle.matmul(keys, state))
    updates = paddle.linalg.triangular_solve(coupling, alone, upper=False, unitriangular=True)
    within = decays * paddle.matmul(queries, keys, transpose_y=True)
    outputs = from_start * paddle.matmul(queries, state) + paddle.matmul(within, updates)
    to_end = decays[:, :, -1].unsqueeze(3)
    state = state * from_start[:, :, -1].unsqueeze(3) + paddle.matmul(keys * to_end, updates, transpose_x=True)
    return outputs.transpose([0, 2, 1, 3]), state
