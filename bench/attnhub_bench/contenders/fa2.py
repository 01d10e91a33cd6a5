"""FlashAttention-2, as built into torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch.nn.functional import pad

from attnhub_bench.cases import Case
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, refuse_features
from attnhub_bench.contenders.layouts import on_residues, on_tokens
from attnhub_bench.contenders.unpadding import on_unpadded
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.torch_private import flash_attention


class FlashAttention2(Contender):
    needs_gpu = True

    def variants(self, case: Case) -> tuple[str, ...]:
        refuse_features(case, "softcap", "sinks", "alibi", "bias", "cached", "scaled")
        refuse_features(case, "selected", "prefix", "neighborhood", "compressed")
        return (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        case, longest = inputs.case, max(inputs.lengths)
        kernel = partial(
            flash_attention,
            cu_seqlens=inputs.cu_seqlens,
            sq=longest if case.lengths else case.sq // case.dilation,
            sk=longest // case.dilation,
            causal=case.causal,
            window=case.window // case.dilation if case.mask in ("window", "dilated") else None,
        )
        if case.mask == "padded":
            yield on_unpadded(inputs, kernel)
        elif case.mask == "dilated":
            yield on_residues(inputs, kernel)
        elif case.dv < case.d:  # it takes one head size, so models pad v
            yield on_tokens(inputs, lambda q, k, v: kernel(q, k, pad(v, (0, case.d - case.dv)))[..., : case.dv])
        else:
            yield on_tokens(inputs, kernel)
