"""`portable`'s ways of reading an array and summing its gradient, against plain autograd on whole matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnhub
from attnhub import Dense, Dropout, Spec, masks, ops, scores
from attnhub.backends.portable.jax_ops import JaxOps
from attnhub.backends.portable.torch_ops import TorchOps
from attnhub.plugin import Device

B, H, S = 4, 2, 270  # three tiles, of which the last reaches past the end in JAX
LENGTHS = np.array([270, 0, 97, 260], np.int32)
b, h, i, j = (torch.arange(size).reshape(-1, *[1] * (3 - axis)) for axis, size in enumerate((B, H, S, S)))
VISIBLE = (j <= i) & (i < torch.tensor(LENGTHS)[b])


def several(s, b, h, i, j, pairs, table, gain, unread):
    """A transposed slice, a scatter, a 0-d array, and NaN in value and slope wherever j > i."""
    return (
        s * gain + pairs[j, 1, i] + table[(i - j) // 16, h] * pairs[0, 0, j] + ops.sqrt((2 * (i - j) + 1) * gain * gain)
    )


SCORES = {
    "several": (
        several,
        lambda *x: several(*x[:3], i, torch.minimum(i, j), *x[5:]),
        [(S, 2, S + 3), (S // 16 + 1, H), (), (3,)],
    ),
    "without_s": (lambda s, b, h, i, j, x: x[b, h, i, j], lambda s, b, h, i, j, x: x + 0 * s, [(B, H, S, S)]),
    "matrices": (lambda s, b, h, i, j, x: s + x[b // 2, i, j], None, [(2, S, S)]),
    "clamped": (lambda s, b, h, i, j, x: s + x[i, j], lambda s, b, h, i, j, x: s + x[i.clamp(max=9), j], [(10, S)]),
}


def plain(score, q, k, v, *arrays):
    s = score(
        torch.einsum("bid,bjd->bij", *(x.flatten(0, 1) for x in (q, k))).view(B, H, S, S) / 2, b, h, i, j, *arrays
    )
    return (torch.where(VISIBLE, s, -1e30).softmax(3) * VISIBLE) @ v


def from_torch(run, inputs):
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    out = run(*leaves)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)]


def from_jax(run, inputs):
    out, pull_back = jax.vjp(run, *map(jnp.asarray, inputs))
    return [torch.tensor(np.array(x)) for x in (out, *pull_back(2 * out))]


@pytest.mark.parametrize(
    ("name", "framework"), [*((name, from_torch) for name in SCORES), ("several", from_jax), ("matrices", from_jax)]
)
def test_gradients_of_a_scores_arrays(name, framework, monkeypatch):
    score, reference, shapes = SCORES[name]
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal(shape) for shape in [(B, H, S, 4)] * 3 + shapes]
    layout = Dense("bhsd", torch.tensor(LENGTHS) if framework is from_torch else LENGTHS)

    def run(q, k, v, *arrays):
        spec = Spec(layout=layout, mask=masks.causal(), score=scores.custom(score, *arrays))
        return attnhub.attention(spec, q, k, v, backend="portable")

    with jax.enable_x64():
        got = framework(run, inputs)
    monkeypatch.setattr(ops, "sqrt", torch.sqrt)
    torch.testing.assert_close(got, from_torch(functools.partial(plain, reference or score), inputs))


def test_dropouts_gradients_match_finite_differences():

    leaves = [x.requires_grad_() for x in (*torch.randn(3, 1, 5, 2, 2).double(), torch.randn(5, 5).double())]

    def run(q, k, v, bias):
        spec = Spec(bias=bias, softcap=2.0, dropout=Dropout(0.4, 7))
        return attnhub.attention(spec, q, k, v, return_lse=True, backend="portable")

    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)


@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_an_empty_problem_gives_the_arrays_zeros(shape):
    batch, sq, sk = shape
    bias, slopes = torch.ones(sq, sk, requires_grad=True), torch.ones(2, dtype=torch.float16, requires_grad=True)
    q, k = torch.ones(batch, sq, 2, 4), torch.ones(batch, sk, 2, 4)
    attnhub.attention(Spec(bias=bias, score=scores.alibi(slopes), align="start"), q, k, k).sum().backward()
    torch.testing.assert_close([bias.grad, slopes.grad], [torch.zeros_like(bias), torch.zeros_like(slopes)])


def test_a_gpus_deterministic_scatters_add_up():
    generator = np.random.default_rng(0)
    indices = generator.integers(3, size=(9, 1), dtype=np.int32), generator.integers(4, size=(1, 5), dtype=np.int32)
    values, wanted = generator.integers(99, size=(9, 5)).astype(np.float32), np.ones((3, 4), np.float32)
    np.add.at(wanted, indices, values)
    np.testing.assert_array_equal(jax.jit(JaxOps(False, True).scatter_add)(jnp.ones((3, 4)), indices, values), wanted)
    sorting = TorchOps(Device("cuda"), deterministic=True)
    got = sorting.scatter_add(torch.ones(3, 4), tuple(map(torch.tensor, indices)), torch.tensor(values))
    np.testing.assert_array_equal(got, wanted)
