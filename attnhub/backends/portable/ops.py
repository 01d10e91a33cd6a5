"""The operations and loops that a framework supplies. Arrays have four axes: batch, heads, tokens, and one more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from attnhub.plugin import Array

State = TypeVar("State")


class Span(NamedTuple):
    """A stretch of one axis. In JAX, `start` is traced."""

    start: int | Array
    size: int


class Block(NamedTuple):
    """Some batch entries and some of their tokens, with all heads. None stands for every token."""

    batch: Span
    heads: None
    tokens: Span | None


Spans: TypeAlias = Sequence[Span | None]  # of an array's leading axes, such as a Block
Reader: TypeAlias = Callable[[Block], Array]  # of k or v


class Axis(NamedTuple):
    """An axis cut into tiles. One step of a loop may take up to `run` adjacent ones."""

    size: int
    tile: int
    run: int = 1

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)

    @property
    def padded(self) -> int:
        return self.tiles * self.tile


class Ops(Protocol):
    """Operators, indexing, `clip`, `reshape` and `swapaxes` are the arrays' own. Reductions keep their axes."""

    fixed_shapes: bool  # every step of a loop takes one whole tile, so the last may reach past the axis

    @property
    def host(self) -> Ops | None:
        """The operations with which to steer loops, if this device's arrays cannot."""

    def arange(self, size: int) -> Array: ...
    def full(self, shape: Sequence[int], value: float, dtype: str) -> Array: ...
    def cast(self, x: Array, dtype: str) -> Array: ...
    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array: ...
    def minimum(self, x: Array, y: Array) -> Array: ...
    def maximum(self, x: Array, y: Array) -> Array: ...
    def permute(self, x: Array, order: Sequence[int]) -> Array: ...
    def amin(self, x: Array, *axes: int) -> Array: ...
    def amax(self, x: Array, *axes: int) -> Array: ...
    def sum(self, x: Array, *axes: int) -> Array: ...
    def matmul(self, x: Array, y: Array) -> Array: ...

    def exp(self, x: Array) -> Array:
        """May overwrite x."""

    def tanh(self, x: Array) -> Array:
        """May overwrite x."""

    def apply(self, name: str, x: Array) -> Array:
        """The elementwise function that has this name in numpy."""

    def scatter_add(self, x: Array, indices: tuple[Array, ...], values: Array) -> Array:
        """A contiguous x with `values` added at `indices`, which broadcast to them and repeat. May overwrite x."""

    def cummax(self, x: Array) -> Array:
        """Along the first axis."""

    def count_reached(self, starts: Array, x: Array) -> Array:
        """For each of x, how many leading entries of the 1-d `starts` are at most it."""

    def pad(self, x: Array, batch: Axis, tokens: Axis) -> Array:
        """x, large enough for every step of loops over these axes."""

    def read(self, x: Array, block: Spans) -> Array:
        """An axis of size 1 broadcasts. What lies past an axis reads as 0."""

    def write(self, x: Array, block: Spans, value: Array) -> Array:
        """x with the block set to `value`, cast. May overwrite x."""

    def add(self, x: Array, block: Spans, value: Array) -> Array:
        """x with `value` added to the block, as far as that lies within x. May overwrite x."""

    def loop(self, axis: Axis, step: Callable[[Span, State], State], state: State, only: Array | None = None) -> State:
        """Folds `step` over the tiles in order, or over those for which the 1-d `only` is true."""
