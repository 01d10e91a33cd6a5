"""cuDNN's fused attention, as torch exposes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel

from attnhub_bench.cases import PATTERNS, Case
from attnhub_bench.contenders.base import Refused, refuse_features
from attnhub_bench.contenders.sdpa import Sdpa
from attnhub_bench.inputs import Attend, Inputs


class Cudnn(Sdpa):
    needs_gpu = True
    compile_cost = 1

    def require(self, case: Case) -> None:
        # These masks could only be given as dense arrays, which skip nothing.
        refuse_features(case, "window", *PATTERNS)
        if case.ragged or case.mask == "padded":
            raise Refused("torch 2.11 builds cuDNN's graph for packed sequences anew in every call")
        super().require(case)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        if inputs.case.bias and inputs.dout is not None:
            raise Refused("torch's cuDNN kernel gives a bias no gradient")
        try:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), super().prepare(inputs, variant) as attend:
                yield attend
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
            raise Refused("torch does not offer cuDNN for these sizes") from error
