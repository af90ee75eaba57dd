"""Seeds for calls that pass none."""

import random

import numpy as np
import paddle

from paddlegen.decoding.config import checks


def set_seed(seed: int, deterministic: bool = False) -> None:
    """Seeds Python's, NumPy's and Paddle's generators. A call without `seed=` draws its seeds from Paddle's.

    `deterministic` is transformers' keyword. Generation here repeats either way.
    """
    if checks.count("seed", seed) >= 2**32:
        checks.refuse("seed", "below 2**32", seed)
    random.seed(int(seed))
    np.random.seed(seed)
    paddle.seed(int(seed))
