"""Writes expressions as the body of a Triton function. Only the graph's own ops and slots reach the text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from attnhub.plugin import Expr, expr

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "floordiv": "{0} // {1} - ({0} % {1} < 0).to(tl.int32)",  # Triton rounds towards zero.
    "mod": "{0} % {1} + tl.where({0} % {1} < 0, {1}, 0)",
    "minimum": "tl.minimum({}, {})",
    "maximum": "tl.maximum({}, {})",
    "abs": "tl.abs({})",
    "bit_and": "{} & {}",
    "bit_or": "{} | {}",
    "bit_xor": "{} ^ {}",
    "mix": "mix({}, {})",
    "narrow": "{}.to(tl.int32)",
    "wide": "{}",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "tanh": "tanh({})",
    "sqrt": "tl.sqrt_rn({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "floor": "tl.floor({})",
    "to_float": "{}.to(tl.float32)",
    "to_int": "{}.to(tl.int32)",
    "lt": "{} < {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
}

_ROUNDS = "".join(f"    x = (x ^ (x >> {shift})) * {multiplier}\n" for shift, multiplier in expr.MIX_ROUNDS)
HELPERS = f"""
@triton.jit
def mix(state, value):
    x = state.to(tl.uint32) ^ (value.to(tl.uint32) * {expr.MIX_MULTIPLIER})
{_ROUNDS}    return (x ^ (x >> 16)).to(tl.int32, bitcast=True)

@triton.jit
def as_float(x):
    if not x.dtype.is_floating():
        x = x.to(tl.int32).to(tl.float32, bitcast=True)
    return x

@triton.jit
def widen(x):
    if x.dtype.is_floating():
        x = x.to(tl.float32)
    elif x.dtype.primitive_bitwidth == 8 or x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.int32)
    return x

"""


def guarded(index: Expr, side: int) -> Expr:
    """An index that a load tests against `data.tokens[side]`, in place of a clamp, so that it stays contiguous."""
    return expr.node("guarded", "int", side, index)


class Body:
    """A function's statements, each of which is written once. `variables` gives the text of the graph's."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = dict(variables)
        self._lines: dict[str, str] = {}

    def assign(self, text: str) -> str:
        return self._lines.setdefault(text, f"t{len(self._lines)}")

    def values(self, roots: Iterable[Expr]) -> list[str]:
        roots, names = list(roots), dict[Expr, str]()
        for part in expr.walk(roots):
            names[part] = self.assign(self._text(part, [names[arg] for arg in part.args]))
        return [names[root] for root in roots]

    def function(self, name: str, parameters: str, returned: str) -> str:
        statements = "".join(f"    {target} = {text}\n" for text, target in self._lines.items())
        return f"@triton.jit\ndef {name}({parameters}):\n{statements}    return {returned}\n\n"

    def _text(self, part: Expr, args: list[str]) -> str:
        op, last = part.op, part.args[-1] if args else part
        if op == "var":
            return self.variables[part.value]
        if op == "const":
            return f'tl.full((), float("{part.value!r}"), tl.float32)' if part.kind == "float" else repr(part.value)
        if op == "number":
            return f"data.numbers[{part.value:d}]"
        if op == "guarded":
            return args[0]
        if op == "load":
            return _load(part, args)
        if op in ("floordiv", "mod") and last.op == "const" and last.value.bit_count() == 1:
            return (
                f"{args[0]} >> {last.value.bit_length() - 1}" if op == "floordiv" else f"{args[0]} & {last.value - 1}"
            )
        if op in ("minimum", "maximum") and part.kind == "float":
            return f"tl.{op}({args[0]}, {args[1]}, propagate_nan=tl.PropagateNan.ALL)"
        if op == "div" and "s" in part.reads:  # Only what is rounded to an index or compared needs the last bit.
            return f"{args[0]} * (1.0 / {args[1]})" if last.reads.isdisjoint("sij") else f"{args[0]} / {args[1]}"
        return _TEMPLATES[op].format(*args)


def address(array: str, indices: Iterable[str]) -> str:
    """`array` is the text of a tuple (pointer, *strides)."""
    return f"{array}[0]" + "".join(f" + {at} * {array}[{axis + 1}]" for axis, at in enumerate(indices))


def _load(part: Expr, indices: list[str]) -> str:
    pointer = address(f"data.arrays[{part.value:d}]", indices)
    guards = [
        f"({at} < data.tokens[{index.value:d}].to(tl.int32))"
        for at, index in zip(indices, part.args, strict=True)
        if index.op == "guarded"
    ]
    return f"widen(tl.load({pointer}, {' & '.join(guards)}, other=0))" if guards else f"widen(tl.load({pointer}))"
