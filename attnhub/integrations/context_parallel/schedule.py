"""Who computes what in a ring. A block is one chunk of queries against one chunk of keys."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from attnhub.errors import SpecError
from attnhub.integrations.context_parallel.checks import ABSOLUTE, RELATIVE
from attnhub.spec.data import Slot
from attnhub.spec.mask import Mask, Term
from attnhub.spec.record import Key, rebuild
from attnhub.spec.spec import Spec
from attnhub.spec.windows import as_window

ORDERS = ("zigzag", "contiguous")


class Block(NamedTuple):
    """What remains of the call in a block that is not hidden. Most keep no mask, so the fastest kernels take them."""

    mask: Mask | None  # with a Slot for each of the spec's arrays
    distance: int | None  # of the first query from the first key, if the mask reads only distances and that is not 0
    absolute: bool  # the mask reads positions
    diagonal: bool  # Each query has one such block, which takes the sinks.


class Pair(NamedTuple):
    """One of a rank's query chunks and one of the key chunks that it holds. Tuples count turns, then ranks."""

    queries: int
    keys: int
    blocks: tuple[Block | None, ...]
    q_starts: tuple[int, ...]
    kv_starts: tuple[int, ...]


class Step(NamedTuple):
    """Some work, done in so many turns. Each turn has k and v that have come `before` hops since the last one."""

    before: int
    after: int  # hops to the next turn. Both are 0 where there is none
    pairs: tuple[Pair, ...]
    turns: int = 1


class Plan(NamedTuple):
    chunks: int  # that a rank holds
    size: int  # of a chunk
    steps: tuple[Step, ...]  # The first has one turn, on a rank's own keys, and starts with the diagonal.
    home: int  # hops from the last turn back to the keys' own rank


def chunks_of(order: str, ranks: int, rank: int) -> tuple[int, ...]:
    return (rank, 2 * ranks - 1 - rank) if order == "zigzag" else (rank,)


def plan(spec: Spec, order: str, ranks: int, tokens: int) -> Plan:
    """`tokens` counts one rank's."""
    if order == "zigzag" and tokens % 2:
        raise SpecError(f"Each rank holds {tokens} tokens. The zigzag order needs an even number, for two chunks.")
    return _plan(spec.key, len(spec.arrays), order, ranks, tokens)


@functools.lru_cache(maxsize=256)
def _plan(key: Key, arrays: int, order: str, ranks: int, tokens: int) -> Plan:
    held = [chunks_of(order, ranks, rank) for rank in range(ranks)]
    chunks = len(held[0])
    size = tokens // chunks
    block = functools.cache(functools.partial(_block, rebuild(key, map(Slot, range(arrays))).mask, size))
    work: dict[int, tuple[Pair, ...]] = {}  # by how far k and v have come; they stop only where there is some
    for hops in range(ranks):
        pairs = []
        for queries, keys in sorted(itertools.product(range(chunks), repeat=2), key=lambda pair: pair[0] != pair[1]):
            q_starts = tuple(held[rank][queries] * size for rank in range(ranks))
            kv_starts = tuple(held[rank - hops][keys] * size for rank in range(ranks))
            blocks = tuple(block(p - r) for p, r in zip(q_starts, kv_starts, strict=True))
            pairs += [Pair(queries, keys, blocks, q_starts, kv_starts)] if any(blocks) else []
        work |= {hops: tuple(pairs)} if pairs else {}
    gaps = [0, *(later - hops for hops, later in itertools.pairwise(work)), 0]
    turns = [Step(*around, pairs) for around, pairs in zip(itertools.pairwise(gaps), work.values(), strict=True)]
    runs = itertools.groupby(turns, lambda turn: (turn.before, turn.after, [pair[:2] for pair in turn.pairs]))
    return Plan(chunks, size, tuple(_joined(list(run)) for _, run in runs), -max(work) % ranks)


def _joined(turns: list[Step]) -> Step:
    """Like turns are one loop, so that JAX's program does not grow with the number of ranks."""
    pairs = []
    for same in zip(*(turn.pairs for turn in turns), strict=True):
        tables: list[Any] = [sum(column, ()) for column in zip(*(pair[2:] for pair in same), strict=True)]
        pairs.append(Pair(same[0].queries, same[0].keys, *tables))
    return turns[0]._replace(pairs=tuple(pairs), turns=len(turns))


def _block(mask: Mask | None, size: int, distance: int) -> Block | None:
    rest = (
        True if mask is None else mask if distance == 0 else _simplified(mask, distance - size + 1, distance + size - 1)
    )
    if rest is False:
        return None
    if rest is True:
        return Block(None, None, False, distance == 0)
    names = {term.key[1] for term in rest.values() if isinstance(term, Term)}
    absolute, relative = not names.isdisjoint(ABSOLUTE), not names.isdisjoint(RELATIVE)
    return Block(rest, (distance or None) if relative and not absolute else None, absolute, distance == 0)


def _simplified(mask: Mask, least: int, most: int) -> Mask | bool:
    """Less the windows that keep all or none of the pairs whose p - r lies between `least` and `most`."""

    def term(term: Term) -> Mask | bool:
        if (window := as_window(Mask(term))) is None:
            return Mask(term)
        left, right = (math.inf if side is None else side for side in window)
        return False if most < -right or least > left else (least >= -right and most <= left) or Mask(term)

    def join(decisive: bool, a: Mask | bool, b: Mask | bool) -> Mask | bool:
        if isinstance(a, Mask) and isinstance(b, Mask):
            return a | b if decisive else a & b
        return decisive if a is decisive or b is decisive else a if isinstance(a, Mask) else b

    operators = {"&": functools.partial(join, False), "|": functools.partial(join, True)}
    return mask.fold(term, {**operators, "~": lambda a: ~a if isinstance(a, Mask) else not a})
