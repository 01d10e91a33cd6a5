"""Masks and scores as values: named terms, which for a mask are joined by `&`, `|` and `~`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from attnhub.errors import SpecError
from attnhub.spec.expr import MAX_NODES
from attnhub.spec.record import Array, Record, brief, is_array, rebuild

if TYPE_CHECKING:
    from attnhub.spec.picture import Picture

_T = TypeVar("_T")


class Term(Record):
    """One mask or score: its name, then its arguments."""

    __slots__ = ()

    def __init__(self, name: str, *args: Any) -> None:
        self._pack(name, *args)

    def __repr__(self) -> str:
        name, *args = self.values()
        shown = [arg for arg in args if is_array(arg)] if name == "custom" else args
        return f"{name}({', '.join(map(brief, shown))})"


class Score(Term):
    """Changes each score. Build one with the functions of `attnhub.scores`."""

    __slots__ = ()


class Mask(Record):
    """Which keys a query sees. Build one with the functions of `attnhub.masks`.

    The terms and operators are kept in postfix order, so that combining masks is joining tuples, at any depth.
    """

    __slots__ = ()

    def __init__(self, term: Term) -> None:
        self._pack(term)

    def __and__(self, other: Mask) -> Mask:
        return self._join("&", other)

    def __or__(self, other: Mask) -> Mask:
        return self._join("|", other)

    __rand__, __ror__ = __and__, __or__  # reached only by what is no mask, to be told so

    def __invert__(self) -> Mask:
        return _checked((*self.key, "~"), self.arrays)

    def __bool__(self) -> NoReturn:
        raise SpecError(
            "A mask has no truth value. Use & for `and`, | for `or`, ~ for `not`, and `is None` in an `if`."
        )

    def _join(self, operator: str, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            raise SpecError(f"{operator} joins two masks from attnhub.masks, got {brief(other)}.")
        return _checked((*self.key, *other.key[1:], operator), self.arrays + other.arrays)

    def show(
        self,
        sq: int,
        sk: int,
        *,
        align: str | None = None,
        q_offset: int | Array | None = None,
        kv_offset: int | Array | None = None,
        b: int = 0,
        h: int = 0,
        hq: int | None = None,
    ) -> Picture:
        """Sequence b and head h of the mask: text when printed, and an image in a notebook.

        `align` and the offsets are a Spec's. `hq` is needed only for h to count query heads where the mask's arrays
        count key heads. The arrays are copied to the host.
        """
        from attnhub.spec.show import show  # It checks a whole Spec, and those hold masks.

        return show(self, sq, sk, b, h, hq, align=align, q_offset=q_offset, kv_offset=kv_offset)

    def fold(self, term: Callable[[Term], _T], operators: dict[str, Callable[..., _T]]) -> _T:
        """Evaluates the mask, given the meaning of a term and of "&", "|" and "~"."""
        stack: list[_T] = []
        for item in self.values():
            if isinstance(item, Term):
                stack.append(term(item))
            else:
                count = 1 if item == "~" else 2
                stack[-count:] = [operators[item](*stack[-count:])]
        return stack[0]

    def __repr__(self) -> str:
        return self.fold(repr, {"&": "({} & {})".format, "|": "({} | {})".format, "~": "~{}".format})


def _checked(key: tuple[Any, ...], arrays: tuple[Any, ...]) -> Mask:
    if len(key) > MAX_NODES:
        raise SpecError(f"mask has more than {MAX_NODES} terms and operators, the limit for one spec.")
    mask: Mask = rebuild(key, arrays)
    return mask
