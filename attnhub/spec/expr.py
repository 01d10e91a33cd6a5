"""The expression graph: one small language for masks and sequence bounds, which each backend evaluates its own way.

Nodes are interned, so equal graphs are the same object and serve as cache keys. They hold no run-time value: a
`number` node names a slot of `Problem.numbers`, a `load` node one of `Problem.arrays`.

| op | value | arguments |
|---|---|---|
| const | the constant | |
| var | the variable's name | |
| number | its slot | |
| load | its slot | one index per axis, each in bounds |
| add, sub, mul, minimum, maximum | | two integers |
| floordiv | | an integer and a positive one; rounds down |
| narrow | | an integer that fits 32 bits, to be held in them |
| lt, eq | | two numbers |
| and, or, not | | booleans |
| where | | a boolean and two values |
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

Kind: TypeAlias = Literal["bool", "int", "float"]

_T = TypeVar("_T")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()


class Expr:
    """A node. `==` is identity; `equal` builds a comparison. `reads` names the variables below it."""

    __slots__ = ("__weakref__", "args", "kind", "op", "reads", "value")
    op: str
    kind: Kind
    value: Any
    args: tuple[Expr, ...]
    reads: frozenset[str]

    def __add__(self, other: Operand) -> Expr:
        other = lift(other)
        return self if other is ZERO else other if self is ZERO else node("add", "int", None, self, other)

    def __sub__(self, other: Operand) -> Expr:
        other = lift(other)
        return self if other is ZERO else node("sub", "int", None, self, other)

    def __mul__(self, other: Operand) -> Expr:
        return node("mul", "int", None, self, lift(other))

    def __floordiv__(self, other: Operand) -> Expr:
        assert is_positive(lift(other))
        return node("floordiv", "int", None, self, lift(other))

    def __lt__(self, other: Operand) -> Expr:
        return node("lt", "bool", None, self, lift(other))

    def __gt__(self, other: Operand) -> Expr:
        return lift(other) < self

    def __le__(self, other: Operand) -> Expr:
        return ~(self > other)

    def __ge__(self, other: Operand) -> Expr:
        return ~(self < other)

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
        return node, (self.op, self.kind, self.value, *self.args)

    def __repr__(self) -> str:
        if self.op in ("const", "var"):
            return str(self.value)
        return f"{self.op}{'' if self.value is None else self.value}({', '.join(map(repr, self.args))})"


Operand: TypeAlias = Expr | int


def node(op: str, kind: Kind, value: Any, *args: Expr) -> Expr:
    key = (op, kind, value, *args)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.kind, found.value, found.args = op, kind, value, args
            found.reads = frozenset({value}) if op == "var" else frozenset().union(*(arg.reads for arg in args))
    return found


def lift(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else node("const", "bool" if type(value) is bool else "int", value)


def var(name: str) -> Expr:
    return node("var", "int", name)


ZERO, TRUE, FALSE = lift(0), lift(True), lift(False)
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
    return left if left is right else node("minimum", "int", None, left, lift(right))


def maximum(left: Expr, right: Operand) -> Expr:
    return left if left is right else node("maximum", "int", None, left, lift(right))


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    if condition.op == "const":
        return lift(if_true if condition.value else if_false)
    return node("where", lift(if_true).kind, None, condition, lift(if_true), lift(if_false))


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    """`value` held to [low, high], in 32 bits. Arrays may be int64, so this comes before any use as an index."""
    return node("narrow", "int", None, maximum(minimum(value, high), low))


def is_positive(value: Expr) -> bool:
    """Whether the graph alone shows that `value` > 0."""
    if value.op in ("maximum", "narrow"):
        return any(map(is_positive, value.args))
    return value.op == "const" and bool(value.value > 0)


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


# The table for Python's own numbers, less "number" and "load".
PYTHON: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "lt", "eq")},
    "const": lambda value: value,
    "narrow": int,
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
}


def evaluate(roots: Iterable[Expr], table: Mapping[str, Callable[..., _T]], variables: Mapping[str, _T]) -> list[_T]:
    """The roots' values. `table[op]` gets a node's value, if it has one, and then its evaluated arguments."""
    roots = list(roots)
    values: dict[Expr, _T] = {}
    for current in walk(roots):
        if current.op == "var":
            values[current] = variables[current.value]
        else:
            lead = () if current.value is None else (current.value,)
            values[current] = table[current.op](*lead, *(values[arg] for arg in current.args))
    return [values[root] for root in roots]
