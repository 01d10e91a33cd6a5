"""The drop-ins for JAX's attention, against the originals. Pallas's runs in its interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnhub import SpecError
from attnhub.integrations.jax import dot_product_attention, mha


@pytest.fixture
def pallas():
    """JAX has deprecated it, and a later release may lack it."""
    return pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")


def randn(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def assert_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5, strict=True), actual, expected)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(attend, *inputs):
    out, pull = jax.vjp(attend, *inputs)
    return out, pull(jax.tree.map(lambda x: randn(*x.shape, seed=9), out))


def compiled(function, *args, **options):
    """One program compiles sooner than each of its operations does."""
    return jax.jit(lambda: function(*args, **options))()


Q, K, V = randn(2, 6, 4, 8), randn(2, 6, 2, 8, seed=1), randn(2, 6, 2, 8, seed=2)
KEEP = (randn(2, 1, 6, 6, seed=3) > 0).at[..., 0].set(True)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 2, "scale": 0.7, "return_residual": True},
        {"query_seq_lengths": jnp.array([3, 6]), "scale": jnp.float32(0.2), "implementation": "xla"},
    ],
)
def test_dot_product_attention_matches_with_gradients(options):
    actual, expected = (
        with_gradients(functools.partial(attend, **options), Q, K, V, randn(4, 1, 6))
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(actual, expected)


def test_unbatched_call_with_fewer_queries_aligns_at_the_start():
    args = (np.asarray(Q[0, :3]), K[0], V[0], randn(1, 4, 3, 6), KEEP[0, 0, 0])
    options = {"local_window_size": (2, 1), "key_value_seq_lengths": [3], "return_residual": True}
    assert_close(
        *(compiled(attend, *args, **options) for attend in (dot_product_attention, jax.nn.dot_product_attention))
    )


def test_residual_has_the_inputs_dtype_and_a_row_with_no_key_gives_zero():
    x = Q.astype(jnp.bfloat16)
    out, residual = compiled(dot_product_attention, x, x, x, mask=jnp.zeros((1, 1), bool), return_residual=True)
    assert residual.dtype == x.dtype and not out.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"implementation": "flash"}, "implementation"),
        ({"local_window_size": (-1, 0)}, "local_window_size"),
        ({"mask": Q[..., :6].mT[:, :1]}, "shape"),
    ],
)
def test_wrong_call_names_its_cause(options, message):
    with pytest.raises(SpecError, match=message):
        dot_product_attention(Q, K, V, **options)


@pytest.mark.parametrize(("sq", "ids", "more"), [(32, jnp.arange(32)[None] // 11, (0.3, True)), (16, None, ())])
def test_mha_matches_with_its_base_2_residual(sq, ids, more, pallas):
    args = (randn(1, sq, 2, 16), randn(1, 32, 2, 16, seed=1), randn(1, 32, 2, 16, seed=2), ids, *more)
    options = {"block_sizes": pallas.BlockSizes(16, 16), "interpret": True, "return_residuals": True}
    assert_close(*(list(compiled(attend, *args, **options)) for attend in (mha, pallas.mha)))


def test_mha_gradients_match(pallas):
    options = {"segment_ids": jnp.arange(32)[None] // 11, "causal": True, "sm_scale": 0.25, "interpret": True}
    inputs = [randn(1, 32, 1, 16, seed=n) for n in range(3)]
    assert_close(*(with_gradients(functools.partial(attend, **options), *inputs) for attend in (mha, pallas.mha)))
