"""What the two methods ask of a framework, and what it asks of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from attnhub.errors import SpecError
from attnhub.spec.record import Array

Arrival = Callable[[], Any]  # waits for a transfer that is under way, and gives what it brings
Turn = Any  # an integer, which in JAX may be traced
T = TypeVar("T")
Option = TypeVar("Option", bound=Hashable)


class Method(Protocol):
    """Both passes, outside autograd. `inputs` are q, k, v and the spec's arrays, of which sinks are the last."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, Array | None, list[Array]]:
        """out, lse, and what the backward pass needs."""

    def backward(self, saved: Sequence[Array], dout: Array, dlse: Array | None) -> tuple[Array, Array, Array, Any]:
        """dq, dk, dv, and this rank's part of dsinks or None."""


class Ranks(Protocol):
    """In JAX all ranks run one program, so code never sees its rank: it gives a value or an option for each."""

    size: int
    xp: Any

    def inputs(self, q: Array, k: Array, v: Array) -> Sequence[Array]:
        """As attention would read them."""

    def repeat(self, turns: int, function: Callable[[Turn, T], T], state: T) -> T:
        """Folds `function` over the turns. Past one, it must keep the state's shapes and dtypes."""

    def own(self, values: Sequence[int], turn: Turn = 0) -> int | Array:
        """This rank's, of values that count turns and then ranks."""

    def select(self, options: Sequence[Option], turn: Turn, function: Callable[[Option, T], T], state: T) -> T:
        """`function(this rank's option, state)`, whose shapes and dtypes may not depend on the option."""

    def narrow(self, x: Array, start: int | Array, size: int) -> Array:
        """A stretch of the last axis."""

    def pass_on(self, arrays: Sequence[Array], hops: int) -> Arrival:
        """Starts sending to the rank that is `hops` further round, and receiving from the one as far back."""

    def exchange(self, x: Array, split: int, join: int) -> Arrival:
        """Starts sending part r of axis `split` to rank r. What arrives is joined along `join`."""

    def together(self, arrays: T) -> T:
        """Nothing that reads one of these starts before all are computed."""

    def differentiable(self, method: Method, inputs: Sequence[Array], sinks: bool) -> tuple[Array, Array | None]:
        """out and lse, with the method's backward pass for their gradient."""


def refuse_mask_gradients(wanted: Sequence[bool], sinks: bool) -> None:
    """`wanted` says which of a method's inputs are differentiated."""
    if any(wanted[3 : len(wanted) - sinks]):
        raise SpecError("A mask's array has no gradient. Detach it, or stop its gradient.")
