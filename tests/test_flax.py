"""flax's layers give the same results with attnhub's `attention_fn` as with their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from attnhub import Spec, SpecError, UnsupportedError, masks
from attnhub.integrations import flax as integration
from attnhub.integrations.flax import attention_fn

RANDOM = np.random.default_rng(0)
X = jnp.asarray(RANDOM.standard_normal((2, 2, 6, 8)), jnp.float32)  # two batch axes for a layer, one for the function
KEY = jax.random.key(0)


def fixed(key, shape, dtype):
    """Weights that take no random generator to be compiled."""
    return jnp.asarray(np.random.default_rng(1).standard_normal(shape) / 2, dtype)


def assert_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5, strict=True), actual, expected)


def test_linen_layer_matches_with_a_float_mask_and_its_default_dropout():
    layers = [
        linen.MultiHeadDotProductAttention(
            2, kernel_init=fixed, dropout_rate=0.4, deterministic=False, attention_fn=function
        )
        for function in (attention_fn, linen.dot_product_attention)
    ]
    weights, mask = jax.jit(layers[1].init)(KEY, X), linen.make_causal_mask(X[..., 0])

    def loss(layer, weights):
        out = layer.apply(weights, X, mask=mask, dropout_rng=KEY)
        return (out * X).mean(), out

    assert_close(*(jax.jit(jax.grad(functools.partial(loss, layer), has_aux=True))(weights) for layer in layers))


@pytest.mark.parametrize("decode", [False, True])
def test_nnx_layer_matches_with_grouped_heads(decode):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # flax 0.12.12's does not import beside JAX 0.12.

    def run(function):
        layer = nnx.MultiHeadAttention(
            4, 8, num_kv_heads=2, decode=decode, attention_fn=function, kernel_init=fixed, rngs=nnx.Rngs(0)
        )
        if not decode:
            return layer(X[0], is_causal=True)
        layer.init_cache(X[0].shape)
        return [layer(X[0, :, n : n + 1]) for n in range(2)]

    assert_close(*(jax.jit(functools.partial(run, fn))() for fn in (attention_fn, nnx.dot_product_attention)))


def test_spec_joins_flaxs_own_arguments():
    q, bias = X.transpose(0, 2, 1, 3), jnp.asarray(RANDOM.standard_normal((2, 6, 6)), jnp.float32)
    window = np.abs(np.arange(6)[:, None] - np.arange(6)) <= 2
    actual = attention_fn(
        q, q, q, bias, dropout_rate=0.5, deterministic=True, is_causal=True, spec=Spec(mask=masks.window(2, 2))
    )
    assert_close(actual, linen.dot_product_attention(q, q, q, bias, np.tril(window)))


def test_dropout_that_is_not_broadcast_differs_between_heads():
    q, v = jnp.zeros((32, 2, 32)), jnp.eye(32)[:, None].repeat(2, 1)
    dropped = attention_fn(q, q, v, broadcast_dropout=False, dropout_rng=KEY, dropout_rate=0.25) == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.04) and (dropped[:, 0] != dropped[:, 1]).any()


def test_row_with_no_key_stays_finite_under_broadcast_dropout():
    def loss(q):
        return attention_fn(q, q, q, mask=jnp.tri(2, k=-1), dropout_rng=KEY, dropout_rate=0.5).sum()

    assert jnp.isfinite(jax.jit(jax.grad(loss))(X[0])).all()


def test_dtype_and_precision_reach_the_call(monkeypatch):
    monkeypatch.setattr(
        integration, "attention", lambda spec, q, k, v: (v.dtype, jax.config.jax_default_matmul_precision)
    )
    assert attention_fn(X, X, X, dtype=jnp.bfloat16, precision="float32") == (jnp.bfloat16, "highest")
    assert attention_fn(X, X, X.astype(jnp.float16), precision=jax.lax.Precision.HIGH) == (jnp.float32, "high")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"module": object()}, UnsupportedError, "sow_weights"),
        ({"qk_attn_weights_einsum": jnp.einsum}, UnsupportedError, "einsum"),
        ({"precision": ("high", "highest")}, UnsupportedError, "precision"),
        ({"dropout_rate": 0.1}, SpecError, "dropout_rng"),
        ({"spec": Spec(layout="bhsd")}, SpecError, "bshd"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        attention_fn(X, X, X, **options)
