"""How a call's mask and score read their arrays, which decides how the kernels load them and sort tiles."""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnhub.plugin import ITEM_SIZES, Expr, Problem, expr, key_ranges, tile_intervals

VECTOR = 8  # entries of a bias that one load takes


class Reads(NamedTuple):
    whole: frozenset[Expr]  # clamps of i or j that change no valid token
    vectors: frozenset[int]  # arrays that are read at (i, j), and whose rows start on a vector
    score_bytes: int  # that the score loads for each entry
    changes_layout: bool  # some tile is loaded, or scattered, entry by entry
    sorting: str  # see `Walk`


def reads_of(p: Problem) -> Reads:
    rest = key_ranges(p.mask).rest
    loads = _loads(p.mask, p.score)
    whole = frozenset(index for load in loads for index in load.args if p.layout != "packed" and _is_whole(index, p))
    tiled = [load for load in loads if len(load.args) > 1 and _along(load.args[-2:], whole) == ("i", "j")]
    vectors = frozenset(load.value for load in tiled if _has_vectors(p, load.value))
    score_bytes = sum(ITEM_SIZES[p.arrays[load.value].dtype] for load in _loads(p.score) if _for_each_entry(load))
    sorting = "intervals"
    if any({"i", "j"} <= set(_along(load.args, whole)) for load in _loads(rest)):
        sorting = "scan"
    elif rest is not None and p.most_keys is not None and p.layout != "packed" and _lists_blocks(rest, p.group):
        sorting = "tokens"
    return Reads(whole, vectors, score_bytes, any(map(_for_each_entry, loads)), sorting)


@functools.lru_cache(maxsize=1024)
def _loads(*graphs: Expr | None) -> tuple[Expr, ...]:
    return tuple(part for part in expr.walk(graph for graph in graphs if graph is not None) if part.op == "load")


def _for_each_entry(load: Expr) -> bool:
    return "j" in load.reads and not load.reads.isdisjoint("ih")


def _is_whole(index: Expr, p: Problem) -> bool:
    if index.op != "narrow" or index.args[0].op != "maximum" or index.args[0].args[0].op != "minimum":
        return False
    token, last = index.args[0].args[0].args
    tokens = {expr.i: p.sq, expr.j: p.sk}.get(token)
    unchanged = tokens is not None and last.op == "number" and p.numbers[last.value] >= tokens - 1
    return unchanged and index is expr.clamp(token, 0, last)


def _along(indices: tuple[Expr, ...], whole: frozenset[Expr]) -> tuple[str, ...]:
    return tuple("".join(index.reads) if index in whole else "" for index in indices)


def _has_vectors(p: Problem, slot: int) -> bool:
    info = p.arrays[slot]
    return info.aligned and info.strides[-1] == 1 and all(n % VECTOR == 0 for n in (p.sk, *info.strides[:-1]))


@functools.lru_cache(maxsize=256)
def _lists_blocks(rest: Expr, group: int) -> bool:
    """Whether each query reads its own list, which its group of heads shares. Intervals over lists would span all."""
    terms = tile_intervals(rest).query_terms
    key_head = expr.h // group if group > 1 else expr.h
    shared = expr.rewrite(terms, lambda part, _: expr.ZERO if part is key_head else None)
    return len(_loads(*terms)) > 1 and not any("h" in term.reads for term in shared)
