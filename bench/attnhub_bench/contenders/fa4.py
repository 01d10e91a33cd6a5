"""FlashAttention-4 (`pip install flash-attn-4`), with mask and score functions where it has no option."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

from attnhub_bench.cases import Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused
from attnhub_bench.contenders.layouts import on_tokens
from attnhub_bench.inputs import Attend, Inputs

SPARSE_MASKS = ("prefix", "neighborhood", "compressed")
BLOCK = 128
UNPACKED_HEADS = "unpacked-heads"


class FlashAttention4(Contender):
    needs_gpu = True
    compile_cost = 4

    def variants(self, case: Case) -> tuple[str, ...]:
        try:
            metadata.version("flash-attn-4")
        except metadata.PackageNotFoundError:
            raise Refused("pip install flash-attn-4", "not installed") from None
        if case.alibi and not case.causal:
            raise Refused("its alibi function here assumes a causal mask")
        # Without key splits on Hopper, unpacked heads are the only way for a small decode batch to fill more SMs.
        if case.hq != case.hk and (case.mask in SPARSE_MASKS or (case.sq < case.sk and case.b == 1)):
            return DEFAULT_VARIANT, UNPACKED_HEADS
        return (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        fa4, case, longest = import_module("flash_attn.cute"), inputs.case, max(inputs.lengths)
        options: dict[str, Any] = {
            "causal": case.causal,
            "window_size": (case.window, 0) if case.mask == "window" else (None, None),
            "softcap": case.softcap,
            "learnable_sink": inputs.sinks,
            "pack_gqa": False if variant == UNPACKED_HEADS else None,
            "num_splits": 0 if case.sq < case.sk else 1,  # 0 lets it choose
        }
        if case.alibi:
            options |= _alibi(case.hq, case.sk - case.sq)
        if case.mask in SPARSE_MASKS:
            options |= _block_sparse(inputs)
        if case.ragged:
            options |= {"cu_seqlens_q": inputs.cu_seqlens, "cu_seqlens_k": inputs.cu_seqlens}
            options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        if case.page:
            options |= {"page_table": inputs.page_table, "seqused_k": inputs.kv_lengths, "max_seqlen_k": longest}
        function = fa4.flash_attn_varlen_func if case.ragged or case.page else fa4.flash_attn_func
        yield on_tokens(inputs, lambda q, k, v: function(q, k, v, **options)[0])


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
    case, lists = inputs.case, import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch

    def mask(b: Any, h: Any, i: Any, j: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        keep = mods.position_mask(case)  # made here: kernels are cached by the repr of this function's closure
        assert keep is not None
        return keep(b, h, i, j)

    partial, full = mods.classify_blocks(mods.position_mask(case), inputs, BLOCK, BLOCK)
    by_query, by_key = (
        lists(*mods.block_list(some), *mods.block_list(every), block_size=(BLOCK, BLOCK))
        for some, every in ((partial, full), (partial.mT, full.mT))
    )
    return {"mask_mod": mask, "block_sparse_tensors": by_query, "block_sparse_tensors_bwd": by_key}
