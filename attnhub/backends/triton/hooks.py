"""Generates the Triton functions through which the kernels know a call's sequences and mask.

Every hook takes `data` (see `launcher.py`), the sequence b, and tokens counted in storage: `own` on the side that a
block owns, `other` on the side that it walks. Only node kinds, slots and integers of the graph reach the text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from attnhub.frameworks.triton import define
from attnhub.plugin import Expr, Sequences, expr, key_ranges, query_ranges, tile_intervals, tile_span

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "floordiv": "{0} // {1} - ({0} % {1} < 0).to(tl.int32)",  # Triton rounds towards zero.
    "minimum": "tl.minimum({}, {})",
    "maximum": "tl.maximum({}, {})",
    "narrow": "{}.to(tl.int32)",
    "lt": "{} < {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "const": "{!r}",
    "number": "data.numbers[{:d}]",
}

# Booleans stay as they are; small integers would overflow, and the interpreter cannot compare bfloat16.
_WIDEN = """
@triton.jit
def widen(x):
    if x.dtype.primitive_bitwidth == 8 or x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32 if x.dtype.is_floating() else tl.int32)
    return x

"""


class Hooks:
    """The jitted functions, as attributes:

    - `own_start(data, b)`, `other_start(data, b)`: a sequence's first token.
    - `row(data, b, own)`: the range of the other side's tokens that it sees, whether it is valid, whether it is faulty.
    - `other_valid(data, b, other)`.
    - `span(data, b, first, last)`, if `has_span`: the least and greatest start, then stop, of those tokens' ranges.
    - `rest(data, b, own, other)`, if `has_rest`: what the mask asks beyond the range.
    - `own_terms(data, b, own)`, `other_terms(data, b, other)` and `classify(data, own, other)`, likewise: see
      `Intervals`. The last takes each side's extremes as (low, high, low, high, ...).
    """

    def __init__(self, sequences: Sequences, mask: Expr | None, *, own_keys: bool) -> None:
        self._sequences = sequences
        self._own, self._other = own, other = ("kv", "q") if own_keys else ("q", "kv")
        ranges = query_ranges(mask) if own_keys else key_ranges(mask)
        own_start, other_start = expr.var(f"{own}_start"), expr.var(f"{other}_start")
        span = tile_span(ranges, _INDEX[own], expr.var(f"{own}_len"))
        self.has_span, self.has_rest, self.terms = span is not None, ranges.rest is not None, 0
        self.starts_at_zero = ranges.start is expr.ZERO

        row = [ranges.start + other_start, ranges.stop + other_start, _valid(own), sequences.faulty]
        source = self._function("own_start", "b", own_start) + self._function("other_start", "b", other_start)
        source += self._function("row", "b, own", row) + self._function("other_valid", "b, other", _valid(other))
        if span is not None:
            source += self._function("span", "b, first, last", span, {"first": "first", "last": "last"})
        if ranges.rest is not None:
            intervals = tile_intervals(ranges.rest)
            terms = {"q": intervals.query_terms, "kv": intervals.key_terms}
            extremes = {
                f"{side}_{end}{n}": f"{name}_extremes[{2 * n + (end == 'high')}]"
                for name, side in (("own", own), ("other", other))
                for n in range(len(terms[side]))
                for end in ("low", "high")
            }
            self.terms = len(terms[other])
            source += self._function("rest", "b, own, other", ranges.rest)
            source += self._function("own_terms", "b, own", terms[own])
            source += self._function("other_terms", "b, other", terms[other])
            source += self._function("classify", "own_extremes, other_extremes", intervals[2:], extremes)
        self._module = define(_WIDEN + source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_module"), name)

    def __repr__(self) -> str:
        return self._module.__name__

    def _function(
        self, name: str, parameters: str, results: Expr | Sequence[Expr], given: dict[str, str] | None = None
    ) -> str:
        lines: dict[str, str] = {}

        def emit(text: str) -> str:
            return lines.setdefault(text, f"t{len(lines)}")

        def load(slot: int, *indices: str) -> str:
            offsets = "".join(f" + {at} * data.arrays[{slot:d}][{axis + 1}]" for axis, at in enumerate(indices))
            return emit(f"widen(tl.load(data.arrays[{slot:d}][0]{offsets}))")

        table: dict[str, Callable[..., str]] = {
            op: functools.partial(lambda template, *args: emit(template.format(*args)), template)
            for op, template in _TEMPLATES.items()
        }
        table["load"] = load
        roots = [results] if isinstance(results, Expr) else list(results)
        variables = {"b": "b", **(given or {})}
        if "b" in parameters.split(", "):
            variables |= zip(Sequences._fields, expr.evaluate(self._sequences, table, variables), strict=True)
            for token, side in (("own", self._own), ("other", self._other)):
                if token in parameters.split(", "):
                    variables[_INDEX[side].value] = emit(f"{token} - {variables[f'{side}_start']}")
        values = expr.evaluate(roots, table, variables)
        returned = values[0] if isinstance(results, Expr) else f"({''.join(f'{value}, ' for value in values)})"
        body = "".join(f"    {target} = {text}\n" for text, target in lines.items())
        return f"@triton.jit\ndef {name}(data, {parameters}):\n{body}    return {returned}\n\n"


_INDEX = {"q": expr.i, "kv": expr.j}


def _valid(side: str) -> Expr:
    return (_INDEX[side] >= 0) & (_INDEX[side] < expr.var(f"{side}_len"))


@functools.lru_cache(maxsize=256)
def hooks_for(sequences: Sequences, mask: Expr | None, own_keys: bool) -> Hooks:
    return Hooks(sequences, mask, own_keys=own_keys)
