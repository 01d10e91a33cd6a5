"""Turns a Call into the Spec that a user would write."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import attnhub
from attnhub_conformance.call import LAYOUT_ARRAYS, Call, Dropout, Key, Mask, Term
from attnhub_conformance.functions import FUNCTIONS

_OPERATORS: dict[str, Callable[..., Any]] = {"&": operator.and_, "|": operator.or_, "~": operator.invert}


def build_spec(call: Call, arrays: Mapping[str, Any]) -> attnhub.Spec:
    """`arrays` holds a framework's array for each name in `call.spec_arrays()`, and any page table."""
    given = {name: arrays[name] for name in LAYOUT_ARRAYS if name in arrays}
    layout: str | attnhub.Dense | attnhub.Packed | attnhub.Paged = call.layout
    if call.pages:
        layout = attnhub.Paged(arrays["page_table"], **given, order=call.pages.order)
    elif given:
        layout = attnhub.Packed(**given) if call.layout == "packed" else attnhub.Dense(call.layout, **given)
    scales = call.scales and {name: arrays.get(f"scales.{name}", x) for name, x in vars(call.scales).items()}
    return attnhub.Spec(
        layout=layout,
        mask=_build(call.mask, arrays, "mask"),
        align=call.align,
        q_offset=arrays.get("q_offset", call.q_offset),
        kv_offset=arrays.get("kv_offset", call.kv_offset),
        scale=call.scale,
        softcap=call.softcap,
        sinks=arrays.get("sinks"),
        score=_build(call.score, arrays, "score"),
        bias=arrays.get("bias"),
        dropout=attnhub.Dropout(call.dropout.rate, _seed(call.dropout, arrays)) if call.dropout else None,
        scales=attnhub.Scales(**scales) if scales else None,
        out_dtype=call.out_dtype,
        deterministic=call.deterministic,
    )


def _seed(dropout: Dropout, arrays: Mapping[str, Any]) -> Any:
    if isinstance(dropout.seed, Key):
        import jax

        return jax.random.key(dropout.seed.seed)
    return arrays.get("seed", dropout.seed)


def _build(node: Any, arrays: Mapping[str, Any], path: str) -> Any:
    if isinstance(node, str):
        return functools.partial(FUNCTIONS[node], attnhub.ops)
    if not isinstance(node, Term):
        return arrays.get(path, node)
    args = [_build(arg, arrays, f"{path}.{position}") for position, arg in enumerate(node.args)]
    module = attnhub.masks if isinstance(node, Mask) else attnhub.scores
    return (_OPERATORS.get(node.kind) or getattr(module, node.kind))(*args)
