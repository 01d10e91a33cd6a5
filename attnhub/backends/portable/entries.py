"""Evaluates expressions at every entry of a block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from attnhub.backends.portable.cuts import cut_of, plain
from attnhub.backends.portable.operations import widen
from attnhub.backends.portable.ops import Block
from attnhub.backends.portable.visibility import Visibility
from attnhub.plugin import Array, Expr, expr

_Reader = Callable[[Block, Block], Array]


class Entries:
    """What reads only the query's side or the key's is computed here, once. Create it outside every loop."""

    def __init__(self, seen: Visibility, roots: Iterable[Expr]) -> None:
        self._seen, self._roots = seen, dict.fromkeys(roots)
        self._readers: dict[Expr, _Reader] = {}
        for part in expr.walk(self._roots, _per_entry):
            if part.op == "load" and _per_entry(part) and (reader := self._slicer(part)):
                self._readers[part] = reader
        order = expr.walk(self._roots, lambda part: _per_entry(part) and part not in self._readers)
        for keys, tokens in ((False, seen.queries), (True, seen.keys)):
            terms = [part for part in order if not _per_entry(part) and ("j" in part.reads) == keys]
            for term, value in zip(terms, seen.evaluate(terms, tokens.variables), strict=True):
                self._readers[term] = functools.partial(self._read_side, value, keys)
        self._steps = [part for part in order if part is not expr.s]
        self._last_use = {arg: part for part in order if part not in self._readers for arg in part.args}

    def at(self, rows: Block, columns: Block, s: Array | None = None) -> dict[Expr, Array]:
        """Each root's values, which broadcast to the block's scores and may be views of the call's arrays."""
        values = {expr.s: s}
        for part in self._steps:
            if part in self._readers:
                values[part] = self._readers[part](rows, columns)
                continue
            lead = () if part.value is None else (part.value,)
            values[part] = self._seen.table[part.op](*lead, *(values[arg] for arg in part.args))
            for arg in set(part.args):
                if self._last_use[arg] is part and arg not in self._roots:
                    del values[arg]  # A graph may have thousands of nodes, each the size of a block.
        return values

    def _read_side(self, x: Array, keys: bool, rows: Block, columns: Block) -> Array:
        return self._seen.ops.read(x, columns).swapaxes(2, 3) if keys else self._seen.ops.read(x, rows)

    def _slicer(self, load: Expr) -> _Reader | None:
        seen, ops, problem = self._seen, self._seen.ops, self._seen.problem
        x, slot, (*leading, last_but_one, last) = seen.arrays[load.value], load.value, (expr.ZERO, *load.args)
        if cut := cut_of(problem, slot, load.args):
            return lambda rows, columns: widen(problem, ops, slot, cut.read(ops, x, rows, columns))
        if (plain(problem, last_but_one), plain(problem, last)) != ("i", "j"):
            return None
        if any(index.reads & {"i", "j", "s"} for index in leading):
            return None
        indices = seen.evaluate(leading[1:], seen.queries.variables)

        def matrices(rows: Block, columns: Block) -> Array:
            """Picks whole tiles, as for an array that broadcasts over some of several batch axes."""
            tiles = ops.read(x, (*[None] * len(indices), rows.tokens, columns.tokens))
            return widen(problem, ops, slot, tiles[tuple(ops.read(index, rows)[:, :, 0, 0] for index in indices)])

        return matrices


def _per_entry(part: Expr) -> bool:
    return "s" in part.reads or part.reads >= {"i", "j"}
