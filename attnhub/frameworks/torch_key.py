"""A torch call as a hashable value, from which alone it is checked and bound."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled

from attnhub.dispatch.capabilities import interpreting
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.torch_arrays import Signature, check_tensors, device_of, signature, tf32
from attnhub.spec.check import Context, check
from attnhub.spec.problem import Problem
from attnhub.spec.record import rebuild
from attnhub.spec.spec import Spec

Key = tuple[Any, ...]


def key_of(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Key:
    """The fields of a `Described`. A repeated call spends most of its time here."""
    try:
        return (
            spec.key,
            name,
            lse,
            batch,
            is_grad_enabled(),
            are_deterministic_algorithms_enabled(),
            tf32(q),
            name and q.is_cpu and interpreting(),
            signature(q),
            signature(k),
            signature(v),
            spec.arrays and tuple(map(signature, spec.arrays)),
        )
    except (AttributeError, RuntimeError, TypeError):
        check_inputs(spec, q, k, v)
        raise


def check_inputs(spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Names an argument that is no plain tensor on q's device."""
    arrays = {f"spec.arrays[{slot}]": array for slot, array in enumerate(spec.arrays)}
    check_tensors({"q": q, "k": k, "v": v} | arrays, q.device)


class Described(NamedTuple):
    spec: Key
    name: str | None
    lse: bool
    batch: Batch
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
        return tuple(name for name, x in zip("qkv", (self.q, self.k, self.v), strict=True) if not x.readable)

    def problem(self, *, lse: bool) -> Problem:
        context = Context("torch", device_of(self.q.device), lse, self.deterministic, self.tf32, self.batch)
        q, k, v = (x.info_when_readable for x in (self.q, self.k, self.v))
        return check(rebuild(self.spec, self.arrays), q, k, v, [x.info for x in self.arrays], context)
