"""FlashAttention-2, as built into torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch.nn.functional import pad

from attnhub_bench.cases import Case
from attnhub_bench.contenders.base import Contender, Refused, refuse_features
from attnhub_bench.contenders.layouts import has_residues, on_residues, on_tokens
from attnhub_bench.contenders.unpadding import on_unpadded
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.torch_private import flash_attention


class FlashAttention2(Contender):
    needs_gpu = True

    def require(self, case: Case) -> None:
        refuse_features(case, "softcap", "sinks", "alibi", "bias", "cached", "scaled")
        refuse_features(case, "selected", "prefix", "neighborhood", "compressed")
        if case.dtype == "float32" or case.d > 256 or case.dv > case.d:
            raise Refused("takes 16-bit heads up to 256, and none larger for v than for k")
        if case.dv < case.d and case.mask in ("padded", "dilated"):
            raise Refused("is not given a smaller head for v under this mask")
        if case.mask == "dilated" and not has_residues(case):
            raise Refused("cannot view this dilated window as a plain one")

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
