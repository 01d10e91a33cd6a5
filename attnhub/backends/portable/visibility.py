"""Which keys a query sees: a call's expressions, evaluated on its arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from attnhub.backends.portable.ops import Axis, Block, Ops
from attnhub.backends.portable.tiling import Tiling
from attnhub.plugin import Array, Expr, Problem, expr, key_ranges

_OPERATORS: dict[str, Callable[..., Array]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "lt", "eq")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "narrow": lambda x: x,
}


class Tokens(NamedTuple):
    """The queries or the keys, in storage order and padded to whole tiles. Each array broadcasts to [b, h, s, 1]."""

    place: Array  # in storage
    variables: dict[str, Array]  # those of the expression graph
    valid: Array  # within a sequence that is not faulty
    faulty: Array


class Visibility:
    """`start` and `stop` bound the places of each query's keys. They are set only if there are any keys."""

    def __init__(self, problem: Problem, ops: Ops, tiling: Tiling, arrays: Sequence[Array]) -> None:
        self.problem, self.ops, self.tiling = problem, ops, tiling
        self._table: dict[str, Callable[..., Array]] = _OPERATORS | {
            "const": ops.scalar,
            "number": lambda slot: ops.scalar(problem.numbers[slot]),
            "load": lambda slot, *indices: ops.load(arrays[slot], *indices),
            "minimum": ops.minimum,
            "maximum": ops.maximum,
            "where": ops.where,
        }
        b = ops.arange(problem.b if problem.layout == "packed" else tiling.batch.padded).reshape(-1, 1, 1, 1)
        bounds = self.evaluate(problem.sequences, {"b": b})
        sequences = dict(zip(problem.sequences._fields, bounds, strict=True)) | {"b": b}
        self.queries = self._locate(sequences, tiling.queries, "i", "q")
        if problem.sk:
            self.keys = self._locate(sequences, tiling.keys, "j", "kv")
            start, stop, self.rest = key_ranges(problem.mask)
            self.start, self.stop = self.evaluate((expr.kv_start + start, expr.kv_start + stop), self.queries.variables)

    def evaluate(self, roots: Iterable[Expr], variables: Mapping[str, Array]) -> list[Array]:
        return expr.evaluate(roots, self._table, variables)

    def keep(self, rows: Block, columns: Block) -> Array:
        """Booleans that broadcast to the block's scores. They say nothing of a query that is not valid."""
        read = self.ops.read
        place = read(self.keys.place, columns).swapaxes(2, 3)
        keep = (place >= read(self.start, rows)) & (place < read(self.stop, rows))
        if self.rest is None:
            return keep
        variables = {name: read(self.queries.variables[name], rows) for name in self.rest.reads - {"j"}}
        variables["j"] = read(self.keys.variables["j"], columns).swapaxes(2, 3)
        return keep & self.evaluate([self.rest], variables)[0]

    def _locate(self, sequences: dict[str, Array], axis: Axis, index: str, side: str) -> Tokens:
        ops, problem = self.ops, self.problem
        place = ops.arange(axis.padded).reshape(1, 1, -1, 1)
        if problem.layout == "packed":
            owner = ops.maximum(ops.count_reached(sequences[f"{side}_start"].reshape(-1), place) - 1, ops.scalar(0))
            sequences = {name: x if len(x) == 1 else ops.load(x.reshape(-1), owner) for name, x in sequences.items()}
        at = place - sequences[f"{side}_start"]
        faulty = sequences["faulty"] & (at >= 0)
        valid = (at >= 0) & (at < sequences[f"{side}_len"]) & (sequences["b"] < problem.b) & ~faulty
        return Tokens(place, sequences | {index: at, "h": ops.arange(problem.hq).reshape(1, -1, 1, 1)}, valid, faulty)
