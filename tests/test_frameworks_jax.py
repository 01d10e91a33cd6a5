"""attention among JAX's transformations."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import io_callback

import attnhub
from attnhub import Dense, Spec, SpecError, UnsupportedError, masks
from attnhub.frameworks.triton import from_jax
from attnhub.spec.problem import Device

pytestmark = pytest.mark.usefixtures("quick_compiles")
_random = np.random.default_rng(0)
Q, K, V = (jnp.asarray(_random.standard_normal((2, 5, 2, 8), np.float32)) for _ in range(3))
SINKS = jnp.array([0.5, -1.0])
SPEC = Spec(mask=masks.causal(), sinks=SINKS)


def loss(spec, q, k, v):
    out, lse = attnhub.attention(spec, q, k, v, return_lse=True)
    return jnp.sum(out**2) + jnp.sum(lse)


def plain_loss(spec, q, k, v):
    scores = jnp.where(jnp.tri(5, dtype=bool), jnp.einsum("bihd,bjhd->bhij", q, k) / 8**0.5, -jnp.inf)
    lse = jnp.logaddexp(jax.nn.logsumexp(scores, -1), spec.sinks[:, None])
    return jnp.sum(jnp.einsum("bhij,bjhd->bihd", jnp.exp(scores - lse[..., None]), v) ** 2) + jnp.sum(lse)


def differentiate(function):
    return jax.value_and_grad(function, (0, 1, 2, 3))


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)


@pytest.fixture(scope="module")
def expected():
    with jax.default_matmul_precision("highest"):
        return jax.jit(differentiate(plain_loss))(SPEC, Q, K, V)


@pytest.mark.parametrize(
    "function",
    [differentiate(loss), jax.jit(differentiate(loss)), differentiate(jax.jit(loss)), differentiate(jax.remat(loss))],
    ids=["grad", "jit_of_grad", "grad_of_jit", "grad_of_remat"],
)
def test_gradients_reach_q_k_v_and_the_specs_sinks(function, expected):
    with jax.default_matmul_precision("highest"):
        assert_close(function(SPEC, Q, K, V), expected)


def test_attention_backward_gives_grads_gradients():
    (out, lse), pull_back = jax.vjp(lambda *inputs: attnhub.attention(*inputs, return_lse=True), SPEC, Q, K, V)
    dspec, *gradients = pull_back((V, lse))
    assert_close(list(attnhub.attention_backward(SPEC, Q, K, V, out, lse, V, lse)[:4]), [*gradients, dspec.sinks])


def test_spec_as_a_jit_argument_is_traced_once_for_any_contents():
    traces = []

    @jax.jit
    def keys_seen(spec):
        traces.append(spec)
        return jnp.exp(attnhub.attention(spec, 0 * Q, K, V, return_lse=True)[1][:, 0, -1])

    assert_close(keys_seen(Spec(mask=masks.sliding_window(jnp.array([1, 4])))), np.array([1, 4]))
    assert_close(keys_seen(Spec(mask=masks.sliding_window(jnp.array([9, 0])))), np.array([5, np.nan]))
    assert len(traces) == 1


def test_integer_arrays_do_not_get_in_the_way_of_grad():
    def function(q, lengths):
        return attnhub.attention(Spec(layout=Dense(lengths=lengths)), q, K, V).sum()

    dq = jax.jit(jax.grad(function))(Q, jnp.array([5, 2]))
    assert np.abs(dq).any(axis=(2, 3)).tolist() == [[True] * 5, [True] * 2 + [False] * 3]


def test_numpy_arrays_may_accompany_a_jax_q():
    sinks, k, v = (np.asarray(x, np.float64) for x in (SINKS, K, V))
    out = attnhub.attention(SPEC.replace(sinks=sinks), Q, k, v)
    assert isinstance(out, jax.Array)
    assert_close(out, attnhub.attention(SPEC, Q, K, V))


@pytest.mark.parametrize(
    ("spec", "k", "message"),
    [
        (Spec(), torch.zeros(K.shape), "k must be a JAX array, as q is, got torch.Tensor"),
        (Spec(sinks=torch.zeros(2)), K, "must be a JAX array, as q is, got torch.Tensor"),
        (Spec(mask=masks.segments(np.arange(5, dtype=np.int64) << 32)), K, "do not fit int32"),
    ],
)
def test_wrong_input_is_named(spec, k, message):
    with pytest.raises(SpecError, match=message):
        attnhub.attention(spec, Q, k, V)


@pytest.mark.parametrize("spec", [Spec(layout=Dense(lengths=np.array([5, -6]))), Spec(mask=masks.prefix(np.array(-6)))])
def test_contents_are_checked_on_a_cpu_outside_tracing(spec):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(SpecError, match="-6"):
        attnhub.attention(spec, *[jnp.zeros(Q.shape)] * 3)


def test_gradient_for_a_mask_is_refused():
    with pytest.raises(SpecError, match="keep has no gradient"):
        jax.grad(loss)(Spec(mask=masks.key_padding(jnp.ones(5))), Q, K, V)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_second_derivative_raises(outer):
    with pytest.raises(UnsupportedError, match=r"(second|forward-mode) derivative"):
        jax.make_jaxpr(outer(jax.grad(lambda x: loss(SPEC, x * Q, K, V))))(1.0)


def test_forward_mode_derivative_raises():
    with pytest.raises((TypeError, UnsupportedError), match="forward-mode"):
        jax.jvp(lambda q: loss(SPEC, q, K, V), (Q,), (Q,))


def test_use_acts_while_tracing():
    with attnhub.use("native"), pytest.raises(UnsupportedError, match="'native'"):
        jax.jit(lambda q: loss(SPEC.replace(softcap=1.0), q, K, V))(Q)


def test_layers_under_scan_and_remat_may_keep_attentions_results():
    def model(sinks, q, policy=None):
        def layer(x, sinks):
            return attnhub.attention(SPEC.replace(sinks=sinks), x, K, V), None

        return jax.lax.scan(jax.remat(layer, policy=policy), q, sinks)[0].sum()

    def unrolled(sinks, q):
        for row in sinks:
            q = attnhub.attention(SPEC.replace(sinks=row), q, K, V)
        return q.sum()

    sinks = jnp.stack([SINKS, -SINKS])
    again = jax.make_jaxpr(jax.grad(model))(sinks, Q)
    keep = jax.checkpoint_policies.save_only_these_names("attnhub")
    kept = jax.jit(jax.grad(lambda *x: model(*x, keep), (0, 1))).trace(sinks, Q)
    assert [str(jaxpr).count("attnhub_forward") for jaxpr in (again, kept.jaxpr)] == [2, 1]
    assert_close(kept.lower().compile()(sinks, Q), jax.grad(unrolled, (0, 1))(sinks, Q))


def test_the_choice_follows_the_platform_that_is_lowered_for(monkeypatch):
    """With a GPU as the default device, a program for CPU arrays runs, and one for the GPU calls cuDNN."""
    h100, gpu = Device("cuda", "NVIDIA H100", "sm90", 132), object()
    monkeypatch.setattr("attnhub.frameworks.jax.placement", lambda _: gpu)
    monkeypatch.setattr("attnhub.frameworks.jax.described", {gpu: h100}.get)
    x = jnp.ones((1, 128, 1, 8), jnp.bfloat16)
    np.testing.assert_array_equal(jax.jit(lambda x: attnhub.attention(Spec(), x, x, x))(x), x)

    traced = jax.jit(lambda x: attnhub.attention(Spec(), x, x, x, backend="native")).trace(x)
    with pytest.raises(UnsupportedError, match="'native' cannot"):
        traced.lower()
    monkeypatch.setattr("attnhub.frameworks.jax_devices.target", lambda *_: h100)
    assert "__cudnn$fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_an_export_has_a_choice_for_each_platform():
    exported = jax.export.export(jax.jit(lambda q: loss(SPEC, q, K, V)), platforms=("cpu", "cuda", "tpu"))(Q)
    assert_close(exported.call(Q), loss(SPEC, Q, K, V))


def test_a_backend_may_have_ordered_callbacks(monkeypatch):
    """As Mosaic's interpreter has."""

    def forward(q, k, v, arrays):
        return io_callback(np.negative, jax.typeof(q), q, ordered=True), None

    monkeypatch.setattr("attnhub.frameworks.jax_passes.bind_forward", lambda *_, **__: forward)
    assert_close(attnhub.attention(Spec(scale=0.123), Q, K, V), -Q)


def test_importing_jax_triton_leaves_triton_its_cache(monkeypatch, tmp_path):
    (tmp_path / "jax_triton.py").write_text("import os; os.environ['TRITON_CACHE_DIR'] = ''")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", "kept")
    monkeypatch.delitem(sys.modules, "jax_triton", raising=False)
    assert from_jax._jax_triton() is sys.modules.pop("jax_triton")
    assert os.environ["TRITON_CACHE_DIR"] == "kept"


@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_a_float64_out_is_float32_unless_jax_has_64_bit_floats(backend, monkeypatch):
    """A kernel that wrote float64 there would run past its buffer."""
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    spec = Spec(out_dtype="float64")
    assert attnhub.explain(spec, Q, K, V).problem.out_dtype == "float32"
    out = attnhub.attention(spec, Q, K, V, backend=backend)
    assert out.dtype == jnp.float32
    np.testing.assert_allclose(out, attnhub.attention(Spec(), Q, K, V), atol=1e-5)
