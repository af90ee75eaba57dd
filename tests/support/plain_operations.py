"""Routing, experts and linear attention as plain loops in float64, for each backend's kernels to be held to."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def route(logits, routing, bias=None):
    """[ids | weights] for each row."""
    rows = []
    for row in np.float64(logits):
        scores = sigmoid(row) if routing.sigmoid else np.exp(row - row.max()) / np.exp(row - row.max()).sum()
        choice = (scores if bias is None else scores + bias).reshape(routing.groups, -1).copy()
        merits = np.sort(choice, axis=1)[:, -2:].sum(axis=1)
        choice[np.argsort(-merits, kind="stable")[routing.top_groups :]] = -np.inf
        ids = np.sort(np.argsort(-choice.ravel(), kind="stable")[: routing.top_k])
        total = max(scores[ids].sum(), routing.least_sum) if routing.renormalize else 1
        rows.append([*ids, *(scores[ids] / total * routing.scale)])
    return np.array(rows)


def experts(x, routes, gates, ups, downs, first_id=0, activation=silu):
    """The matrices are [outputs, inputs], one of each kind for every expert from `first_id` on."""
    out = np.zeros((len(x), len(downs[0])))
    for row, (token, (ids, weights)) in enumerate(zip(np.float64(x), routes.reshape(len(x), 2, -1), strict=True)):
        for index, weight in zip(ids.astype(int) - first_id, weights, strict=True):
            if 0 <= index < len(downs):
                out[row] += weight * (downs[index] @ (activation(gates[index] @ token) * (ups[index] @ token)))
    return out


def linear_attention(x, spec, convolution, rates, step_biases):
    """The outputs for one whole sequence."""
    mixed, b, a = np.split(np.float64(x), [spec.channels, spec.channels + spec.value_heads], axis=1)
    padded = np.pad(mixed, [(spec.taps - 1, 0), (0, 0)])
    mixed = silu(sum(padded[tap : tap + len(x)] * convolution[tap] for tap in range(spec.taps)))
    queries, keys, values = np.split(mixed, np.array([1, 2]) * spec.key_heads * spec.key_dim, axis=1)
    queries, keys = (each.reshape(len(x), spec.key_heads, -1) for each in (queries, keys))
    queries, keys = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (queries, keys))
    values = values.reshape(len(x), spec.value_heads, -1)
    out = np.zeros_like(values)
    for head in range(spec.value_heads):
        state, key_head = np.zeros((spec.key_dim, spec.value_dim)), head * spec.key_heads // spec.value_heads
        for token, key in enumerate(keys[:, key_head]):
            state *= np.exp(-rates[head] * np.logaddexp(0, a[token, head] + step_biases[head]))
            state += np.outer(key, sigmoid(b[token, head]) * (values[token, head] - key @ state))
            out[token, head] = queries[token, key_head] @ state / np.sqrt(spec.key_dim)
    return out.reshape(len(x), -1)
