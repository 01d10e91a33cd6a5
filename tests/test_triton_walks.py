"""What the kernels visit, seen through the interpreter. The conformance suite checks their answers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

import torch

from attnhub import Packed, Spec, UnsupportedError, attention, masks
from attnhub.backends.triton import configs, launcher, preparation
from attnhub.backends.triton.kernels import forward as forward_kernel
from attnhub.backends.triton.operands import divisor
from attnhub.backends.triton.preparation import LIST_SIZE
from attnhub.frameworks.torch import describe
from attnhub.spec.check import for_backward

TILE = 16
SMALL = configs.Config(TILE, TILE, 4, 2)


@pytest.fixture
def steps(monkeypatch):
    """Collects (first row, needs the mask) for every step of every block."""
    seen, step_to = [], forward_kernel.step_to

    def recording(*args):
        found = step_to(*args)
        seen.append((int(found.first), bool(found.partial)))
        return found

    monkeypatch.setattr(forward_kernel, "step_to", recording)
    return seen


def forward(spec, q, k, v):
    problem, _ = describe(spec, q, k, v, True)
    return launcher.bind_forward(problem, SMALL)(q, k, v, spec.arrays)


def inputs(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).unbind()


def test_causal_masks_only_the_diagonal(steps):
    forward(Spec(mask=masks.causal()), *inputs(1, 4 * TILE, 1, 16))
    assert len(steps) == 1 + 2 + 3 + 4
    assert sorted(first for first, partial in steps if partial) == [0, TILE, 2 * TILE, 3 * TILE]


def test_a_window_starts_at_its_first_visible_key(steps):
    forward(Spec(mask=masks.sliding_window(6), q_offset=100), inputs(1, 8, 1, 16)[0], *inputs(1, 200, 1, 16)[1:])
    assert steps == [(95, True)]


def test_grouped_heads_share_one_walk(steps):
    forward(Spec(), inputs(1, 2, 8, 16)[0], *inputs(1, 3 * TILE, 1, 16)[1:])
    assert steps == [(0, False), (TILE, False), (2 * TILE, False)]


def test_short_packed_sequences_share_tiles(steps):
    forward(Spec(layout=Packed(torch.arange(0, 2 * TILE + 1, 2))), *inputs(2 * TILE, 1, 16))
    assert sorted(steps) == [(0, True), (TILE, True)]


def test_segments_skip_other_documents_and_need_no_mask_inside_their_own(steps):
    ids = torch.tensor([7, 3, 7, 5]).repeat_interleave(TILE)
    forward(Spec(mask=masks.segments(ids)), *inputs(1, 4 * TILE, 1, 16))
    assert sorted(first // TILE for first, _ in steps) == [0, 0, 1, 2, 2, 3]
    assert not any(partial for _, partial in steps)


def test_a_neighbourhood_walks_blocks_of_its_grid(steps):
    forward(Spec(mask=masks.neighborhood((8, 64), 2)), *inputs(1, 512, 1, 16))
    assert len(steps) <= 32 * 4  # In row order, each of the 32 tiles would take 6 to 10.


def test_a_dilated_mask_walks_only_its_own_column(steps):
    forward(Spec(mask=masks.custom(lambda b, h, i, j: (i - j) % 3 == 0)), *inputs(1, 6 * TILE, 1, 16))
    assert len(steps) == 6 * 2
    assert not any(partial for _, partial in steps)


@pytest.mark.parametrize("room", [1, 2])
def test_a_dilated_walk_longer_than_the_list_keeps_to_its_column(steps, monkeypatch, room):
    monkeypatch.setattr(preparation, "LIST_SIZE", room)
    spec = Spec(mask=masks.custom(lambda b, h, i, j: ((i - j) % 3 == 0) & (j <= i)))
    q, k, v = inputs(1, 12 * TILE - 2, 1, 16)
    out, lse = forward(spec, q, k, v)
    assert len(steps) == 3 * (1 + 2 + 3 + 4)
    torch.testing.assert_close((out, lse), attention(spec, q, k, v, return_lse=True, backend="portable"))
    problem = for_backward(describe(spec, q, k, v, True)[0], dlse=False)
    found = launcher.bind_backward(problem, configs.BackwardConfig(SMALL, SMALL))(q, k, v, (), out, lse, v, None)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(attention(spec, *leaves, backend="portable"), leaves, v)
    torch.testing.assert_close(found[:3], expected)


def test_a_custom_window_walks_as_the_built_in_one_does(steps):
    forward(Spec(mask=masks.window(20, 20)), *inputs(1, 100, 1, 16))
    built_in = steps.copy()
    steps.clear()
    forward(Spec(mask=masks.custom(lambda b, h, i, j: abs(i - j) <= 20)), *inputs(1, 100, 1, 16))
    assert steps == built_in


@pytest.mark.parametrize("kind", ["array", "blocks"])
def test_arrays_skip_their_empty_tiles_for_each_head(steps, kind):
    keep = torch.stack([torch.eye(3, dtype=torch.bool), torch.ones(3, 3, dtype=torch.bool).tril()])[None]
    entries = keep.repeat_interleave(TILE, 2).repeat_interleave(TILE, 3)
    mask = masks.array(entries) if kind == "array" else masks.blocks(keep, TILE)
    forward(Spec(mask=mask), *inputs(1, 3 * TILE, 2, 16))
    assert len(steps) == 3 + 6
    assert not any(partial for _, partial in steps)


def test_selection_visits_only_the_listed_blocks(steps):
    indices = torch.tensor([[[[0, 7], [5, -1], [2, 3], [3, 2]]]])
    forward(Spec(mask=masks.selected(indices, TILE)), inputs(1, 4, 8, 16)[0], *inputs(1, 8 * TILE, 1, 16)[1:])
    assert sorted(first // TILE for first, _ in steps) == [0, 2, 3, 5, 7]  # Two tokens share each tile.


def test_ungrouped_selection_sorts_few_tiles_at_once_and_finds_them_all(steps):
    indices = torch.tensor([0, 15, 16, 33]).expand(1, 1, 2, 4)
    spec, q, (k, v, _) = Spec(mask=masks.selected(indices, TILE)), inputs(1, 2, 1, 16)[0], inputs(1, 34 * TILE, 1, 16)
    problem, config = describe(spec, q, k, v, True)[0], configs.Config(128, TILE, 4, 2)
    assert launcher.forward_program(problem, config).launches[-1].static.walk.tiles_at_once == 16
    launcher.bind_forward(problem, config)(q, k, v, spec.arrays)
    assert [first // TILE for first, _ in steps] == [0, 15, 16, 33]


@pytest.mark.parametrize("hidden_tiles", [[1], [1, 135], [0, 128, 129, 139]])
def test_a_walk_longer_than_the_list_is_still_right(monkeypatch, hidden_tiles):
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    tiles = LIST_SIZE + 12
    keep = torch.ones(tiles, TILE, dtype=torch.bool)
    keep[hidden_tiles] = False
    spec = Spec(mask=masks.key_padding(keep.flatten()))
    q, (k, v, _) = inputs(1, 1, 1, 16)[0], inputs(1, tiles * TILE, 1, 16)
    out, lse = forward(spec, q, k, v)
    expected = attention(spec, q.double(), k.double(), v.double(), return_lse=True, backend="portable")
    torch.testing.assert_close((out, lse), [x.float() for x in expected])


def test_dk_and_dv_apart_equal_them_together():
    spec, (q, k, v) = Spec(mask=masks.causal(), softcap=3), inputs(1, 40, 2, 16)
    out, lse = forward(spec, q, k, v)
    problem = for_backward(describe(spec, q, k, v, True)[0], dlse=False)
    together, apart = (
        launcher.bind_backward(problem, configs.BackwardConfig(SMALL, SMALL, apart))(q, k, v, (), out, lse, v, None)
        for apart in (False, True)
    )
    torch.testing.assert_close(apart[:3], together[:3], rtol=0, atol=0)


@pytest.mark.parametrize(("tokens", "scanned"), [(2**20, True), (2**29 - 2**12, False)])
def test_counts_past_32_bits_are_refused(tokens, scanned):
    x = torch.zeros(16).expand(1, tokens, 4, 16)
    spec = Spec(mask=masks.array(torch.tensor(True).expand(1, 1, tokens, tokens)) if scanned else None)
    with pytest.raises(UnsupportedError, match=r"2\^31"):
        launcher.bind_forward(describe(spec, x, x, x, True)[0], SMALL)


@settings(derandomize=True, max_examples=300)
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying_is_exact(value, n):
    by = divisor(value)
    assert -(2**31) <= by.multiplier < 0
    for dividend in (n, 2**31 - 1, max(n - n % value - 1, 0)):
        assert dividend * (by.multiplier + 2**32) >> by.shift == dividend // value
