"""What a measurement remembers of a Problem."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from attnhub.spec.problem import Pass, Problem
from attnhub.spec.ranges import key_ranges

_INCIDENTAL = frozenset({"lse", "lse_gradient", "deterministic"})


class Profile(NamedTuple):
    """The facts that decide which kernel is fastest. The fields are those of the stored format."""

    which: Pass
    dtype: str  # "tf32" for float32 whose products are rounded
    d: int
    d_v: int
    hq: int
    hk: int
    b: int
    q_len: int  # of the mean sequence
    kv_len: int
    keys: int  # in the mean query's range
    irregular: bool  # the mask is more than one range of keys for each query
    features: tuple[str, ...]

    @classmethod
    def of(cls, problem: Problem) -> Profile:
        return cls(
            problem.which,
            "tf32" if problem.tf32 else problem.dtype,
            problem.d,
            problem.d_v,
            problem.hq,
            problem.hk,
            problem.b,
            *problem.typical_lengths,
            max(round(problem.keys_per_query), 1),
            key_ranges(problem.mask).rest is not None,
            tuple(sorted(problem.features)),
        )

    @property
    def group(self) -> int:
        return self.hq // self.hk

    @property
    def kernel(self) -> Hashable:
        """Equal for calls that run the same code, whatever their lengths."""
        features = frozenset(self.features) - _INCIDENTAL
        return self.which, self.dtype, self.d, self.d_v, self.group, self.irregular, features

    @property
    def twin(self) -> Profile:
        """With lse if this has none, and the reverse. Writing it hardly changes which kernel is fastest."""
        return self._replace(features=tuple(sorted({"lse"}.symmetric_difference(self.features))))

    def coarse(self) -> Profile:
        """With the batch and lengths rounded up to one of four steps an octave: 128, 160, 192, 224, 256."""
        return self._replace(
            b=round_up(self.b), q_len=round_up(self.q_len), kv_len=round_up(self.kv_len), keys=round_up(self.keys)
        )


def round_up(size: int) -> int:
    dropped = size.bit_length() - 3
    return -(-size >> dropped) << dropped if dropped > 0 else size
