"""Floating-point formats, in numpy alone: numpy has no bfloat16 and no fp8."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Values = NDArray[Any]

FP8, FP8_LARGEST = "float8_e4m3fn", 448.0


class Format(NamedTuple):
    eps: float  # the gap between 1 and the next number
    tiny: float  # the most that a small number can lose: float16 and fp8 keep subnormals, others may flush them


FORMATS = {
    FP8: Format(2.0**-3, 2.0**-10),
    "float16": Format(2.0**-10, 2.0**-25),
    "bfloat16": Format(2.0**-7, 2.0**-126),
    "float32": Format(2.0**-23, 2.0**-126),
    "float64": Format(2.0**-52, 2.0**-1022),
}


def rounded(values: Values, dtype: str) -> Floats:
    """The nearest numbers that `dtype` holds, as float64. fp8 saturates."""
    if dtype == FP8:
        values = values.astype(np.float64).clip(-FP8_LARGEST, FP8_LARGEST)
        gap = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 4, -9))
        return np.asarray(np.rint(values / gap) * gap)
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float64)
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.asarray(np.ldexp(np.rint(fraction * 256) / 256, exponent))


class Stored(NamedTuple):
    """An array on the host, with the name of the dtype that it has in a framework. Floats are held as float64."""

    values: Values
    dtype: str
