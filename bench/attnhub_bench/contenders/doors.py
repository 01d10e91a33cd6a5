"""attnhub's choice, through each of the other interfaces that users call from torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnhub
from attnhub.integrations import flash_attn, sdpa
from attnhub_bench.cases import PATTERNS, Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import Contender, Refused, refuse_features
from attnhub_bench.contenders.layouts import on_bhsd, on_tokens
from attnhub_bench.contenders.own import attend_with
from attnhub_bench.contenders.sdpa import Sdpa
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.models import load_transformers
from attnhub_bench.specs import arguments, make_spec, restored


class Door(Contender):
    own = True
    follows = True


class Compiled(Door):
    compile_cost = 3

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attnhub.attention(make_spec(inputs), q, k, v)

        try:
            yield restored(inputs, partial(torch.compile(attend, fullgraph=True), *arguments(inputs)))
        finally:
            torch.compiler.reset()


class Planned(Door):
    compile_cost = 1

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        yield attend_with(attnhub.plan(make_spec(inputs), *arguments(inputs)), inputs)


class Transformers(Door):
    """One layer's call. The mask is made ahead, as a model makes one for all its layers."""

    compile_cost = 2

    def require(self, case: Case) -> None:
        if importlib.util.find_spec("transformers") is None:
            raise Refused("pip install 'attnhub[transformers]'", "not installed")
        refuse_features(case, "alibi", "cached", "scaled", *PATTERNS)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        transformers, case, layer = load_transformers(), inputs.case, torch.nn.Module()
        mask = transformers.AttentionMaskInterface()["attnhub"](
            batch_size=case.b,
            q_length=case.sq,
            kv_length=case.sk,
            q_offset=max(case.sk - case.sq, 0),
            mask_function=_mask_function(inputs),
            attention_mask=inputs.keep,
        )
        lengths = inputs.lengths if case.ragged else [case.sq]
        attend = partial(
            transformers.AttentionInterface()["attnhub"],
            scaling=case.d**-0.5,
            softcap=case.softcap or None,
            s_aux=inputs.sinks,
            position_bias=inputs.bias,
            position_ids=torch.cat([torch.arange(length) for length in lengths])[None].to(inputs.q.device),
            **({"cu_seq_lens_q": inputs.cu_seqlens, "cu_seq_lens_k": inputs.cu_seqlens} if case.packed else {}),
        )
        yield on_bhsd(inputs, lambda q, k, v: attend(layer, q, k, v, mask)[0], gives_bshd=True)


def _mask_function(inputs: Inputs) -> Any:
    """What transformers composes. A decoder finds a row's documents from its positions, and an encoder does not."""
    from transformers import masking_utils as parts

    case = inputs.case
    if not case.causal:
        return parts.bidirectional_mask_function
    if case.mask == "window":
        return parts.sliding_window_causal_mask_function(case.window + 1)
    if inputs.segment_ids is None:
        return parts.causal_mask_function
    return parts.and_masks(parts.causal_mask_function, parts.packed_sequence_mask_function(inputs.segment_ids[None]))


class SdpaDropIn(Door, Sdpa):
    """Takes the cases that torch's function does, with a boolean mask where no flag will do."""

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        case, keep, mask = inputs.case, mods.row_mask(inputs), inputs.bias
        causal = case.mask == "causal" and not case.packed
        if causal and case.sq != case.sk:
            from torch.nn.attention.bias import causal_lower_right

            causal, mask = False, causal_lower_right(case.sq, case.sk)
        elif keep is not None and not causal:
            mask = mods.evaluate(keep, inputs, 0, case.sq)
        function, grouped = sdpa.scaled_dot_product_attention, case.hq != case.hk
        yield on_bhsd(inputs, lambda q, k, v: function(q, k, v, mask, is_causal=causal, enable_gqa=grouped))


class FlexDropIn(Door):
    """Takes the functions that FlexAttention is given."""

    compile_cost = 1

    def require(self, case: Case) -> None:
        refuse_features(case, "sinks", "cached", "scaled")

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        from attnhub.integrations.flex import flex_attention  # It loads Dynamo.

        case, score, fixed = inputs.case, mods.score_mod(inputs), mods.row_mask(inputs)
        changing, grouped = case.changing, case.hq != case.hk

        def kernel(q: Tensor, k: Tensor, v: Tensor) -> Any:
            keep = mods.row_mask(inputs) if changing else fixed
            return flex_attention(q, k, v, score, enable_gqa=grouped, mask_mod=keep)

        yield on_bhsd(inputs, kernel)


class FlashDropIn(Door):
    def require(self, case: Case) -> None:
        refuse_features(case, "bias", "padded", *PATTERNS)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        case, offsets, used, table = inputs.case, inputs.cu_seqlens, inputs.kv_lengths, inputs.page_table
        function: Any = flash_attn.flash_attn_func
        if offsets is not None and case.mixed:
            function = partial(
                flash_attn.flash_attn_varlen_func, cu_seqlens_q=offsets, seqused_k=used, page_table=table
            )
        elif offsets is not None:
            function = partial(flash_attn.flash_attn_varlen_func, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        elif case.cached:
            function = partial(flash_attn.flash_attn_with_kvcache, cache_seqlens=used, page_table=table)
        kernel = partial(
            function,
            causal=case.causal,
            window_size=(case.window if case.mask == "window" else -1, -1),
            softcap=case.softcap,
            alibi_slopes=inputs.slopes,
            learnable_sink=inputs.sinks,
            q_descale=inputs.q_scale,
            k_descale=inputs.k_scale,
            v_descale=inputs.v_scale,
        )
        yield on_tokens(inputs, kernel)


DOORS: dict[str, Contender] = {
    door.name: door
    for door in (
        Compiled("via:compile"),
        Planned("via:plan"),
        Transformers("via:transformers"),
        SdpaDropIn("via:sdpa"),
        FlexDropIn("via:flex"),
        FlashDropIn("via:flash"),
    )
}
