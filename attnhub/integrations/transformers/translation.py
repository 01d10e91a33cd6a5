"""Turns a transformers mask function into a Spec, by matching the tree of what it computes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnhub import masks
from attnhub.integrations.parts import both, window
from attnhub.integrations.transformers.symbols import Untranslatable, tree_of
from attnhub.masks import Mask
from attnhub.spec.windows import as_window


class Description(NamedTuple):
    """One of a forward pass's masks."""

    mask: Mask | None
    placement: dict[str, Any]  # a Spec's `align` or offsets
    keep: Tensor | None  # false for the keys that are padding
    causal: bool
    has_documents: bool
    within_document: Mask | None  # the mask less its documents and padding
    packable: bool  # whether that is all, given where the documents start, and reads only distances


class Translation:
    """The mask over `sq` queries and `sk` keys whose first positions are the two offsets."""

    def __init__(self, sq: int, sk: int, q_offset: int | Tensor, kv_offset: int) -> None:
        self._sq, self._sk, self._q_offset, self._kv_offset = sq, sk, q_offset, kv_offset
        self._origin: Tensor | None = None  # where each sequence's first chunk starts

    def describe(self, function: Callable[..., Any], keep: Tensor | None) -> Description:
        """`keep` is `[b, positions]`, and false for padding."""
        terms = _conjuncts(tree_of(function))
        has_documents = any(map(_is_documents, terms))
        if terms[0] == ("true",) and _is_documents(terms[-1]):  # as and_masks(mask, documents) gives
            with contextlib.suppress(_ReadsAnIndex):
                terms = [_by_index(term) for term in terms]
        mask = windows = None
        causal, only_distances = False, True
        for term in terms:
            part = self._mask(term)
            mask = both(mask, part)
            causal = causal or (term[0] == "<=" and term[1][0] == "kv")
            if not _is_documents(term):
                windows, only_distances = both(windows, part), only_distances and term[0] not in ("==", "|")
        keep = self._padding(keep)
        return Description(
            both(_joined(mask), None if keep is None else masks.key_padding(keep)),
            {} if mask is None else self._placement(),
            keep,
            causal,
            has_documents,
            _joined(windows),
            only_distances and keep is None and (causal or not has_documents),
        )

    def _mask(self, tree: Any) -> Mask | None:
        """None keeps every key."""
        match tree:
            case ["true"] | [">=", ["q"], int(0)]:
                return None
            case ["&", left, right]:
                return both(self._mask(left), self._mask(right))
            case ["|", ["false"], right]:
                return self._mask(right)
            case ["|", left, right]:
                first, second = self._mask(left), self._mask(right)
                return None if first is None or second is None else first | second
            case ["<=", ["kv"], ["q"]]:
                return self._window(None, 0)
            case [">", ["kv"], ["-", ["q"], int(size)]]:
                # Qwen2-MoE builds a window of size 0 for the sliding layers that it does not have.
                return self._window(size - 1, None) if size > 0 else ~masks.window(None, -size)
            case ["<=" | "<" as op, ["abs", ["-", ["q"], ["kv"]]], int(reach)] if reach > 0:
                return self._window(*[reach if op == "<=" else reach - 1] * 2)
            case ["==", ["[]", ids, ["b"], ["q"]], ["[]", kv_ids, ["b"], ["kv"]]]:
                return self._equal(ids, kv_ids)
            case [
                "==",
                ["//", ["-", ["kv"], ["[]", origin, ["b"]]], int(size)],
                ["//", ["-", ["q"], ["[]", q_origin, ["b"]]], int(q_size)],
            ] if origin is q_origin and size == q_size and self._origin is None:
                self._origin = origin
                return masks.chunks(size)
            case [
                "==",
                ["//", ["-", ["[]", positions, ["b"], ["kv"]], ["[]", origin, ["b"]]], int(size)],
                ["//", ["-", ["[]", q_positions, ["b"], ["q"]], ["[]", q_origin, ["b"]]], int(q_size)],
            ] if positions is q_positions and origin is q_origin and size == q_size:
                chunks = (positions - origin[:, None]) // size
                return self._equal(chunks, chunks)
        raise Untranslatable("it is not made of causal, window, chunk and document masks")

    def _equal(self, ids: Tensor, kv_ids: Tensor) -> Mask:
        if ids is kv_ids and ids.shape[1] == self._sq == self._sk:  # One array for both sides prepares faster.
            return masks.segments(ids.long())
        queries = torch.arange(self._sq, device=ids.device) + self._q_offset
        return masks.segments(ids[:, queries].long(), self._keys(kv_ids).long())

    def _window(self, left: int | None, right: int | None) -> Mask | None:
        """Drops a side that hides nothing, so that a decoding step or a short prompt suits more backends."""
        if isinstance(self._q_offset, int):
            first = self._q_offset - self._kv_offset
            left = None if left is None or left >= first + self._sq - 1 else left
            right = None if right is None or first + right >= self._sk - 1 else right
        return window(left, right)

    def _placement(self) -> dict[str, Any]:
        """Only chunks read a position by itself. The other masks read the distance between two."""
        if self._origin is not None:
            return {"q_offset": self._q_offset - self._origin, "kv_offset": self._kv_offset - self._origin}
        # The subtraction also copies a static cache's counter, which moves on before attention runs.
        first = self._q_offset - self._kv_offset
        if isinstance(first, int) and first in (0, self._sk - self._sq):
            return {"align": "start" if first == 0 else "end"}
        return {"q_offset": first}

    def _padding(self, keep: Tensor | None) -> Tensor | None:
        if keep is None:
            return None
        keep = self._keys(torch.nn.functional.pad(keep, (0, max(self._kv_offset + self._sk - keep.shape[1], 0))))
        return None if keep.is_cpu and not is_tracing(keep) and keep.all() else keep  # Asking would stall a GPU.

    def _keys(self, by_position: Tensor) -> Tensor:
        return by_position[:, self._kv_offset : self._kv_offset + self._sk]


def _joined(mask: Mask | None) -> Mask | None:
    """transformers gives a window's sides one by one. As one mask they share the kernels of other callers."""
    sides = None if mask is None else as_window(mask)
    return mask if sides is None else window(*sides)


def _conjuncts(tree: Any) -> list[Any]:
    if not isinstance(tree, tuple):
        raise Untranslatable("it joins a mask with a constant")
    return [*_conjuncts(tree[1]), *_conjuncts(tree[2])] if tree[0] == "&" else [tree]


def _is_documents(tree: Any) -> bool:
    return bool(tree[0] == "==" and isinstance(tree[1], tuple) and tree[1][0] == "[]")


class _ReadsAnIndex(Exception):
    """The mask is not one that transformers has moved onto `position_ids`."""


def _by_index(tree: Any) -> Any:
    """Later releases of transformers evaluate a packed row's whole mask on `position_ids[b, index]`.

    Within a document those rise by 1, so the indices have the same distances. `==` reads more than a distance.
    """
    match tree:
        case ["[]", _, ["b"], ["q" | "kv"] as index]:
            return index
        case ["q" | "kv"]:
            raise _ReadsAnIndex
        case [op, *args] if op != "==":
            return op, *map(_by_index, args)
    return tree
