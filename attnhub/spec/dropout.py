"""Dropout, and the hash that says which weights it drops."""

from __future__ import annotations

from attnhub.errors import SpecError
from attnhub.spec import arguments, expr
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.problem import Dropping
from attnhub.spec.record import Array, Field, Record, brief


class Dropout(Record):
    """Zeroes a share `rate` of the attention weights, and divides the rest by 1 - rate.

    `seed` is an integer of up to 64 bits, a 0-d integer array or a JAX key. A torch call may leave it out, and draws
    one from torch's generator. Which weights drop is a hash of the seed, b, h and the positions, on every backend.
    """

    __slots__ = ()
    rate = Field[float]()
    seed = Field[int | Array | None]()

    def __init__(self, rate: float, seed: int | Array | None = None) -> None:
        if not 0 <= (rate := arguments.finite("Dropout's rate", rate)) < 1:
            raise SpecError(f"Dropout's rate must lie in [0, 1), got {rate}.")
        if seed is not None:
            seed = arguments.integer("Dropout's seed", seed, -(2**63))
            if type(seed) is int and seed >= 2**64:
                raise SpecError(f"Dropout's seed must fit 64 bits, got {brief(seed)}.")
        self._pack(rate, seed)


def seed_words(seed: int) -> tuple[int, int]:
    """The low and the high 32 bits, each as a signed integer."""
    low, high = (((seed >> shift) + 2**31) % 2**32 - 2**31 for shift in (0, 32))
    return low, high


def lower(dropout: Dropout, data: Data, q_pos: Expr, kv_pos: Expr) -> Dropping:
    rate, seed = dropout.values()
    if seed is None:
        raise SpecError("Dropout needs a seed here: an integer, a 0-d integer array or a JAX key.")
    state = expr.lift(1)  # The hash takes 0 to 0.
    for word in (*_words(seed, data), expr.b, expr.h, q_pos, kv_pos):
        state = expr.mix(state, word)
    return Dropping(state >= data.exact(min(round(rate * 2**32), 2**32 - 1) - 2**31), rate)


def _words(seed: int | Slot, data: Data) -> tuple[Expr, ...]:
    if not isinstance(seed, Slot):
        return tuple(map(data.exact, seed_words(seed)))
    data.check("Dropout's seed", seed, arguments.INDEX_DTYPES, {"a 0-d array": (), "[low and high word]": (2,)})
    info = data.arrays[seed.position]
    if info.shape:
        return data.load(seed, expr.ZERO), data.load(seed, expr.lift(1))
    whole = data.load(seed)
    return whole, whole // 2**32 if info.dtype == "int64" else expr.where(whole < 0, -1, 0)
