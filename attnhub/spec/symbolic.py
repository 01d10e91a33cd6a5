"""Numbers that record what is done with them, so that host code which ran for one size can be replayed for others.

Arithmetic on a `Symbol` becomes a line of Python. A comparison gives a plain bool, and becomes a guard that the replay
must pass. Whatever needs the value itself (`range`, `hash`, `repr`, `math.gcd`) gets it, and guards that it stays the
same. A Symbol passes `isinstance(x, int)` but is no subclass of int, so C code cannot read it unseen.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., int])
Bounds = tuple[int, int] | None

# `current.values` is what a replay returned, and is set just before a function that was bound with Symbols runs.
current = threading.local()
_tokens = itertools.count()


class _Step(NamedTuple):
    name: str | None  # None for a guard
    text: str
    reads: tuple[str, ...]


class Trace:
    def __init__(self) -> None:
        self._parameters: list[str] = []
        self._steps: dict[str, _Step] = {}
        self._results: dict[str, Symbol] = {}
        self._exports: dict[int, list[str]] = {}
        self._functions: dict[Callable[..., Any], str] = {}
        self.open, self.estimates = True, False

    def parameter(self, value: float, bounds: Bounds) -> Any:
        """The replay's next parameter. Its caller must keep it within `bounds`."""
        self._parameters.append(name := f"x{len(self._parameters)}")
        return self._symbol(name, value, bounds)

    def export(self, symbols: Sequence[Symbol]) -> int:
        """The key under which a replay returns these values."""
        self._exports[token := next(_tokens)] = [symbol.name for symbol in symbols]
        return token

    @contextlib.contextmanager
    def estimating(self) -> Iterator[None]:
        """Inside, floats are guesses at a time: they are worked out for the traced sizes, and guard nothing."""
        self.estimates = True
        try:
            yield
        finally:
            self.estimates = False

    def finish(self) -> Callable[..., dict[int, tuple[Any, ...]] | None]:
        """The replay: from the parameters to the exported values, or to None if a guard fails."""
        self.open = False
        self._results.clear()  # They refer back to the trace.
        needed, lines = set(itertools.chain(*self._exports.values())), []
        for name, text, reads in reversed(self._steps.values()):
            if name is None or name in needed:
                needed.update(reads)
                lines.append(f"if {text}: return None" if name is None else f"{name} = {text}")
        exported = "".join(f"{token}: {listing(names)}, " for token, names in self._exports.items())
        lines = [*reversed(lines), f"return {{{exported}}}"]
        return define(self._parameters, lines, {name: function for function, name in self._functions.items()})

    def assign(self, form: str, args: Sequence[Any], value: float, bounds: Bounds) -> Any:
        if self.estimates and type(value) is float:
            return value
        text, reads = _written(form, args)
        if text not in self._results:
            self._steps[text] = _Step(name := f"y{len(self._steps)}", text, reads)
            self._results[text] = self._symbol(name, value, bounds)
        return self._results[text]

    def guard(self, form: str, args: Sequence[Any], holds: bool) -> None:
        text, reads = _written(f"not {form}" if holds else form, args)
        self._steps[text] = _Step(None, text, reads)

    def name_of(self, function: Callable[..., Any]) -> str:
        return self._functions.setdefault(function, f"f{len(self._functions)}")

    def _symbol(self, name: str, value: float, bounds: Bounds) -> Any:
        return value if bounds is not None and bounds[0] == bounds[1] else Symbol(self, name, value, bounds)


class Symbol:
    """An integer or a float. Once `pinned` by a guard, it is as good as its value."""

    __slots__ = ("bounds", "name", "pinned", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: float, bounds: Bounds) -> None:
        self.trace, self.name, self.value, self.bounds, self.pinned = trace, name, value, bounds, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pin(self) -> Any:
        if not self.pinned:
            _trace_of([self]).guard("{} == {}", (self, self.value), True)
            self.pinned = True
        return self.value

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what a number lacks pins nothing.
        return getattr(self.pin(), name)

    def __float__(self) -> float:
        return float(self.value if self.trace.estimates else self.pin())

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return _apply("-{}", operator.neg, [self], monotone=True)

    def __abs__(self: Any) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return _apply(
            "{}.bit_length()", int.bit_length, [self], monotone=self.bounds is not None and self.bounds[0] >= 0
        )


def typical(value: _T) -> _T:
    """The number, or tuple of numbers, as it is in the call being bound. Calls of nearby sizes then reuse it.

    It is for decisions that are right at any size, and only change the speed.
    """
    found: Any = value
    if isinstance(found, tuple):
        found = tuple(map(typical, found))
    return cast(_T, found.value if type(found) is Symbol else found)


def untraced(function: _F) -> _F:
    """For a pure function from integers to an integer whose branches would split sizes into too many cases.

    Each new size then calls it, through a cache.
    """
    cached = functools.lru_cache(maxsize=4096)(function)

    @functools.wraps(function)
    def call(*args: int) -> Any:
        if not (symbols := _symbols(args)):
            return cached(*typical(args))
        return _apply(f"{_trace_of(symbols).name_of(cached)}({', '.join(['{}'] * len(args))})", cached, args)

    return cast(_F, call)


def define(parameters: Sequence[str], lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """A function with these lines for its body, which see `names`."""
    source = "\n    ".join([f"def generated({', '.join(parameters)}):", *lines])
    exec(compile(source, "<attnhub>", "exec"), names)
    function: Callable[..., Any] = names.pop("generated")  # Left there, it would be a cycle for the collector.
    return function


def listing(items: Sequence[str]) -> str:
    """The text of a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"


def _symbols(args: Sequence[Any]) -> list[Symbol]:
    return [arg for arg in args if type(arg) is Symbol and not arg.pinned]


def _trace_of(symbols: Sequence[Symbol]) -> Trace:
    if not all(symbol.trace.open and symbol.trace is symbols[0].trace for symbol in symbols):
        raise RuntimeError("A symbolic size was used after binding. It may reach a run only through the runner.")
    return symbols[0].trace


def _written(form: str, args: Sequence[Any]) -> tuple[str, tuple[str, ...]]:
    def text(arg: Any) -> str:
        if _symbols([arg]):
            return str(arg.name)
        if isinstance(arg, int):
            return f"({typical(arg):#x})"
        return f"({float(arg)!r})" if math.isfinite(arg) else f"float('{float(arg)}')"

    return form.format(*map(text, args)), tuple(symbol.name for symbol in _symbols(args))


def _bounds(arg: Any) -> Bounds:
    if _symbols([arg]):
        return arg.bounds  # type: ignore[no-any-return]
    return (typical(arg), typical(arg)) if isinstance(arg, int) else None


def _extremes(function: Callable[..., Any], args: Sequence[Any]) -> Bounds:
    """Of a function that is monotone in each argument, whatever the others are."""
    boxes: list[Any] = [_bounds(arg) for arg in args]
    if None in boxes:
        return None
    corners = list(itertools.starmap(function, itertools.product(*boxes)))
    return min(corners), max(corners)


def _apply(form: str, function: Callable[..., Any], args: Sequence[Any], *, monotone: bool = False) -> Any:
    value = function(*map(typical, args))
    if not (symbols := _symbols(args)):
        return value
    return _trace_of(symbols).assign(form, args, value, _extremes(function, args) if monotone else None)


def _arithmetic(sign: str, function: Callable[..., Any], left: Any, right: Any) -> Any:
    constants = [None if _symbols([arg]) or not isinstance(arg, int) else typical(arg) for arg in (left, right)]
    neutral = {"+": 0, "-": 0, "*": 1, "//": 1, "<<": 0, ">>": 0}.get(sign, "none")
    if constants[1] == neutral and isinstance(left, int):
        return left
    if constants[1] == 1 and isinstance(left, int) and sign == "%":
        return 0
    if constants[0] == neutral and isinstance(right, int) and sign in "+*":
        return right
    positive = (bounds := _bounds(right)) is not None and bounds[0] > 0
    monotone = sign in ("+", "-", "*") or (sign in ("//", "<<", ">>") and positive)
    return _apply(f"{{}} {sign} {{}}", function, (left, right), monotone=monotone)


def _comparison(sign: str, function: Callable[..., Any], left: Any, right: Any) -> bool:
    holds = bool(function(typical(left), typical(right)))
    if symbols := _symbols((left, right)):
        trace, gap = _trace_of(symbols), _extremes(operator.sub, (left, right))
        settled = gap is not None and not gap[0] <= 0 <= gap[1]
        if not settled and not (left is right and isinstance(left, int)):
            trace.guard(f"{{}} {sign} {{}}", (left, right), holds)
    return holds


def _operator(rule: Callable[..., Any], sign: str, name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, int | float):
            return rule(sign, function, *operands)
        if not hasattr(other, "__float__"):
            return NotImplemented
        return function(*(self.pin() if x is self else x for x in operands))  # numpy's numbers, and their like

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.pin(), *args)


for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Symbol, f"__{_name}__", _operator(_comparison, _sign, _name))
for _name, _sign in (
    {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**"}
    | {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
).items():
    setattr(Symbol, f"__{_name}__", _operator(_arithmetic, _sign, _name))
    setattr(Symbol, f"__r{_name}__", _operator(_arithmetic, _sign, _name, reflected=True))
for _function in (operator.index, operator.invert, int, hash, repr, format, round, math.ceil, math.floor):
    setattr(Symbol, f"__{_function.__name__}__", _pinning(_function))
