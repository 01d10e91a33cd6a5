"""Scales and fp8 in torch and JAX: wrong calls, compilers, vmap, and who is offered them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dispatch_toys import Toy, install, qkv  # noqa: F401

import attnhub
from attnhub import Paged, Scales, Spec, SpecError, UnsupportedError, attention
from attnhub.integrations import context_parallel
from attnhub.plugin import FEATURES, Capabilities

pytestmark = pytest.mark.usefixtures("quick_compiles")
FP8, BF16, E5M2 = torch.float8_e4m3fn, torch.bfloat16, torch.float8_e5m2
NAME = "float8_e4m3fn"


def inputs(*dtypes):
    q, k, v = qkv(5, 7, b=3, hq=4)
    return [x.to(dtype) for x, dtype in zip((q, k[:, :, :2], v[:, :, :2]), dtypes or [torch.float32] * 3, strict=True)]


def in_jax(x):
    return jnp.asarray(x.float().numpy()).astype(str(x.dtype).removeprefix("torch."))


WITHOUT_GRADIENTS = {
    "scales": (Spec(scales=Scales(k=2.0)), *inputs()),
    "fp8": (Spec(), *inputs(FP8, FP8, FP8)),
    "fp8 cache": (Spec(), *inputs(BF16, FP8, FP8)),
    "fp8 out": (Spec(out_dtype=NAME), *inputs()),
}


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (lambda: Scales(q=math.inf), "scales.q must be finite"),
        (lambda: Scales(out="2"), "scales.out must be"),
        (lambda: Scales(v=[1.0, 2.0]), "scales.v must be"),
        (lambda: Scales(k=torch.ones(4)), r"scales.k has shape \[4\].*hk"),
        (lambda: Scales(q=torch.ones(3)), r"scales.q has shape \[3\].*hq or hk"),
        (lambda: Scales(v=torch.ones(2, 2)), r"scales.v has shape \[2, 2\]"),
        (lambda: Scales(v=torch.ones(3, 7, 2)), r"scales.v has shape \[3, 7, 2\]"),
        (lambda: Scales(k=torch.tensor(2)), "scales.k has dtype int64"),
        (lambda: Scales(k=torch.ones(2).to(FP8)), "scales.k has dtype float8"),
        (lambda: 2.0, "scales must be.*Scales"),
    ],
)
def test_wrong_scales_are_named(scales, message):
    with pytest.raises(SpecError, match=message):
        attention(Spec(scales=scales()), *inputs())


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        ((torch.float32, FP8, FP8), "Only a 16-bit q may differ"),
        ((FP8, BF16, BF16), "Only a 16-bit q may differ"),
        ((BF16, FP8, BF16), "Only a 16-bit q may differ"),
        ((BF16, E5M2, E5M2), f"k and v of {NAME}"),
        ((E5M2, E5M2, E5M2), f"float8_e5m2. Use .*{NAME}"),
    ],
)
def test_wrong_dtypes_are_named(dtypes, message):
    with pytest.raises(SpecError, match=message):
        attention(Spec(), *inputs(*dtypes))


def test_out_dtype_is_read_from_either_framework_and_only_e4m3_is_fp8():
    assert Spec(out_dtype=FP8).out_dtype == Spec(out_dtype=jnp.float8_e4m3fn).out_dtype == NAME
    with pytest.raises(SpecError, match=f"out_dtype.*{NAME}"):
        Spec(out_dtype=E5M2)


def test_merge_refuses_fp8_parts():
    out, lse = attention(*WITHOUT_GRADIENTS["fp8 out"], return_lse=True)
    with pytest.raises(SpecError, match=rf"outs\[0\] has dtype {NAME}"):
        attnhub.merge([out, out], [lse, lse])


def saturating(q, k, v, factor, sinks=None):
    return attention(Spec(scales=Scales(q=factor, out=900.0), sinks=sinks, out_dtype=NAME), q, k, v)


def test_fp8_out_is_the_same_compiled_planned_and_written_in_place():
    given, factor = inputs(FP8, FP8, FP8), torch.tensor([0.5, -2.0])
    expected = saturating(*given, factor)
    assert expected.float().abs().max() == 448
    spec, written = Spec(scales=Scales(q=factor, out=900.0), out_dtype=FP8), torch.empty_like(expected)
    strided = torch.empty(3, 5, 4, 32, dtype=FP8)[..., ::2]
    attention(spec, *given, out=strided)
    attnhub.plan(spec, *given)(spec, *given, out=written)
    compiled = torch.compile(saturating, backend="aot_eager", fullgraph=True)(*given, factor)
    with torch.autocast("cpu"):
        under_autocast = saturating(*given, factor)
    for out in (written, strided, compiled, under_autocast):
        assert out.dtype == FP8
        assert out.float().equal(expected.float())
    assert saturating(*(x.to("meta") for x in (*given, factor))).dtype == FP8
    with pytest.raises(SpecError, match=r"out is torch.bfloat16, but this call's is torch.float8"):
        attention(spec, *given, out=written.to(BF16))


def test_compiled_graph_takes_new_numbers_for_scales():
    def scaled(q, k, v, x):
        return attention(Spec(scales=Scales(k=x, v=-x)), q, k, v)

    compiled, (q, k, v) = torch.compile(scaled, backend="aot_eager", fullgraph=True, dynamic=True), inputs()
    for x in (0.5, 3.0, 0.0):
        torch.testing.assert_close(compiled(q, k, v, x), attention(Spec(), q, k * x, v * -x))


@pytest.mark.parametrize("shape", [(), (2,), (3, 4)])
@pytest.mark.parametrize("axes", [(0, None), (0, 0)], ids=["scales", "scales and sinks"])
def test_vmap_saturates_once_and_equals_a_loop(shape, axes):
    given, generator = inputs(BF16, FP8, FP8), torch.Generator().manual_seed(0)
    factors, sinks = torch.randn(2, *shape, generator=generator), torch.randn(2, 4, generator=generator) + 2
    expected = torch.stack([saturating(*given, factors[n], sinks[n if axes[1] == 0 else 0]).float() for n in range(2)])
    mapped = factors, sinks if axes[1] == 0 else sinks[0]
    from_torch = torch.vmap(lambda *x: saturating(*given, *x), axes)(*mapped)
    from_jax = jax.vmap(lambda *x: saturating(*map(in_jax, given), *x), axes)(*map(in_jax, mapped))
    assert (from_torch.dtype, from_jax.dtype) == (FP8, NAME)
    for out in (from_torch.float(), from_jax.astype("float32")):
        np.testing.assert_array_equal(out, expected)


def test_scales_follow_leading_batch_axes():
    q, k, v = (torch.stack([x, -x]) for x in inputs())
    factor = torch.linspace(-2, 2, 12).view(2, 3, 2)
    expected = attention(Spec(), q, k * factor[:, :, None, :, None], v)
    torch.testing.assert_close(attention(Spec(scales=Scales(k=factor)), q, k, v), expected)


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_gradients_are_refused(name):
    spec, q, k, v = WITHOUT_GRADIENTS[name]
    out, lse = attention(spec, q, k, v, return_lse=True)
    for attempt in (
        lambda: attention(spec, q.clone().requires_grad_(), k, v).float().sum().backward(),
        lambda: attnhub.attention_backward(spec, q, k, v, out, lse, out),
        lambda: jax.grad(lambda q: attention(spec, q, in_jax(k), in_jax(v)).astype("float32").sum())(in_jax(q)),
    ):
        with pytest.raises(UnsupportedError, match=f"no gradients through {name.split()[0]}"):
            attempt()


def test_gradient_of_a_scale_is_refused():
    def loss(factor, given):
        return attention(Spec(scales=Scales(v=factor)), *given).sum()

    with pytest.raises((SpecError, UnsupportedError), match="no gradient"):
        loss(torch.ones(2, requires_grad=True), inputs()).backward()
    with pytest.raises((SpecError, UnsupportedError), match="no gradient"):
        jax.grad(loss)(jnp.ones(2), [*map(in_jax, inputs())])


def test_plugin_that_declares_the_training_features_is_never_offered_these_calls(install):  # noqa: F811
    toy = install(Toy(estimates={None: 1e-12}))
    toy.capabilities = [Capabilities(dtypes={"bfloat16", "float32"}, features=FEATURES)]
    paged = Spec(layout=Paged(torch.arange(3)[:, None], torch.tensor([7, 0, 2]))), *inputs()
    for call in (*WITHOUT_GRADIENTS.values(), paged):
        attention(*call)
        attnhub.tune(*call)
        with pytest.raises(UnsupportedError, match=r"does not (support|take) (scales|float8|fp8|paged)"):
            attention(*call, backend="toy")
    assert toy.bound == []
    attention(Spec(), *inputs())
    assert toy.bound == [("forward", None)]


@pytest.mark.parametrize("method", [context_parallel.ring_attention, context_parallel.all_to_all_attention])
@pytest.mark.parametrize("name", [*WITHOUT_GRADIENTS, "Paged"])
def test_context_parallelism_refuses(method, name):
    paged = Spec(layout=Paged(np.zeros((1, 1), np.int32), np.zeros(1, np.int32))), *inputs()
    spec, *given = WITHOUT_GRADIENTS.get(name, paged)
    mesh, tokens = jax.make_mesh((2,), ("tokens",), (jax.sharding.AxisType.Auto,)), jax.P(None, "tokens")
    function = jax.shard_map(lambda *x: method(spec, *x, "tokens"), mesh=mesh, in_specs=tokens, out_specs=tokens)
    with pytest.raises(UnsupportedError, match=f"Context parallelism does not take {name.split()[0]}"):
        jax.eval_shape(function, *(in_jax(x[:, :4]) for x in given))
