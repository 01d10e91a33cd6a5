"""The contents of a spec's arrays, already rounded to their dtypes."""

import numpy as np

from attnhub_conformance.call import Array, Noise
from attnhub_conformance.dtypes import FORMATS, Values, rounded


def contents(array: Array | Noise) -> Values:
    values = _drawn(array) if isinstance(array, Noise) else _listed(array)
    return rounded(values, array.dtype) if array.dtype in FORMATS else values.astype(array.dtype)


def _listed(array: Array) -> Values:
    values = np.array(array.values)
    if array.repeats is not None:
        values = np.repeat(values, array.repeats)
    if array.rows is not None:
        values = values.reshape(array.rows, values.size // array.rows)
    return values if array.shape is None else values.reshape(array.shape)


def _drawn(noise: Noise) -> Values:
    generator = np.random.default_rng(noise.seed)
    draw = generator.uniform if noise.dtype in FORMATS else generator.integers
    values = np.asarray(draw(noise.low, noise.high, noise.shape))
    if noise.fills:
        patches = np.indices(noise.shape)
        patches[-2:] //= noise.patch
        choices = generator.integers(0, len(noise.fills) + 1, noise.shape)[tuple(patches)]
        values = np.choose(choices, [values, *noise.fills])
    return values
