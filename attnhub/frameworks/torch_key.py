"""A torch call as a hashable value, from which alone it is checked and bound."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, float32, is_grad_enabled

from attnhub.dispatch.capabilities import interpreting
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.torch_arrays import Signature, check_tensors, device_of, signature, tf32
from attnhub.frameworks.torch_private import deterministic
from attnhub.spec.check import Context, check
from attnhub.spec.folding import Copies, fold
from attnhub.spec.layouts import is_paged
from attnhub.spec.problem import ArrayInfo, Problem
from attnhub.spec.record import rebuild
from attnhub.spec.sharding import Factors
from attnhub.spec.spec import Spec

Key = tuple[Any, ...]
Shape = tuple[int, ...]


class Origin(NamedTuple):
    """The call that the user made, where the one that runs is a shard of it, or many copies."""

    shapes: tuple[Shape, ...]  # of q, k, v and the spec's arrays
    parts: tuple[tuple[str, int], ...]  # for `Factors.shard`, or empty
    copies: Key | None = None  # the fields of a `Copies`


def derive(spec: Key, origin: Origin, dtypes: Sequence[str], context: Context) -> Problem:
    q, k, v, *arrays = map(ArrayInfo.contiguous, origin.shapes, dtypes)
    problem = check(rebuild(spec, arrays), q, k, v, arrays, context)
    if origin.parts:
        problem = Factors(problem).shard(dict(origin.parts))
    return fold(problem, Copies(*origin.copies)) if origin.copies else problem


def key_of(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch, origin: Origin | None = None
) -> Key:
    """The fields of a `Described`. A repeated call spends most of its time here."""
    try:
        return (
            spec.key,
            name,
            lse,
            batch,
            origin,
            is_grad_enabled(),
            deterministic(),
            q.dtype is float32 and tf32(q),
            name and q.is_cpu and interpreting(),
            signature(q),
            signature(k),
            signature(v),
            spec.arrays and tuple(map(signature, spec.arrays)),
        )
    except (AttributeError, RuntimeError, TypeError):
        check_inputs(spec, q, k, v)
        raise


def check_inputs(spec: Spec, q: Tensor, k: Tensor, v: Tensor, *, wrapped: bool = False) -> None:
    """Names an argument that is no plain tensor on q's device."""
    arrays = {f"spec.arrays[{slot}]": array for slot, array in enumerate(spec.arrays)}
    check_tensors({"q": q, "k": k, "v": v} | arrays, q.device, wrapped=wrapped)


class Described(NamedTuple):
    spec: Key
    name: str | None
    lse: bool
    batch: Batch
    origin: Key | None
    grad_enabled: bool
    deterministic: bool
    tf32: bool
    interpreting: object
    q: Signature
    k: Signature
    v: Signature
    arrays: tuple[Signature, ...]

    @classmethod
    def of(cls, key: Key) -> Described:
        q, k, v, *arrays = map(Signature._make, (*key[-4:-1], *key[-1]))
        return cls._make((*key[:-4], q, k, v, tuple(arrays)))

    @property
    def training(self) -> bool:
        return self.grad_enabled and any(x.requires_grad for x in (self.q, self.k, self.v, *self.arrays))

    @property
    def copied(self) -> tuple[str, ...]:
        names = "q" if is_paged(self.spec) else "qkv"
        return tuple(name for name, x in zip(names, (self.q, self.k, self.v), strict=False) if not x.readable)

    def problem(self, *, lse: bool) -> Problem:
        context = Context("torch", device_of(self.q.device), lse, self.deterministic, self.tf32, self.batch)
        q = self.q.info_when_readable
        k, v = (x.info if is_paged(self.spec) else x.info_when_readable for x in (self.k, self.v))
        arrays = [x.info for x in self.arrays]
        if self.origin is None:
            return check(rebuild(self.spec, arrays), q, k, v, arrays, context)
        problem = derive(self.spec, Origin(*self.origin), [x.dtype for x in (q, k, v, *arrays)], context)
        assert [x.shape for x in (problem.q, problem.k, problem.v, *problem.arrays)] == [
            x.shape for x in (q, k, v, *arrays)
        ]
        return problem.with_strides(q, k, v, arrays)
