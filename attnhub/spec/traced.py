"""The values that a custom mask or score computes with: Python's operators, building an expression."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from attnhub.errors import SpecError
from attnhub.spec import arithmetic, expr
from attnhub.spec.expr import Expr
from attnhub.spec.record import brief
from attnhub.spec.tape import Value, is_zero, kind_of, node_of, operands


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise SpecError(message)

    return refuse


def _both_ways(build: Callable[[Any, Any], Expr]) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    return (lambda a, b: Traced(build(a, b))), (lambda a, b: Traced(build(b, a)))


class Traced(Value):
    """A boolean, an integer or a float, for each (b, h, i, j)."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a numpy number on the left leaves the operator to this class

    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.subtract)
    __mul__, __rmul__ = _both_ways(arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: arithmetic.divide_whole(a, b)[0])
    __mod__, __rmod__ = _both_ways(lambda a, b: arithmetic.divide_whole(a, b)[1])
    __pow__, __rpow__ = _both_ways(arithmetic.power)
    __and__, __rand__ = _both_ways(partial(arithmetic.bitwise, "and"))
    __or__, __ror__ = _both_ways(partial(arithmetic.bitwise, "or"))
    __xor__, __rxor__ = _both_ways(partial(arithmetic.bitwise, "xor"))
    __lshift__, __rlshift__ = _both_ways(partial(arithmetic.shift, "mul"))
    __rshift__, __rrshift__ = _both_ways(partial(arithmetic.shift, "floordiv"))
    __lt__, __gt__ = _both_ways(arithmetic.less)
    __le__, __ge__ = _both_ways(arithmetic.at_most)

    def __eq__(self, other: Any) -> Traced:  # type: ignore[override]
        return Traced(arithmetic.equal(self, other))

    def __ne__(self, other: Any) -> Traced:  # type: ignore[override]
        return Traced(~arithmetic.equal(self, other))

    def __divmod__(self, other: Any) -> tuple[Traced, ...]:
        return tuple(map(Traced, arithmetic.divide_whole(self, other)))

    def __neg__(self) -> Traced:
        return Traced(-operands(self)[0])

    def __pos__(self) -> Traced:
        return Traced(operands(self)[0])

    def __abs__(self) -> Traced:
        return Traced(abs(operands(self)[0]))

    def __invert__(self) -> Traced:
        if self.node.kind == "float":
            raise SpecError("~ takes a boolean or an integer, not a float")
        return Traced(~self.node if self.node.kind == "bool" else -self.node - 1)

    __bool__ = _refuse(
        "a traced value has no truth value. Use & for `and` and in `a < b < c`, | for `or`, ~ for `not`, ops.where "
        "for `if`, and ops.minimum and ops.maximum for `min` and `max`"
    )
    __index__ = __int__ = __float__ = __round__ = __trunc__ = __hash__ = _refuse(
        "a traced value is no Python number. Use attnhub.ops for math functions and conversions, and pass what it "
        "indexes as an array of data: custom(fn, array)"
    )
    __array__ = __jax_array__ = _refuse(
        "numpy and JAX cannot take a traced value. Use attnhub.ops, and pass arrays as data: custom(fn, array)"
    )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise SpecError(
            f"torch's {getattr(function, '__name__', function)} cannot take a traced value. Use attnhub.ops, and pass "
            "arrays as data: custom(fn, array)"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a traced value has no `{name}`. Use Python's operators and attnhub.ops")

    def __repr__(self) -> str:
        return f"a traced {self._node.kind}"


class TracedArray(Traced):
    """An array of `data` that lacks some of its indices, so that every operator refuses it."""

    __slots__ = ("_whole_shape",)

    def __init__(self, load: Expr, shape: tuple[int, ...]) -> None:
        super().__init__(load)
        self._whole_shape = shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._whole_shape[len(self._node.args) :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def node(self) -> NoReturn:
        raise SpecError(self._miscounted(len(self._node.args)))

    def __getitem__(self, key: Any) -> Traced:
        load, given = super().node, key if type(key) is tuple else (key,)
        if any(at is None or at is ... or isinstance(at, slice) or kind_of(at) != "int" for at in given):
            raise SpecError(f"an index must be an integer, got {brief(key)}")
        indices = (*load.args, *(expr.ZERO if is_zero(at) else node_of(at) for at in given))
        if len(given) > self.ndim:
            raise SpecError(self._miscounted(len(indices)))
        load = expr.node("load", load.kind, load.value, *indices)
        return Traced(load) if len(given) == self.ndim else TracedArray(load, self._whole_shape)

    def __len__(self) -> int:
        return self.shape[0]

    __iter__ = __bool__ = _refuse("an array cannot be looped over or tested. Index it")

    def _miscounted(self, indices: int) -> str:
        return f"an array of shape {list(self._whole_shape)} takes one index for each axis, and gets {indices}"

    def __repr__(self) -> str:
        return f"a traced array{list(self.shape)}"
