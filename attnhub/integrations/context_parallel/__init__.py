"""Attention over sequences whose tokens are split among the ranks of torch.distributed or of a JAX shard_map.

Every rank makes the same call on its own tokens. The Spec describes the whole sequence, and so do its arrays.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from attnhub.dispatch.naming import named
from attnhub.errors import SpecError
from attnhub.frameworks.arrays import namespace_of
from attnhub.integrations.context_parallel import schedule
from attnhub.integrations.context_parallel.all_to_all import AllToAll, repeat_key_heads
from attnhub.integrations.context_parallel.checks import checked
from attnhub.integrations.context_parallel.ranks import Method, Ranks
from attnhub.integrations.context_parallel.ring import Ring
from attnhub.spec import arguments
from attnhub.spec.record import Array
from attnhub.spec.spec import Spec

__all__ = ["all_to_all_attention", "ring_attention", "unzigzag", "zigzag"]

A = TypeVar("A")


def ring_attention(
    spec: Spec,
    q: Array,
    k: Array,
    v: Array,
    group: Any = None,
    *,
    order: str = "zigzag",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attnhub.attention`, with k and v passed from rank to rank. It suits any number of heads.

    Args:
        spec: of the whole sequence.
        q: this rank's tokens, `[b, s, hq, d]` under the default layout. k and v hold the same tokens.
        group: a torch process group, None for torch's default one, or the name of a shard_map's axis.
        order: how tokens are dealt to ranks. Under "zigzag", which gives every rank the same share of a causal mask's
            work, rank r holds part r of `zigzag(x, ranks)`. Under "contiguous" it holds part r of x.

    Returns:
        out for this rank's tokens, or (out, lse).
    """
    order = arguments.choice("order", order, schedule.ORDERS)

    def start(ranks: Ranks, spec: Spec, q: Array, k: Array, v: Array) -> tuple[Method, Array, Array]:
        return Ring(ranks, schedule.plan(spec, order, ranks.size, q.shape[1]), spec.key, named(backend)), k, v

    return _run(start, spec, q, k, v, group, return_lse)


def all_to_all_attention(
    spec: Spec, q: Array, k: Array, v: Array, group: Any = None, *, return_lse: bool = False, backend: str | None = None
) -> Any:
    """As `ring_attention`, but the ranks trade their tokens of all heads for all tokens of some heads, and back.

    Rank r holds part r of the sequence. The number of ranks must divide that of the query heads.
    """

    def start(ranks: Ranks, spec: Spec, q: Array, k: Array, v: Array) -> tuple[Method, Array, Array]:
        k, v = repeat_key_heads(ranks, q, k, v)
        return AllToAll(ranks, spec.key, named(backend), q.shape[2], k.shape[2], bool(return_lse)), k, v

    return _run(start, spec, q, k, v, group, return_lse)


def zigzag(x: A, ranks: int, axis: int = 1) -> A:
    """A whole sequence, reordered so that its `ranks` equal parts are what `ring_attention` expects of each rank.

    Of 2 * ranks chunks, part r has chunk r and chunk 2 * ranks - 1 - r.
    """
    reordered: A = _reordered(x, _dealt(ranks), axis)
    return reordered


def unzigzag(x: A, ranks: int, axis: int = 1) -> A:
    """The inverse of `zigzag`."""
    dealt = _dealt(ranks)
    restored: A = _reordered(x, sorted(range(len(dealt)), key=dealt.__getitem__), axis)
    return restored


def _dealt(ranks: int) -> list[int]:
    (ranks,) = arguments.integers("ranks", ranks, 1, (1,))
    return [chunk for rank in range(ranks) for chunk in schedule.chunks_of("zigzag", ranks, rank)]


def _reordered(x: Array, chunks: list[int], axis: int) -> Array:
    xp = namespace_of(x=x)
    if not -x.ndim <= axis < x.ndim or x.shape[axis] % len(chunks):
        raise SpecError(
            f"x has shape {list(x.shape)}. Its axis {axis} must be a multiple of 2 * ranks = {len(chunks)}."
        )
    size, before = x.shape[axis] // len(chunks), (slice(None),) * (axis % x.ndim)
    return xp.concatenate([x[(*before, slice(n * size, (n + 1) * size))] for n in chunks], axis)


def _run(
    start: Callable[..., tuple[Method, Array, Array]], spec: Spec, q: Array, k: Array, v: Array, group: Any, lse: bool
) -> Any:
    """The methods work in "bshd"."""
    framework = namespace_of(q=q, k=k, v=v).__name__.removesuffix(".numpy")
    ranks: Ranks = importlib.import_module(f"{__name__}.{framework}_ranks").Group(group)
    q, k, v = ranks.inputs(q, k, v)
    spec, swapped = checked(spec, framework, ranks.size, q, k, v)
    q, k, v = (x.swapaxes(1, 2) if swapped else x for x in (q, k, v))
    method, k, v = start(ranks, spec, q, k, v)
    out, logs = ranks.differentiable(method, (q, k, v, *spec.arrays), spec.sinks is not None)
    out = out.swapaxes(1, 2) if swapped else out
    return (out, logs) if lse else out
