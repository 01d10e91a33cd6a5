"""Sharded batch and head axes run in place, on eight simulated devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import AxisType, NamedSharding

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, masks, scores
from attnhub.spec.problem import Device

pytestmark = pytest.mark.usefixtures("quick_compiles")
_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind))


def everything(x):
    return Spec(
        layout=Dense(lengths=x["lengths"]),
        mask=masks.segments(x["ids"]) & masks.custom(lambda b, h, i, j: (b + 2 * h + j) % 5 > 0),
        sinks=x["sinks"],
        bias=x["bias"],
        score=scores.custom(lambda s, b, h, i, j, table: s * table[h // 2, i - j], x["table"]),
        dropout=Dropout(0.25, 7),
    )


def plain(x):
    return Spec(mask=masks.causal(), sinks=x["sinks"], bias=x["bias"])


def packed(x):
    return Spec(layout=Packed(x["offsets"]), mask=masks.causal(), score=scores.alibi(x["slopes"]))


def loss(build, floats, others):
    x = floats | others
    out, lse = attnhub.attention(build(x), x["q"], x["k"], x["v"], return_lse=True)
    return (out**2).sum() + (lse.clip(-9) ** 2).sum()


def inputs(b=(4,), hk=4):
    floats = {"q": normal(*b, 6, 8, 4), "k": normal(*b, 6, hk, 4), "v": normal(*b, 6, hk, 4)}
    return floats | {"sinks": normal(8), "bias": normal(*[1] * len(b), 8, 6, 6)}


def in_torch(build, floats, others):
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
    loss(build, leaves, {name: torch.tensor(x) for name, x in others.items()}).backward()
    return {name: x.grad.numpy() for name, x in leaves.items()}


def placed(arrays, mesh, **specs):
    return {name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P()))) for name, x in arrays.items()}


def check(function, floats, others, wanted):
    """The gradients are right, and the only arrays that travel are sums."""
    shardings = {name: x.sharding for name, x in floats.items()}
    compiled = jax.jit(jax.grad(function), out_shardings=shardings).lower(floats, others).compile()
    moved = re.findall(r"= (\S+) (?:all-gather|all-to-all|collective-permute)", compiled.as_text())
    assert not [shape for shape in moved if re.search(r",4\]", shape)]  # q, k and v end in the head size
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=5e-5), compiled(floats, others), wanted)


BOTH = P("data", None, "model")


def test_every_feature_sees_the_whole_calls_b_and_h():
    floats = inputs() | {"table": normal(4, 11)}
    others = {"lengths": np.array([6, 3, 0, 5], np.int32), "ids": _random.integers(0, 2, (4, 6), np.int32)}
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        sharded = placed(floats, mesh, q=BOTH, k=BOTH, v=BOTH), placed(others, mesh, ids=P("data"))
        check(lambda *x: loss(everything, *x), *sharded, in_torch(everything, floats, others))


def test_query_heads_may_be_split_further_than_key_heads():
    floats, mesh = inputs(hk=2), jax.make_mesh((2, 2, 2), ("data", "kv", "group"), (AxisType.Auto,) * 3)
    sharded = placed(floats, mesh, q=P("data", None, ("kv", "group")), k=P("data", None, "kv"), v=P("data", None, "kv"))
    check(lambda *x: loss(plain, *x), sharded, {}, in_torch(plain, floats, {}))


def test_packed_heads():
    floats = {name: normal(9, 4, 4) for name in "qkv"} | {"slopes": normal(4)}
    others, heads = {"offsets": np.array([0, 4, 8], np.int32)}, P(None, "model")
    sharded = placed(floats, mesh_of(), q=heads, k=heads, v=heads)
    check(lambda *x: loss(packed, *x), sharded, others, in_torch(packed, floats, others))


def test_a_vmapped_axis_may_be_sharded():
    floats = inputs()

    def mapped(floats, others):
        in_axes = {name: 0 if name in "qkv" else None for name in floats}
        return jax.vmap(lambda x: loss(plain, x | {"bias": x["bias"][0]}, {}), (in_axes,))(floats).sum()

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        check(mapped, placed(floats, mesh, q=BOTH, k=BOTH, v=BOTH), {}, in_torch(plain, floats, {}))


def test_the_first_of_several_batch_axes_may_be_sharded():
    floats = inputs(b=(2, 3)) | {"bias": normal(2, 1, 1, 6, 6)}
    sharded = placed(floats, mesh_of(), q=P("data"), k=P("data"), v=P("data"), bias=P("data"))
    check(lambda *x: loss(plain, *x), sharded, {}, in_torch(plain, floats, {}))


def test_sharded_tokens_are_gathered():
    x = normal(2, 8, 2, 4)
    sharded = jax.device_put(x, NamedSharding(mesh_of(), P("data", "model")))
    outs = [attnhub.attention(Spec(mask=masks.causal()), y, y, y) for y in (sharded, torch.tensor(x))]
    np.testing.assert_allclose(*outs, atol=1e-5)


@pytest.mark.parametrize(("backend", "manual"), [("portable", {"data"}), ("triton", {"data", "model"})])
def test_shard_map_sums_a_replicated_arrays_gradient(backend, manual, monkeypatch):
    """Axes that it leaves to XLA run in place too."""
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    floats = inputs(b=(2,))
    mesh = mesh_of() if backend == "portable" else jax.make_mesh((2, 1), ("data", "model"), (AxisType.Auto,) * 2)
    in_specs = {name: P("data") if name in "qkv" else P() for name in floats}

    def local(x):
        with attnhub.use(backend):
            return jax.lax.psum(loss(plain, x, {}), "data")

    total = jax.shard_map(local, mesh=mesh, in_specs=(in_specs,), out_specs=P(), axis_names=manual)
    spec = P("data") if "model" in manual else BOTH
    check(lambda x, _: total(x), placed(floats, mesh, q=spec, k=spec, v=spec), {}, in_torch(plain, floats, {}))


def test_programs_differ_where_only_the_mask_does():
    """Or JAX's cache on disk could hand one the other's executable."""
    x = jax.device_put(normal(2, 8, 2, 4), NamedSharding(mesh_of(), P("data")))

    def text(size):
        lowered = jax.jit(lambda x: attnhub.attention(Spec(mask=masks.sliding_window(size)), x, x, x)).lower(x)
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    assert text(3) == text(3) != text(4)


def test_a_gpus_kernel_is_lowered_for_one_shard(monkeypatch):
    h100 = Device("cuda", "NVIDIA H100", "sm90", 132)
    monkeypatch.setattr("attnhub.frameworks.jax_devices.target", lambda *_: h100)
    x = jax.device_put(jnp.zeros((2, 128, 4, 8), jnp.bfloat16), NamedSharding(mesh_of(), BOTH))
    local = jax.shard_map(
        jax.grad(lambda x: attnhub.attention(Spec(), x, x, x, backend="native").sum()),
        mesh=mesh_of(),
        in_specs=BOTH,
        out_specs=BOTH,
    )
    text = jax.jit(local).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"__cudnn\$fmhaSoftmaxBackward.*tensor<1x128x1x8xbf16>", text)
