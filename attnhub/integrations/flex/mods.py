"""Turns FlexAttention's functions into masks and scores, tracing each again only if what it captures has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnhub import masks, scores
from attnhub.dispatch.bounded import BoundedCache
from attnhub.integrations.flex.captures import Opaque, describe
from attnhub.integrations.flex.scalars import Recorder
from attnhub.masks import Mask
from attnhub.scores import Score
from attnhub.spec.record import Key, rebuild


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Template:
    """A mask or score without its arrays, so that a cache keeps no tensor alive. Hashing it is quick."""

    key: Key
    count: int

    def blank(self) -> Any:
        return rebuild(self.key, [None] * self.count)


_by_captures: BoundedCache[tuple[Template, tuple[int, ...]]] = BoundedCache(256)


def as_mask(mask_mod: Callable[..., Any]) -> Mask:
    """The mask of a FlexAttention `mask_mod`, to be combined with others in a Spec."""
    found, arrays = traced(mask_mod, False)
    mask: Mask = rebuild(found.key, arrays)
    return mask


def as_score(score_mod: Callable[..., Any]) -> Score:
    """The score of a FlexAttention `score_mod`."""
    found, arrays = traced(score_mod, True)
    score: Score = rebuild(found.key, arrays)
    return score


def traced(mod: Callable[..., Any], score: bool) -> tuple[Template, tuple[Tensor, ...]]:
    captures: list[Any] = [score]
    tensors: list[Tensor] = []
    try:
        describe(mod, captures, tensors)
    except Opaque:
        return _trace(mod, score)[:2]
    key = tuple(captures)
    if (known := _by_captures.get(key)) is not None:
        return known[0], tuple(map(tensors.__getitem__, known[1]))
    found, arrays, repeatable = _trace(mod, score)
    places = {id(tensor): n for n, tensor in enumerate(tensors)}
    if repeatable and all(id(array) in places for array in arrays):
        _by_captures.add(key, (found, tuple(places[id(array)] for array in arrays)))
    return found, arrays


def _trace(mod: Callable[..., Any], score: bool) -> tuple[Template, tuple[Tensor, ...], bool]:
    recorder = Recorder()
    record = (scores if score else masks).custom(recorder.adapt(mod))
    return Template(record.key, len(record.arrays)), record.arrays, recorder.repeatable
