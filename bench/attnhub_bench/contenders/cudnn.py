"""cuDNN's fused attention, as torch exposes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnhub_bench.cases import Case
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused, refuse_features
from attnhub_bench.contenders.layouts import on_bhsd, on_tokens
from attnhub_bench.contenders.sdpa import sdpa_arguments
from attnhub_bench.contenders.unpadding import on_unpadded
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.torch_private import cudnn_packed_attention


class Cudnn(Contender):
    needs_gpu = True
    compile_cost = 1

    def variants(self, case: Case) -> tuple[str, ...]:
        refuse_features(case, "softcap", "sinks", "alibi", "page")
        # These masks could only be given as dense arrays, which skip nothing.
        refuse_features(case, "window", "dilated", "selected", "prefix", "neighborhood", "compressed")
        return (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        cu_seqlens, longest, causal = inputs.cu_seqlens, max(inputs.lengths), inputs.case.causal
        if inputs.case.bias and inputs.dout is not None:
            raise Refused("torch's cuDNN kernel gives a bias no gradient")
        if (inputs.keep is not None or cu_seqlens is not None) and inputs.dout is not None and longest > inputs.case.d:
            # It ignores the longest length that it is given, and reads query.size(2), as for dense tensors.
            raise Refused("torch's packed cuDNN backward pass covers only as many tokens a sequence as the head size")
        packed = partial(cudnn_packed_attention, longest=longest, causal=causal)
        if inputs.keep is not None:
            yield on_unpadded(inputs, packed)
            return
        if cu_seqlens is not None:
            yield on_tokens(inputs, partial(packed, cu_seqlens=cu_seqlens))
            return
        try:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                yield on_bhsd(inputs, partial(scaled_dot_product_attention, **sdpa_arguments(inputs)))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
            raise Refused("torch does not offer cuDNN for these sizes") from error
