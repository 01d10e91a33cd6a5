"""Turns FlexAttention's functions into masks and scores, running each again only if what it captures has changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch.bounded import BoundedCache
from attnhub.integrations.flex.captures import Opaque, describe
from attnhub.integrations.flex.scalars import Recorder
from attnhub.spec.mask import Mask, Score, Term
from attnhub.spec.record import Key, rebuild

# Each key comes with the places of its arrays among the captured tensors, so that no tensor is kept alive.
_by_captures: BoundedCache[tuple[Key, tuple[int, ...]]] = BoundedCache(256)


def as_mask(mask_mod: Callable[..., Any]) -> Mask:
    """The mask of a FlexAttention `mask_mod`, to be combined with others in a Spec."""
    mask: Mask = rebuild(*key_and_arrays(mask_mod, False))
    return mask


def as_score(score_mod: Callable[..., Any]) -> Score:
    """The score of a FlexAttention `score_mod`."""
    score: Score = rebuild(*key_and_arrays(score_mod, True))
    return score


def key_and_arrays(mod: Callable[..., Any], score: bool) -> tuple[Key, tuple[Tensor, ...]]:
    if is_dynamo_compiling():
        return _run(mod, score)[:2]
    captures: list[Any] = [score]
    tensors: list[Tensor] = []
    try:
        describe(mod, captures, tensors)
    except Opaque:
        return _run(mod, score)[:2]
    if (known := _by_captures.get(described := tuple(captures))) is not None:
        return known[0], tuple(map(tensors.__getitem__, known[1]))
    key, arrays, repeatable = _run(mod, score)
    places = {id(tensor): n for n, tensor in enumerate(tensors)}
    if repeatable and all(id(array) in places for array in arrays):
        _by_captures.add(described, (key, tuple(places[id(array)] for array in arrays)))
    return key, arrays


def _run(mod: Callable[..., Any], score: bool) -> tuple[Key, tuple[Tensor, ...], bool]:
    recorder = Recorder()
    noted = recorder.note(mod, score)
    record = Score("custom", *noted) if score else Mask(Term("custom", *noted))
    return record.key, record.arrays, recorder.repeatable
