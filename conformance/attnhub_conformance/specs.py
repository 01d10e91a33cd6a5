"""Turns a Call into the Spec that a user would write."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import attnhub
from attnhub_conformance.call import LAYOUT_ARRAYS, Call, Mask

_OPERATORS: dict[str, Callable[..., Any]] = {"&": operator.and_, "|": operator.or_, "~": operator.invert}


def build_spec(call: Call, arrays: Mapping[str, Any]) -> attnhub.Spec:
    """`arrays` holds a framework's array for each name in `call.spec_arrays()`."""
    given = {name: arrays[name] for name in LAYOUT_ARRAYS if name in arrays}
    layout: str | attnhub.Dense | attnhub.Packed = call.layout
    if given:
        layout = attnhub.Packed(**given) if call.layout == "packed" else attnhub.Dense(call.layout, **given)
    return attnhub.Spec(
        layout=layout,
        mask=None if call.mask is None else _build_mask(call.mask, arrays, "mask"),
        align=call.align,
        q_offset=arrays.get("q_offset", call.q_offset),
        kv_offset=arrays.get("kv_offset", call.kv_offset),
        scale=call.scale,
        softcap=call.softcap,
        sinks=arrays.get("sinks"),
        out_dtype=call.out_dtype,
        deterministic=call.deterministic,
    )


def _build_mask(node: Any, arrays: Mapping[str, Any], path: str) -> Any:
    if not isinstance(node, Mask):
        return arrays.get(path, node)
    args = [_build_mask(arg, arrays, f"{path}.{position}") for position, arg in enumerate(node.args)]
    return (_OPERATORS.get(node.kind) or getattr(attnhub.masks, node.kind))(*args)
