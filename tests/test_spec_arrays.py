"""How a call reads the arrays of its bias, masks and scores over any batch axes; its scale; and the dropout hash."""

import numpy as np
import pytest
import torch
from graphs import everywhere, problem_of

import attnhub
from attnhub import Dropout, Packed, Spec, masks, scores

BATCH, HQ, HK, SQ, SK = (2, 3), 4, 2, 5, 5
WHOLE = (*BATCH, HQ, SQ, SK)
RANDOM = np.random.default_rng(0)
QUERY, KEY = np.indices((SQ, SK))


def lowered(field, value, batch=BATCH, **fields):
    """`[*batch, hq, sq, sk]`"""
    spec = Spec(**{field: value}, **fields)
    problem = problem_of(spec, SQ, SK, batch, HQ, HK)
    return everywhere(spec, problem, problem.mask if field == "mask" else problem.score).reshape(*batch, HQ, SQ, SK)


def assert_broadcast(found, wanted):
    np.testing.assert_array_equal(found, np.broadcast_to(wanted, found.shape))


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        *((BATCH, shape) for shape in [WHOLE, (SQ, SK), (1, SK), (2, 1, HQ, SQ, SK), (1, 3, 1, 1, SK), (1,) * 5]),
        ((2, 3, 2), (2, 1, 2, 1, SQ, 1)),
        ((3,), (3, 1, SQ, SK)),
        ((), (HQ, SQ, SK)),
    ],
)
def test_bias_and_array_broadcast_as_numpy_does(batch, shape):
    bias = RANDOM.normal(size=shape)
    assert_broadcast(lowered("bias", bias, batch), bias)
    assert_broadcast(lowered("mask", masks.array(bias > 0), batch), bias > 0)


@pytest.mark.parametrize("lead", [BATCH, (2, 1), (1, 3), (6,), (1,)])
def test_leading_axes_are_the_batchs_or_flattened(lead):
    def draw(top, *trailing):
        """An array, and its view for the whole batch."""
        array = RANDOM.integers(top, size=(*lead, *trailing))
        return array, array.reshape(*(BATCH if lead == (6,) else lead), *trailing)

    n, whole = draw(SK)
    assert_broadcast(lowered("mask", masks.prefix(n)), whole[..., None, None, None] > KEY)
    assert_broadcast(lowered("mask", masks.causal(), q_offset=n), QUERY + whole[..., None, None, None] >= KEY)
    ids, whole = draw(2, SQ)
    assert_broadcast(lowered("mask", masks.segments(ids)), whole[..., None, :, None] == whole[..., None, None, :])
    slopes, whole = draw(9, HQ)
    assert_broadcast(lowered("score", scores.alibi(slopes / 2)), -whole[..., None, None] / 2 * abs(QUERY - KEY))
    keep, whole = draw(2, HK, 3, 2)
    assert_broadcast(lowered("mask", masks.blocks(keep > 0, (2, 3))), whole.repeat(2, -3)[..., QUERY // 2, KEY // 3])
    indices, whole = draw(4, HK, SQ, 2)
    listed = (whole.repeat(2, -3)[..., None] - 1 == np.arange(SK) // 2).any(-2)
    assert_broadcast(lowered("mask", masks.selected(indices - 1, 2)), listed)


def test_alibi_reads_positions_and_each_packed_sequences_slopes():
    slopes, fields = RANDOM.random((2, HQ)), {"q_offset": 2**30 - 8, "kv_offset": 2**30 - 6}
    found = lowered("score", scores.alibi(slopes), (2,), layout=Packed(np.int32([0, 2, 5])), **fields)
    assert_broadcast(found, -slopes[..., None, None] * abs(QUERY - KEY - 2))


@pytest.mark.parametrize(("dtype", "hiding", "adding"), [("float16", -65504, -65472), ("float32", -1e8, -9e7)])
def test_very_negative_bias_hides_its_key(dtype, hiding, adding):
    bias = np.array([[hiding, adding, np.finfo(dtype).min, -np.inf, 0]], dtype)
    assert_broadcast(lowered("bias", bias), [-np.inf, adding, -np.inf, -np.inf, 0])


@pytest.mark.parametrize(
    ("scale", "softcap"), [(1e-50, None), (-1e-40, 2.0), (1.0, 1e300), (0.5, 3e38), (1.0, 1e-50), (1e30, 1e-3)]
)
def test_scale_and_softcap_past_float32_give_float64s_result(scale, softcap):
    q, k, v = torch.randn(3, 1, 1, 6, 8, generator=torch.Generator().manual_seed(0))
    s = scale * q.double() @ k.double().mT
    s = (s if softcap is None else softcap * torch.tanh(s / softcap)).masked_fill(torch.ones(6, 6).triu(1) > 0, -np.inf)
    out = attnhub.attention(Spec(layout="bhsd", mask=masks.causal(), scale=scale, softcap=softcap), q, k, v)
    torch.testing.assert_close(out, s.softmax(-1).float() @ v)


def kept(seed, rate=0.3, size=128, **fields):
    spec = Spec(dropout=Dropout(rate, seed), **fields)
    problem = problem_of(spec, size, size, hq=4)
    return everywhere(spec, problem, problem.dropout.keep)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("seed", [0, 2**32])
def test_dropout_keeps_its_share_overall_and_in_each_row_and_column(seed, rate):
    deviations = (kept(seed, rate) - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(deviations.sum()) < 4 * np.sqrt(deviations.size)
    for axis in (2, 3):
        assert deviations.sum(axis).var() / 128 == pytest.approx(1, abs=0.35)


def test_dropout_is_uncorrelated_between_neighbours_and_seeds():
    base = kept(0)
    others = [np.roll(base, step, axis) for axis in range(4) for step in (1, 3)]
    others += [np.roll(base, (1, 1), (2, 3))]
    others += [kept(seed) for seed in (1, 2, -1, 2**31, 2**32, 2**63)] + [
        np.roll(kept(1), 1, axis) for axis in range(4)
    ]
    for other in others:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.015  # five standard deviations


def test_dropout_follows_positions_so_that_parts_agree_with_the_whole():
    assert_broadcast(kept(5, size=8, q_offset=3, kv_offset=6), kept(5, size=16)[..., 3:11, 6:14])


@pytest.mark.parametrize(
    ("seed", "same"),
    [
        (7, np.array(7, np.int32)),
        (-7, np.array(-7, np.int32)),
        (-(2**40) - 3, np.array(-(2**40) - 3)),
        (2**64 - 1, -1),
        (2**32 * 5 + 2**31, np.int32([-(2**31), 5])),
    ],
)
def test_a_seed_means_the_same_in_every_form(seed, same):
    assert_broadcast(kept(seed, size=8), kept(same, size=8))
