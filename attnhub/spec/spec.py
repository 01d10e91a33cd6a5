"""The description of an attention call."""

from __future__ import annotations

from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import arguments
from attnhub.spec.dropout import Dropout
from attnhub.spec.layouts import ORDERS, Dense, Layout, Packed, Paged
from attnhub.spec.mask import Mask, Score
from attnhub.spec.record import Array, Field, Record, brief
from attnhub.spec.scales import Scales

MAX_ARRAYS = 32
_OUT_DTYPES = (*arguments.FLOAT_DTYPES, arguments.FP8)


class Spec(Record):
    """Everything about an attention call but q, k and v. Immutable, and a pytree of its arrays in torch and JAX.

    Args:
        layout: "bshd", "bhsd", a `Dense`, a `Packed` or a `Paged`.
        mask: which keys a query sees, from `attnhub.masks`.
        align: "start" gives query i the position i, "end" the position i + (key length - query length).
        q_offset: in place of `align`, the first query's position: an integer, or an array, 0-d or `[b]`.
        kv_offset: likewise the first key's.
        scale: multiplies q . k; 1 / sqrt(d) by default.
        softcap: scores become softcap * tanh(score / softcap). 0 means None.
        sinks: `[hq]` logits that join each row's softmax denominator.
        bias: floats added to the scores, `[sq, sk]` or of q's rank, that broadcast to `[b, hq, sq, sk]`.
        score: changes each score, ahead of the bias; from `attnhub.scores`.
        scales: a `Scales`, for quantised inputs or outputs.
        out_dtype: by default q's, or bfloat16 for an fp8 q. fp8 saturates.
        dropout: a `Dropout`.
        deterministic: the same bits on every run, gradients too.
    """

    __slots__ = ()
    layout = Field[Layout]()
    mask = Field[Mask | None]()
    align = Field[str | None]()
    q_offset = Field[int | Array | None]()
    kv_offset = Field[int | Array | None]()
    scale = Field[float | None]()
    softcap = Field[float | None]()
    sinks = Field[Array | None]()
    score = Field[Score | None]()
    bias = Field[Array | None]()
    scales = Field[Scales | None]()
    out_dtype = Field[str | None]()
    dropout = Field[Dropout | None]()
    deterministic = Field[bool]()

    def __init__(
        self,
        *,
        layout: Layout = "bshd",
        mask: Mask | None = None,
        align: str | None = None,
        q_offset: int | Array | None = None,
        kv_offset: int | Array | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        bias: Array | None = None,
        score: Score | None = None,
        scales: Scales | None = None,
        out_dtype: Any = None,
        dropout: Dropout | None = None,
        deterministic: bool = False,
    ) -> None:
        if not isinstance(layout, (Dense, Packed, Paged)) and not (type(layout) is str and layout in ORDERS):
            raise SpecError(f"layout must be 'bshd', 'bhsd', a Dense, a Packed or a Paged, got {brief(layout)}.")
        if mask is not None and not isinstance(mask, Mask):
            raise SpecError(f"mask must be built with attnhub.masks, such as masks.causal(), got {brief(mask)}.")
        if score is not None and not isinstance(score, Score):
            raise SpecError(f"score must be built with attnhub.scores, such as scores.custom(fn), got {brief(score)}.")
        if scales is not None and not isinstance(scales, Scales):
            raise SpecError(f"scales must be an attnhub.Scales, such as Scales(k=0.5, v=0.25), got {brief(scales)}.")
        if dropout is not None and not isinstance(dropout, Dropout):
            raise SpecError(f"dropout must be an attnhub.Dropout, such as Dropout(0.1, seed), got {brief(dropout)}.")
        if align is not None:
            align = arguments.choice("align", align, ("start", "end"))
            if q_offset is not None or kv_offset is not None:
                raise SpecError("q_offset and kv_offset stand in place of align: give align or the offsets, not both.")
        if softcap is not None and (softcap := arguments.finite("softcap", softcap)) < 0:
            raise SpecError(f"softcap must be positive, or 0 or None for no cap, got {softcap}.")
        if out_dtype is not None:
            out_dtype = arguments.choice("out_dtype", arguments.dtype_name(out_dtype), _OUT_DTYPES)
        if type(deterministic) is not bool:
            raise SpecError(f"deterministic must be True or False, got {brief(deterministic)}.")
        self._pack(
            layout,
            mask,
            align,
            None if q_offset is None else arguments.offset("q_offset", q_offset),
            None if kv_offset is None else arguments.offset("kv_offset", kv_offset),
            None if scale is None else arguments.finite("scale", scale),
            softcap or None,
            None if sinks is None else arguments.array("sinks", sinks),
            score,
            None if bias is None else arguments.array("bias", bias),
            None if scales is None or scales.key[1:] == (None,) * 4 else scales,
            out_dtype,
            dropout if dropout is not None and dropout.key[1] else None,
            deterministic,
        )
        if len(self.arrays) > MAX_ARRAYS:
            raise SpecError(f"spec holds {len(self.arrays)} arrays; the limit is {MAX_ARRAYS}.")

    def replace(self, **changes: Any) -> Spec:
        """A copy with some fields changed."""
        return Spec(**{**self.fields(), **changes})
