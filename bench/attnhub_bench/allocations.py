"""The memory that a step needs beyond its inputs and results."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor
from torch.autograd.profiler import profile

from attnhub_bench import torch_private
from attnhub_bench.inputs import Step


def extra_bytes(step: Step, device: str) -> int:
    """The peak of torch's allocations during one step, less what the step returns."""
    results: tuple[Tensor, ...]
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = step()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with profile(profile_memory=True, use_kineto=True) as profiled:
            results = step()
        peak = max(accumulate(torch_private.allocation_changes(profiled), initial=0))
    return max(peak - sum(result.nbytes for result in results), 0)
