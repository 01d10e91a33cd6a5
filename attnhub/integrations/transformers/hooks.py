"""The functions that transformers calls: one for each model, one for each mask, and one for each layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from attnhub import Dropout, Packed, Spec, UnsupportedError, attention, masks
from attnhub.integrations.parts import both
from attnhub.integrations.transformers import documents
from attnhub.integrations.transformers.private import check_when_chosen, collecting_attentions, has_own_attention
from attnhub.integrations.transformers.symbols import Untranslatable
from attnhub.integrations.transformers.translation import Description, Translation
from attnhub.masks import Mask

_USE_ANOTHER = "Load the model with attn_implementation='eager'."
_REFUSED_KEYWORDS = {
    "indices": "picks its keys by sparse indices",
    "block_indices": "picks its keys by sparse block indices",
}
_READS_THE_MASK = (
    "This model uses its attention mask as a tensor, outside transformers' attention interface, and attnhub builds "
    f"no such tensor. {_USE_ANOTHER}"
)


@functools.cache
def register() -> None:
    AttentionInterface.register("attnhub", attend)
    AttentionMaskInterface.register("attnhub", describe_mask)
    check_when_chosen("attnhub", _refuse_own_attention)


def _refuse_own_attention(model: type) -> None:
    if has_own_attention(model):
        raise UnsupportedError(
            f"{model.__name__} computes attention by itself, outside transformers' attention interface, so attnhub "
            f"would never run. {_USE_ANOTHER} If it is one part of a model, pass a dict that names 'eager' for it."
        )


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class LazyMask:
    """Stands where a model expects its 4-d mask. It is no tensor, so a model that applies it by itself fails."""

    ndim = 4

    def __init__(self, description: Description, shape: tuple[int, int, int, int], fits_any_size: bool) -> None:
        self.description, self.shape, self.fits_any_size = description, shape, fits_any_size
        self._positions: Tensor | None = None
        self._mask = description.mask

    def with_documents(self, positions: Tensor | None) -> Mask | None:
        """The mask, and the documents that restarting positions tell of. The first layer finds them for all."""
        told, (b, _, sq, _) = self.description, self.shape
        if told.has_documents or not isinstance(positions, Tensor) or positions.shape not in ((b, sq), (1, sq)):
            return told.mask
        if positions is not self._positions:
            self._positions, self._mask = positions, both(told.mask, documents.by_positions(positions, told.keep))
        return self._mask

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(f"{_READS_THE_MASK} (It asked for .{name}.)")

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(_READS_THE_MASK)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __getitem__ = __invert__ = __lt__ = __gt__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__
    __torch_function__ = classmethod(_refuse)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> LazyMask:
    if isinstance(attention_mask, LazyMask):  # `generate` prepares a static cache's masks ahead
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        _refuse_tensor(attention_mask)
    try:
        told = Translation(q_length, kv_length, q_offset, kv_offset).describe(mask_function, attention_mask)
    except Untranslatable as error:
        raise UnsupportedError(f"attnhub cannot express this model's mask function: {error}. {_USE_ANOTHER}") from error
    if use_vmap:  # The model has added a function of its own, so equal ids may mean more than documents.
        told = told._replace(packable=False)
    return LazyMask(told, (batch_size, 1, q_length, kv_length), mask_function is bidirectional_mask_function)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes bhsd and returns bshd, with None in place of the weights."""
    _refuse_unsupported(type(module).__name__, keywords)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    sizes, bias = (q.shape[1], k.shape[1]), position_bias
    offsets, kv_offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    fields: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if dropout and module.training:
        fields["dropout"] = Dropout(dropout)
    mask: Mask | None = None
    if isinstance(attention_mask, LazyMask):
        if sizes != attention_mask.shape[2:] and not attention_mask.fits_any_size:
            raise UnsupportedError(
                f"The mask was made for (queries, keys) = {attention_mask.shape[2:]}, but {type(module).__name__} "
                f"has {sizes}. {_USE_ANOTHER}"
            )
        told = attention_mask.description
        square = sizes[0] == sizes[1] > 1
        # Without a mask this may be cross-attention, whose keys have offsets of their own.
        alike = told.within_document is not None or kv_offsets is None or kv_offsets is offsets
        if offsets is not None and square and alike and told.packable and q.shape[0] == 1 and bias is None:
            # Given as a layout, documents need no mask prepared, and tiles start where they do.
            spec = Spec(layout=Packed(offsets.to(q.device)), mask=told.within_document, **fields)
            return attention(spec, q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0), None
        by_positions = offsets is None and square and told.causal
        mask = attention_mask.with_documents(keywords.get("position_ids")) if by_positions else told.mask
        fields |= told.placement
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = masks.causal() if causal and sizes[0] > 1 else None
    elif attention_mask.ndim == 4 and attention_mask.dtype is torch.bool:
        mask = masks.array(attention_mask)
    elif attention_mask.ndim == 4 and attention_mask.is_floating_point():
        bias = attention_mask if bias is None else bias + attention_mask
    else:
        _refuse_tensor(attention_mask)
    if offsets is not None:
        mask = both(mask, documents.by_offsets(offsets, kv_offsets, q, k))
    spec = Spec(mask=mask, bias=bias, **fields)
    if spec.arrays:  # The layers of a model may lie on several devices.
        spec = spec.with_arrays([array.to(q.device) for array in spec.arrays])
    return attention(spec, q, k, v), None


def _refuse_unsupported(layer: str, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions") or collecting_attentions():
        raise UnsupportedError(f"output_attentions needs the attention weights, which are never stored. {_USE_ANOTHER}")
    for name, cause in _REFUSED_KEYWORDS.items():
        if keywords.get(name) is not None:
            raise UnsupportedError(f"{layer} {cause} ({name}), which attnhub cannot do. {_USE_ANOTHER}")


def _refuse_tensor(mask: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"attnhub cannot apply a {mask.dtype} attention mask of shape {list(mask.shape)}. If it is yours, pass a 2-d "
        f"padding mask, or a 4-d one of booleans or floats. If the model made it: {_USE_ANOTHER}"
    )
