"""Parts of the keys, merged, are the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnhub
from attnhub import Dense, Packed, Spec, SpecError, masks


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("bshd", (2, 6, 3, 4)), (Dense("bhsd"), (2, 2, 3, 6, 4)), (Packed(torch.tensor([0, 2, 5])), (6, 3, 4))],
    ids=["bshd", "bhsd", "packed"],
)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_results_and_gradients_are_the_wholes(layout, shape, with_sinks):
    """The first query sees no key at all, and the second none in two of the parts."""
    generator = torch.Generator().manual_seed(0)
    leaves = [
        torch.randn(size, generator=generator, dtype=torch.float64).requires_grad_() for size in [shape] * 3 + [3]
    ]
    q, k, v, sinks = *leaves[:3], leaves[3] if with_sinks else None

    def attend(mask, sinks):
        return attnhub.attention(Spec(layout=layout, mask=mask, sinks=sinks), q, k, v, return_lse=True)

    def with_gradients(out, lse):
        total = out.sin().sum() + lse.clamp(min=-9).cos().sum()
        return out, lse, torch.autograd.grad(total, leaves[: 3 + with_sinks])

    before = ~masks.window(0, None)
    thirds = [masks.custom(lambda b, h, i, j, n: j % 3 == n, n) for n in range(3)]
    outs, lses = zip(*(attend(before & part, sinks if n == 1 else None) for n, part in enumerate(thirds)), strict=True)
    merged = attnhub.merge(outs, lses, layout=layout)
    torch.testing.assert_close(with_gradients(*merged), with_gradients(*attend(before, sinks)))


OUTS = np.array([1, 3, 0, 5, 0, 0], np.float32).reshape(3, 2, 1, 1).swapaxes(0, 1)[:, None]  # two parts, three rows
LSES = np.array([[9000, -np.inf, -np.inf], [9000, -2, -np.inf]], np.float32)[:, None, None]


def test_jax_gives_the_same_with_huge_and_empty_rows():
    (out, lse), pull_back = jax.vjp(jax.jit(attnhub.merge), jnp.asarray(OUTS), jnp.asarray(LSES))
    douts, dlses = pull_back((jnp.ones_like(out), jnp.ones_like(lse)))
    np.testing.assert_allclose(out.ravel(), [2, 5, 0])
    np.testing.assert_allclose(lse.ravel(), [9000 + np.log(2), -2, -np.inf])
    np.testing.assert_allclose(douts.reshape(2, 3), [[0.5, 0, 0], [0.5, 1, 0]])
    np.testing.assert_allclose(dlses.reshape(2, 3), [[0, 0, 0], [1, 1, 0]], atol=1e-6)


def test_the_result_has_the_promoted_dtype_and_compiles_whole():
    outs, lses = torch.tensor(OUTS).bfloat16(), torch.tensor(LSES)
    assert attnhub.merge([outs[0].float(), outs[1]], lses)[0].dtype == torch.float32
    out, lse = torch.compile(attnhub.merge, fullgraph=True, backend="eager")(list(outs), list(lses))
    assert (out.dtype, lse.dtype, out.ravel().tolist()) == (torch.bfloat16, torch.float32, [2, 5, 0])


OUT, LSE = torch.zeros(1, 3, 2, 4), torch.zeros(1, 2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "message"),
    [
        ([], [], "bshd", "at least one"),
        ([OUT, OUT], [LSE], "bshd", "got 2 and 1"),
        ([OUT], [LSE], "bhsd", r"lses\[0\] has shape \[1, 2, 3\].*use \[1, 3, 2\]"),
        ([OUT, OUT[..., :1]], [LSE, LSE], "bshd", r"outs\[1\] has shape"),
        ([OUT], [LSE.half()], "bshd", "has dtype float16"),
        ([OUT], [jnp.zeros(LSE.shape)], "bshd", r"same kind as outs\[0\]"),
        ([OUT], [LSE], "thd", "layout must be"),
    ],
)
def test_wrong_input_is_named(outs, lses, layout, message):
    with pytest.raises(SpecError, match=message):
        attnhub.merge(outs, lses, layout=layout)
