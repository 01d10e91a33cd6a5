"""Device code. What Pallas calls a thread is a warpgroup: 128 CUDA threads that hold an array between them."""

from typing import Any, TypeAlias

Ref: TypeAlias = Any  # of Pallas: memory, or a barrier
Value: TypeAlias = Any  # a scalar or an array in registers, or a Python number that stands for one
