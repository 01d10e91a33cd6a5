"""The two functions that transformers calls: one for each mask of a forward pass, and one for each layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from attnhub import Dropout, Spec, UnsupportedError, attention, masks
from attnhub.integrations.transformers.private import collecting_attentions
from attnhub.integrations.transformers.translation import Translation, Untranslatable, both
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


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class LazyMask:
    """Stands where a model expects its 4-d mask. It is no tensor, so a model that applies it by itself fails."""

    ndim = 4

    def __init__(self, spec: Spec, shape: tuple[int, int, int, int], fits_any_size: bool) -> None:
        self.spec, self.shape, self.fits_any_size = spec, shape, fits_any_size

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
    **_: Any,
) -> LazyMask:
    if isinstance(attention_mask, LazyMask):  # `generate` prepares a static cache's masks ahead
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        _refuse_tensor(attention_mask)
    try:
        spec = Translation(q_length, kv_length, q_offset, kv_offset).spec(mask_function, attention_mask)
    except Untranslatable as error:
        raise UnsupportedError(f"attnhub cannot express this model's mask function: {error}. {_USE_ANOTHER}") from error
    return LazyMask(spec, (batch_size, 1, q_length, kv_length), mask_function is bidirectional_mask_function)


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
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    sizes, bias = (q.shape[1], k.shape[1]), position_bias
    if isinstance(attention_mask, LazyMask):
        if sizes != attention_mask.shape[2:] and not attention_mask.fits_any_size:
            raise UnsupportedError(
                f"The mask was made for (queries, keys) = {attention_mask.shape[2:]}, but {type(module).__name__} "
                f"has {sizes}. {_USE_ANOTHER}"
            )
        spec = attention_mask.spec.with_arrays(array.to(q.device) for array in attention_mask.spec.arrays)
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        spec = Spec(mask=masks.causal() if causal and sizes[0] > 1 else None)
    elif attention_mask.ndim == 4 and attention_mask.dtype is torch.bool:
        spec = Spec(mask=masks.array(attention_mask))
    elif attention_mask.ndim == 4 and attention_mask.is_floating_point():
        spec, bias = Spec(), attention_mask if bias is None else bias + attention_mask
    else:
        _refuse_tensor(attention_mask)
    changes: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "bias": bias}
    if dropout and module.training:
        changes["dropout"] = Dropout(dropout)
    if keywords.get("cu_seq_lens_q") is not None:
        changes["mask"] = both(spec.mask, _documents(keywords["cu_seq_lens_q"], keywords.get("cu_seq_lens_k"), q, k))
    return attention(spec.replace(**changes), q, k, v), None


def _documents(q_offsets: Tensor, kv_offsets: Tensor | None, q: Tensor, k: Tensor) -> Mask:
    """The offsets count tokens through the whole batch."""
    if q.shape[1] != k.shape[1]:
        raise UnsupportedError("attnhub cannot serve cu_seq_lens_q with cached keys. Pass use_cache=False.")
    tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
    sides = [q_offsets] if kv_offsets is None or kv_offsets is q_offsets else [q_offsets, kv_offsets]
    return masks.segments(*(torch.bucketize(tokens, x.to(q.device), out_int32=True, right=True) for x in sides))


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
