"""Which keys a query sees: a call's expressions, evaluated on its arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from attnhub.backends.portable.operations import operations
from attnhub.backends.portable.ops import Axis, Ops
from attnhub.backends.portable.tiling import Tiling
from attnhub.plugin import Array, Expr, Problem, expr, key_ranges


class Tokens(NamedTuple):
    """The queries or the keys, in storage order and padded to whole tiles. Each array broadcasts to [b, h, s, 1]."""

    place: Array  # in storage
    variables: dict[str, Array]  # those of the expression graph
    valid: Array  # within a sequence that is not faulty
    faulty: Array


class Visibility:
    """`start` and `stop` bound the places of each query's keys. They are set only if there are any keys."""

    def __init__(self, problem: Problem, ops: Ops, tiling: Tiling, arrays: Sequence[Array]) -> None:
        self.problem, self.ops, self.tiling, self.arrays = problem, ops, tiling, arrays
        self.table = operations(problem, ops, arrays)
        b = ops.arange(problem.b if problem.layout == "packed" else tiling.batch.padded).reshape(-1, 1, 1, 1)
        bounds = self.evaluate(problem.sequences, {"b": b})
        sequences = dict(zip(problem.sequences._fields, bounds, strict=True)) | {"b": b}
        if problem.layout == "packed":
            for side in ("q_start", "kv_start"):
                sequences["faulty"] = sequences["faulty"] | overtaken(ops, sequences[side])
        self.queries = self._locate(sequences, tiling.queries, "i", "q")
        if problem.sk:
            self.keys = self._locate(sequences, tiling.keys, "j", "kv")
            start, stop, self.rest = key_ranges(problem.mask)
            self.start, self.stop = self.evaluate((expr.kv_start + start, expr.kv_start + stop), self.queries.variables)

    def evaluate(self, roots: Iterable[Expr], variables: Mapping[str, Array]) -> list[Array]:
        return expr.evaluate(roots, self.table, variables)

    def _locate(self, sequences: dict[str, Array], axis: Axis, index: str, side: str) -> Tokens:
        ops, problem = self.ops, self.problem
        place = ops.arange(axis.padded).reshape(1, 1, -1, 1)
        if problem.layout == "packed":
            owner = (ops.count_reached(sequences[f"{side}_start"].reshape(-1), place) - 1).clip(0)
            sequences = {name: x if len(x) == 1 else x.reshape(-1)[owner] for name, x in sequences.items()}
        at = place - sequences[f"{side}_start"]
        valid = (at >= 0) & (at < sequences[f"{side}_len"]) & (sequences["b"] < problem.b) & ~sequences["faulty"]
        faulty = sequences["faulty"] & (at >= 0)
        if side == "q" and problem.layout == "packed":
            faulty = sequences["faulty"] & self.evaluate([problem.sequences.owns], sequences | {"i": at})[0]
        return Tokens(place, sequences | {index: at, "h": ops.arange(problem.hq).reshape(1, -1, 1, 1)}, valid, faulty)


def overtaken(ops: Ops, starts: Array) -> Array:
    """Whether each sequence starts before some earlier one, which then has its tokens.

    `Sequences.faulty` compares only neighbours, so it passes the later sequences of a fall.
    """
    return starts < ops.cummax(starts)
