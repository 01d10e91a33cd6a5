"""Agreement with JAX's own attention functions, on the features that they share with attnhub."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnhub
from attnhub import Dense, Spec, masks

pytestmark = pytest.mark.usefixtures("quick_compiles")
_random = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(_random.standard_normal(shape, np.float32))


def assert_same_function(ours, theirs, *inputs):
    def with_gradients(function):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jnp.cos(jnp.arange(out.size).reshape(out.shape) * 1.0))

    results = jax.jit(lambda: (with_gradients(ours), with_gradients(theirs)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5), *results)


KEEP = (_random.random((2, 1, 7, 9)) < 0.6) | (np.arange(9) == 0)  # JAX gives a row with no key the mean of v.
LENGTHS, KV_LENGTHS = np.array([7, 4], np.int32), np.array([6, 9], np.int32)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (
            Spec(mask=masks.causal() & masks.array(KEEP), align="start", scale=0.3),
            {"is_causal": True, "mask": KEEP, "scale": 0.3},
        ),
        (
            Spec(layout=Dense(lengths=LENGTHS, kv_lengths=KV_LENGTHS), mask=masks.window(2, 1), align="start"),
            {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": KV_LENGTHS, "local_window_size": (2, 1)},
        ),
    ],
    ids=["causal_and_array", "window_and_lengths"],
)
def test_dot_product_attention_with_grouped_heads_and_a_bias(spec, options):
    assert_same_function(
        lambda q, k, v, bias: attnhub.attention(spec.replace(bias=bias), q, k, v),
        lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias, **options),
        *(normal(2, 7, 4, 8), normal(2, 9, 2, 8), normal(2, 9, 2, 8), normal(1, 4, 7, 9)),
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pallas_mha_on_causal_documents():
    pallas = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")  # It is deprecated.
    ids = jnp.arange(32)[None] // jnp.array([[12], [20]])
    spec, blocks = Spec(mask=masks.causal() & masks.segments(ids), scale=0.4), pallas.BlockSizes(*[16] * 6)
    assert_same_function(
        lambda q, k, v: attnhub.attention(spec, q, k, v),
        lambda q, k, v: pallas.mha(q, k, v, ids, 0.4, True, blocks, interpret=True),
        *(normal(2, 32, 2, 16) for _ in range(3)),
    )
