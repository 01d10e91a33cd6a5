"""The expression graph: one small language for masks, scores and bounds, which each backend evaluates its own way.

Nodes are interned, so equal graphs are the same object and serve as cache keys. They hold no run-time value: a
`number` node names a slot of `Problem.numbers`, a `load` node one of `Problem.arrays`. Integers have 32 bits unless
they come from an int64 array. Floats have the precision of the softmax, whatever array they come from.

| op | value | arguments |
|---|---|---|
| const | the constant | |
| var | the variable's name | |
| number | its slot | |
| load | its slot | one index per axis, each in bounds |
| add, sub, mul, minimum, maximum | | two numbers of one kind; NaN carries through |
| abs | | a number |
| floordiv, mod | | an integer and a positive one; they round down |
| bit_and, bit_or, bit_xor | | two integers |
| mix | | two integers, of which it hashes the low 32 bits into a signed 32-bit one: see `mix` |
| narrow | | an integer that fits 32 bits, to be held in them |
| wide | | an integer from an int64 array, unchanged |
| div | | two floats |
| exp, log, tanh, sqrt, sin, cos, floor | | a float |
| to_float, to_int | | an integer; a float, which it rounds towards zero |
| lt, eq | | two numbers, of one kind unless one is a constant |
| and, or, not | | booleans |
| where | | a boolean and two values of one kind |
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from attnhub.errors import SpecError

Kind: TypeAlias = Literal["bool", "int", "float"]

MAX_NODES = 4096
_SHOWN = 400  # characters of a repr, which written in full can be exponential in the nodes

_T = TypeVar("_T")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_NARROW = ("narrow", "mix", "load")
_KINDS: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}


class Expr:
    """A node. `==` is identity; `equal` builds a comparison. `reads` names the variables below it.

    `wide` says that an integer is held in 64 bits.
    """

    __slots__ = ("__weakref__", "args", "kind", "op", "reads", "value", "wide")
    op: str
    kind: Kind
    value: Any
    args: tuple[Expr, ...]
    reads: frozenset[str]
    wide: bool

    def __add__(self, other: Operand) -> Expr:
        other = lift(other)
        return self if other is ZERO else other if self is ZERO else node("add", self.kind, None, self, other)

    def __sub__(self, other: Operand) -> Expr:
        other = lift(other)
        return self if other is ZERO else node("sub", self.kind, None, self, other)

    def __mul__(self, other: Operand) -> Expr:
        other = lift(other)
        return self if other is ONE else other if self is ONE else node("mul", self.kind, None, self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return node("div", "float", None, self, lift(other))

    def __neg__(self) -> Expr:
        return lift(0.0 if self.kind == "float" else 0) - self

    def __abs__(self) -> Expr:
        return node("abs", self.kind, None, self)

    def __mod__(self, other: Operand) -> Expr:
        assert is_positive(lift(other))
        return node("mod", "int", None, self, lift(other))

    def __floordiv__(self, other: Operand) -> Expr:
        assert is_positive(lift(other))
        return node("floordiv", "int", None, self, lift(other))

    def __lt__(self, other: Operand) -> Expr:
        return node("lt", "bool", None, self, lift(other))

    def __gt__(self, other: Operand) -> Expr:
        return lift(other) < self

    def __le__(self, other: Operand) -> Expr:
        return (self < other) | equal(self, other) if self.kind == "float" else ~(self > other)

    def __ge__(self, other: Operand) -> Expr:
        return lift(other) <= self

    def __and__(self, other: Expr) -> Expr:
        return _logic("and", TRUE, self, other)

    def __or__(self, other: Expr) -> Expr:
        return _logic("or", FALSE, self, other)

    def __invert__(self) -> Expr:
        if self.op == "const":
            return lift(not self.value)
        return self.args[0] if self.op == "not" else node("not", "bool", None, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("An expression has no truth value: use &, | and ~, or `is None`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_rows, (to_rows(self),)

    def __repr__(self) -> str:
        texts: dict[Expr, str] = {}
        for part in walk([self]):
            value, args = "" if part.value is None else str(part.value), ", ".join(texts[arg] for arg in part.args)
            text = value if part.op in ("const", "var") else f"{part.op}{value}({args})"
            texts[part] = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
        return texts[self]


Operand: TypeAlias = Expr | int | float


def node(op: str, kind: Kind, value: Any, *args: Expr) -> Expr:
    key = (op, kind, value, *args)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.kind, found.value, found.args = op, kind, value, args
            found.reads = frozenset({value}) if op == "var" else frozenset().union(*(arg.reads for arg in args))
            if kind == "int" and op == "const":
                found.wide = not -(2**31) <= value < 2**31
            else:
                found.wide = op == "wide" or (kind == "int" and op not in _NARROW and any(arg.wide for arg in args))
    return found


def alive() -> list[Expr]:
    with _interning:
        return list(_interned.values())


def to_rows(graph: Expr) -> list[tuple[Any, ...]]:
    """Flat, since a graph can be deeper than Python's stack."""
    places = {part: n for n, part in enumerate(walk([graph]))}
    return [(part.op, part.kind, part.value, *map(places.get, part.args)) for part in places]


def from_rows(rows: list[tuple[Any, ...]]) -> Expr:
    nodes: list[Expr] = []
    for op, kind, value, *args in rows:
        nodes.append(node(op, kind, value, *(nodes[arg] for arg in args)))
    return nodes[-1]


def lift(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else node("const", _KINDS[type(value)], value)


def var(name: str) -> Expr:
    return node("var", "int", name)


ZERO, ONE, TRUE, FALSE = lift(0), lift(1.0), lift(True), lift(False)
HIDDEN = lift(float("-inf"))
s = node("var", "float", "s")  # the score, scaled and capped
# The sequence, the query head, and the query and key counted from the sequence's start.
b, h, i, j = map(var, "bhij")
# Where that sequence's queries and keys start in storage (0 under Dense), and how many are valid.
q_start, q_len, kv_start, kv_len = map(var, ("q_start", "q_len", "kv_start", "kv_len"))


def _logic(op: str, neutral: Expr, left: Expr, right: Expr) -> Expr:
    if left is neutral or right is ~neutral:
        return right
    if right is neutral or left is ~neutral or left is right:
        return left
    return node(op, "bool", None, left, right)


def equal(left: Expr, right: Operand) -> Expr:
    return node("eq", "bool", None, left, lift(right))


def minimum(left: Expr, right: Operand) -> Expr:
    return left if left is right else node("minimum", left.kind, None, left, lift(right))


def maximum(left: Expr, right: Operand) -> Expr:
    return left if left is right else node("maximum", left.kind, None, left, lift(right))


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    if condition.op == "const":
        return lift(if_true if condition.value else if_false)
    return node("where", lift(if_true).kind, None, condition, lift(if_true), lift(if_false))


def apply(op: str, value: Expr) -> Expr:
    """One of the functions of a float, or a conversion."""
    return node(op, "int" if op == "to_int" else "float", None, value)


def mix(state: Expr, value: Expr) -> Expr:
    """On unsigned 32-bit integers: x = state ^ value * 0x9E3779B9, then the steps of `MIX_ROUNDS` and x ^= x >> 16."""
    return node("mix", "int", None, state, value)


MIX_MULTIPLIER = 0x9E3779B9
MIX_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))  # x = (x ^ x >> shift) * multiplier


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    """`value` held to [low, high], in 32 bits. Arrays may be int64, so this comes before any use as an index."""
    return node("narrow", "int", None, maximum(minimum(value, high), low))


def divisor(value: int, number: Callable[[int], Expr]) -> Expr:
    """A power of two is compiled in: there are only 31, and dividing by one is a shift. `number` reads any other."""
    return lift(int(value)) if 0 < value < 2**31 and value & (value - 1) == 0 else maximum(number(value), 1)


def is_positive(value: Expr) -> bool:
    """Whether the graph alone shows that `value` > 0."""
    floors = walk([value], lambda part: part.op in ("maximum", "narrow"))
    return any(part.op == "const" and part.value > 0 for part in floors)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Every node once, arguments first. A node for which `enter` is false counts as a leaf."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, ready = stack.pop()
        if ready or not enter(current):
            order[current] = None
        elif current not in order:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(order)


@functools.lru_cache(maxsize=256)
def ordered(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """`walk`, remembered: every new length of a call has the same graphs."""
    return tuple(walk(roots))


def within_limit(name: str, graph: Expr) -> Expr:
    if (nodes := len(ordered((graph,)))) > MAX_NODES:
        raise SpecError(f"{name} has {nodes} expression nodes; the limit is {MAX_NODES}.")
    return graph


def rewrite(roots: Iterable[Expr], change: Callable[[Expr, list[Expr]], Expr | None]) -> list[Expr]:
    """The roots, with each node replaced by `change(node, its rewritten arguments)` where that is not None."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for old in walk(roots):
        args = [new[arg] for arg in old.args]
        changed = change(old, args)
        new[old] = node(old.op, old.kind, old.value, *args) if changed is None else changed
    return [new[root] for root in roots]


def conjuncts(mask: Expr) -> list[Expr]:
    """Conditions whose `&` is the mask."""
    found, seen, stack = [], set(), [mask]
    while stack:
        if (part := stack.pop()) in seen:
            continue
        seen.add(part)
        if part.op == "and":
            stack.extend(reversed(part.args))
        elif part.op == "not" and part.args[0].op == "or":
            stack.extend(~arg for arg in reversed(part.args[0].args))
        else:
            found.append(part)
    return found


# The table for Python's own integers, less "number" and "load".
PYTHON: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "abs", "lt", "eq")},
    "const": lambda value: value,
    "narrow": int,
    "wide": int,
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
}


def evaluate(roots: Iterable[Expr], table: Mapping[str, Callable[..., _T]], variables: Mapping[str, _T]) -> list[_T]:
    """The roots' values. `table[op]` gets a node's value, if it has one, and then its evaluated arguments."""
    roots = tuple(roots)
    values: dict[Expr, _T] = {}
    for current in ordered(roots):
        if current.op == "var":
            values[current] = variables[current.value]
        else:
            lead = () if current.value is None else (current.value,)
            values[current] = table[current.op](*lead, *map(values.__getitem__, current.args))
    return [values[root] for root in roots]
