"""Every configuration of the CuTe kernels against the oracle. The conformance suite meets only the chosen ones."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch
from cute_calls import CALLS

import attnhub
from attnhub.backends.cute import configs
from attnhub.frameworks import torch_eager
from attnhub_conformance import reproduce

pytest.importorskip("cutlass")
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_every_candidate_matches_the_oracle(framework, name, monkeypatch):
    offered, counts, turn = configs.candidates, [1], 0

    def one(problem):
        found = offered(problem)
        counts.append(len(found))
        return [found[turn % len(found)]]

    monkeypatch.setattr(configs, "candidates", one)
    while turn < max(counts):
        torch_eager.forget()
        jax.clear_caches()
        assert 0 < reproduce(CALLS[name], "cute", framework, "cuda") <= 1, f"candidate {turn}"
        turn += 1


def test_a_small_call_can_be_a_threads_first_use_of_the_gpu():
    q = torch.randn(1, 64, 2, 64, dtype=torch.bfloat16, device="cuda")
    attend = functools.partial(attnhub.attention, attnhub.Spec(), q, q, q, backend="cute")
    expected, _ = attend(), attend()  # The second leaves a free block, so that the thread allocates nothing.
    del _
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(attend).result(), expected)
