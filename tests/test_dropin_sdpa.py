"""The drop-in for torch's SDPA, against the original in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

from attnhub import SpecError
from attnhub.integrations.sdpa import scaled_dot_product_attention as ours


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def assert_same(shapes, mask=None, **options):
    found = []
    for attend in (ours, original):
        leaves = [randn(*shape, seed=n).requires_grad_() for n, shape in enumerate(shapes)]
        learned = type(mask) is torch.Tensor and mask.is_floating_point()
        leaves += [mask.clone().requires_grad_()] if learned else []
        with sdpa_kernel(SDPBackend.MATH):
            out = attend(*leaves[:3], leaves[3] if learned else mask, **options)
        found.append([out, *torch.autograd.grad(out, leaves, randn(*out.shape, seed=9))])
    torch.testing.assert_close(*found)


def shapes(q, kv, sq=5, sk=7, d_v=8):
    return (*q, sq, 8), (*kv, sk, 8), (*kv, sk, d_v)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q", "kv"),
    [
        ((2, 3), (2, 3)),
        ((3,), (3,)),
        ((), ()),
        ((2, 2, 3), (2, 2, 3)),
        ((2, 3), (1, 3)),
        ((2, 3), (2, 1)),
        ((1, 1), (2, 3)),
        ((2, 3), ()),
        ((), (2, 3)),
    ],
)
def test_batch_and_head_axes_broadcast(q, kv, causal):
    assert_same(shapes(q, kv), is_causal=causal)


@pytest.mark.parametrize(("sq", "sk"), [(1, 7), (7, 3), (6, 6)])
def test_grouped_heads_scale_and_causal_corner(sq, sk):
    assert_same(shapes((2, 6), (2, 2), sq, sk, d_v=4), is_causal=True, scale=-0.7, enable_gqa=True)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(
    "shape", [(7,), (5, 7), (1, 7), (3, 5, 7), (3, 1, 7), (2, 1, 1, 7), (1, 3, 5, 1), (2, 3, 5, 7)]
)
def test_mask_of_any_rank_broadcasts(shape, boolean):
    mask = randn(*shape, seed=5)
    assert_same(shapes((2, 3), (2, 3)), mask > 0 if boolean else mask)


@pytest.mark.parametrize("corner", [causal_lower_right, causal_upper_left])
def test_causal_bias_names_the_corner(corner):
    assert_same(shapes((2, 3), (2, 3)), corner(5, 7))


def test_each_call_reads_its_own_mask():
    for seed in range(3):
        assert_same(shapes((2, 3), (2, 3)), randn(5, 7, seed=seed) > -0.5)


def test_mask_and_is_causal_both_apply():
    q, keep = randn(1, 2, 6, 8), randn(6, 6) > -1
    torch.testing.assert_close(ours(q, q, q, keep, is_causal=True), original(q, q, q, keep.tril()))


def test_result_and_gradients_are_laid_out_as_the_inputs_are():
    q, k, v = (randn(2, 5, 3, 8, seed=n).transpose(1, 2).requires_grad_() for n in range(3))
    bias = randn(2, 3, 5, 5)
    out = ours(q, k, v, bias)
    torch.testing.assert_close(out, original(q, k, v, bias))
    assert {x.stride() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v)))} == {q.stride()}


def test_dropout_follows_torchs_generator_and_keeps_the_mean():
    q, v, found = torch.zeros(1, 1, 64, 64), torch.eye(64)[None, None], []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(ours(q, q, v, None, 0.25))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])
    assert (found[0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert found[0].max() == pytest.approx(1 / 64 / 0.75)


def test_compiled_call_matches():
    q, keep = randn(2, 5, 3, 8).transpose(1, 2), randn(3, 5, 5) > -1
    torch.testing.assert_close(
        torch.compile(ours, backend="eager", fullgraph=True)(q, q, q, keep), original(q, q, q, keep)
    )


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (shapes((2, 6), (2, 2)), {}, "enable_gqa=True"),
        (shapes((2, 6), (2, 4)), {"enable_gqa": True}, "does not divide"),
        (shapes((2, 3), (3, 3)), {}, "do not broadcast"),
        (((8,), (8,), (8,)), {}, "tokens, head size"),
        (shapes((2, 3), (2, 3)), {"attn_mask": torch.ones(5, 7, dtype=torch.long)}, "int64"),
        (shapes((2, 3), (2, 3)), {"attn_mask": torch.ones(5, 6)}, r"\[5, 6\]"),
        (shapes((2, 3), (2, 3)), {"attn_mask": causal_lower_right(5, 6)}, "5 queries and 6 keys"),
        (shapes((2, 3), (2, 3)), {"attn_mask": causal_lower_right(5, 7), "is_causal": True}, "one of them"),
        (shapes((2, 3), (2, 3)), {"dropout_p": -0.1}, "rate"),
    ],
)
def test_wrong_call_names_its_cause(sizes, options, message):
    with pytest.raises(SpecError, match=message):
        ours(*(randn(*shape) for shape in sizes), **options)
