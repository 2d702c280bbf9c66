"""Training samples, each generated from a seed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from numpy.random import Generator
from numpy.typing import NDArray

# A network's input, then its targets. In a batch, arrays of different lengths are padded with zeros.
Sample: TypeAlias = tuple[NDArray[Any], ...]
# Generates one sample, with the generator as its only source of randomness.
Sampler: TypeAlias = Callable[[Generator], Sample]
T = TypeVar("T")
# An insect with less of its box in view is neither a target nor background.
MIN_VISIBLE_FRACTION = 0.3


def choose_item(items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]


def draw_log_uniform(low: float, high: float, rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
