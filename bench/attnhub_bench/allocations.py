"""The memory that a step needs beyond its inputs and results."""

from __future__ import annotations

import gc

import torch
from torch import Tensor
from torch.autograd.profiler import profile

from attnhub_bench import torch_private
from attnhub_bench.inputs import Step


class Unseen(Exception):
    """The allocator's record does not account for a step's results, so it tells nothing of the rest."""


def extra_bytes(step: Step, device: str) -> int:
    """The peak of torch's allocations during one step, less what the step returns."""
    collecting = gc.isenabled()
    gc.disable()  # Earlier steps' garbage, freed during this one, would offset what it allocates.
    try:
        peak, results = _on_gpu(step) if device == "cuda" else _on_cpu(step)
    finally:
        if collecting:
            gc.enable()
    returned = sum(result.nbytes for result in results)
    if peak < returned:
        raise Unseen(f"torch's allocator shows a peak of {peak} bytes, and the results alone take {returned}")
    return peak - returned


def _on_gpu(step: Step) -> tuple[int, tuple[Tensor, ...]]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step()
    return torch.cuda.max_memory_allocated() - before, results


def _on_cpu(step: Step) -> tuple[int, tuple[Tensor, ...]]:
    """A release counts only if this step made the allocation.

    torch remembers the size of a block that outlives a profile. A later profile reports that size when the address is
    freed, whatever it holds by then.
    """
    with profile(profile_memory=True, use_kineto=True) as profiled:
        results = step()
    live: dict[int, int] = {}
    held = peak = 0
    for address, size in torch_private.allocation_changes(profiled):
        held -= live.pop(address, 0)
        if size > 0:
            live[address], held = size, held + size
            peak = max(peak, held)
    if not all(result.untyped_storage().data_ptr() in live for result in results if result.nbytes):
        raise Unseen("the profiler did not record the allocation of every result")
    return peak, results
