"""Every configuration of the CuTe kernels against the oracle. The conformance suite meets only the chosen ones."""

import pytest
import torch
from cute_calls import CALLS

from attnhub.backends.cute import configs
from attnhub.frameworks import torch_eager
from attnhub_conformance import reproduce

pytest.importorskip("cutlass")
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)


@pytest.mark.parametrize("name", CALLS)
def test_every_candidate_matches_the_oracle(name, monkeypatch):
    offered, counts, turn = configs.candidates, [1], 0

    def one(problem):
        found = offered(problem)
        counts.append(len(found))
        return [found[turn % len(found)]]

    monkeypatch.setattr(configs, "candidates", one)
    while turn < max(counts):
        torch_eager.forget()
        assert 0 < reproduce(CALLS[name], "cute", "torch", "cuda") <= 1, f"candidate {turn}"
        turn += 1
