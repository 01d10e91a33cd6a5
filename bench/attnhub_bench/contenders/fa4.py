"""FlashAttention-4 (`pip install flash-attn-4`), with mask and score functions where it has no option."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from attnhub_bench.cases import PATTERNS, Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused, refuse_features
from attnhub_bench.contenders.blocks import block_lists, classify_blocks, compiled_lists
from attnhub_bench.contenders.layouts import has_residues, on_residues, on_tokens
from attnhub_bench.contenders.unpadding import on_unpadded
from attnhub_bench.inputs import Attend, Inputs

BLOCK = 128
UNPACKED_HEADS = "unpacked-heads"
RESIDUES = "residues"  # a dilated window as a plain one


class FlashAttention4(Contender):
    needs_gpu = True
    compile_cost = 4

    def require(self, case: Case) -> None:
        try:
            metadata.version("flash-attn-4")
        except metadata.PackageNotFoundError:
            raise Refused("pip install flash-attn-4", "not installed") from None
        refuse_features(case, "bias")  # a score function could add it, but not give its gradient
        if case.scaled or case.dtype == "float32" or case.d > 256:
            raise Refused("on Hopper it takes only 16-bit heads up to 256")
        if case.alibi and not case.causal:
            raise Refused("its alibi function here assumes a causal mask")

    def variants(self, case: Case) -> tuple[str, ...]:
        if case.mask == "dilated" and has_residues(case):
            return DEFAULT_VARIANT, RESIDUES
        # Without key splits on Hopper, unpacked heads are the only way for a small decode batch to fill more SMs.
        if case.hq != case.hk and (case.mask in PATTERNS or (case.sq < case.sk and case.b == 1)):
            return DEFAULT_VARIANT, UNPACKED_HEADS
        return (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        fa4, case, longest = import_module("flash_attn.cute"), inputs.case, max(inputs.lengths)
        sparse, windowed = (
            case.mask in PATTERNS and variant != RESIDUES,
            case.mask == "window" or variant == RESIDUES,
        )
        options: dict[str, Any] = {
            "causal": case.causal and not sparse,
            "window_size": (case.window // case.dilation, 0) if windowed else (None, None),
            "softcap": case.softcap,
            "learnable_sink": inputs.sinks,
            "pack_gqa": False if variant == UNPACKED_HEADS else None,
            "num_splits": 0 if case.sq < case.sk else 1,  # 0 lets it choose
        }
        if case.alibi:
            options |= _alibi(case.hq, case.sk - case.sq)
        if sparse and not case.changing:
            options |= _block_sparse(inputs)
        if case.cached:
            options |= {"page_table": inputs.page_table, "seqused_k": inputs.kv_lengths, "max_seqlen_k": longest}
        if case.mixed:
            options |= {"cu_seqlens_q": inputs.cu_seqlens, "max_seqlen_q": max(case.query_lengths())}
        function = fa4.flash_attn_varlen_func if case.lengths else fa4.flash_attn_func
        selection = _selection(inputs) if case.mask == "selected" else dict

        def kernel(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = inputs.cu_seqlens) -> Any:
            if cu_seqlens is None or case.mixed:
                return function(q, k, v, **options, **selection())[0]
            offsets = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
            return function(q, k, v, **options, **offsets, max_seqlen_q=longest, max_seqlen_k=longest)[0]

        layout = on_unpadded if case.mask == "padded" else on_residues if variant == RESIDUES else on_tokens
        yield layout(inputs, kernel)


def _alibi(heads: int, shift: int) -> dict[str, Any]:
    """A score function and its gradient. Their arguments from `q_idx` on are passed by name."""
    cutlass, cute = import_module("cutlass"), import_module("cutlass.cute")

    def score(s: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        slope = cute.math.exp2((h + 1).to(cutlass.Float32) * (-8 / heads), fastmath=True)
        return s + slope * (kv_idx - q_idx - shift).to(cutlass.Float32)

    def score_gradient(ds: Any, *_: Any, **__: Any) -> Any:
        return ds

    return {"score_mod": score, "score_mod_bwd": score_gradient}


def _block_sparse(inputs: Inputs) -> dict[str, Any]:
    case = inputs.case

    def mask(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        keep = mods.position_mask(case)  # made here: kernels are cached by the repr of this function's closure
        assert keep is not None
        return keep(b, h, i, j)

    blocks = classify_blocks(mods.position_mask(case), inputs, BLOCK, BLOCK)
    return _sparse_options(mask, block_lists(*blocks, train=True))


def _selection(inputs: Inputs) -> Callable[[], dict[str, Any]]:
    """Builds a step's options for a selected case."""
    group, block = inputs.case.hq // inputs.case.hk, inputs.case.block
    build = compiled_lists(inputs, BLOCK, BLOCK)

    def mask(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        listed = aux_tensors[0][b[0], h[0] // group, i[0], j[0] // block]
        as_vector = import_module("flash_attn.cute.utils").scalar_to_ssa
        return (j <= i) & as_vector(listed != 0, import_module("cutlass").Boolean)

    def options() -> dict[str, Any]:
        table, lists = build()
        return _sparse_options(mask, lists) | {"aux_tensors": [table.view(torch.uint8)]}

    return options


def _sparse_options(mask: Callable[..., Any], lists: list[Tensor]) -> dict[str, Any]:
    tensors = import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    by_query, by_key = (tensors(*side, block_size=(BLOCK, BLOCK)) if side else None for side in (lists[:4], lists[4:]))
    return {"mask_mod": mask, "block_sparse_tensors": by_query, "block_sparse_tensors_bwd": by_key}
