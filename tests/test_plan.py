"""`attnhub.plan`, and `out=`."""

import contextlib
import functools

import pytest
import torch
from dispatch_toys import Toy, install, qkv  # noqa: F401
from torch.autograd import forward_ad

import attnhub
from attnhub import Dense, Packed, Spec, SpecError, UnsupportedError, masks
from attnhub.frameworks import torch_private

CAUSAL = Spec(mask=masks.causal())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_plan_binds_both_passes_ahead_and_runs_nothing(install, device):  # noqa: F811
    if device == "meta" and torch.accelerator.is_available():
        pytest.skip("meta tensors stand for the accelerator's")
    ran = []
    toy = install(Toy(faults={("forward", None): lambda right, *operands: ran.append(1) or right(*operands)}))
    planned = attnhub.plan(CAUSAL, *(x.to(device).requires_grad_() for x in qkv()), backend="toy")
    assert {which for which, _ in toy.bound} == {"forward", "backward"} and not ran
    toy.bound.clear()
    out = planned(CAUSAL, *(x.requires_grad_() for x in qkv()))
    out.backward(torch.ones_like(out))
    assert ran and not toy.bound


def test_plan_prepares_for_other_lengths_and_checks_the_call(install):  # noqa: F811
    planner, steady = Toy("planner", {None: 1e-3}, per_shape=True), Toy("steady", {None: 2e-3})
    install(planner, steady)
    planned = attnhub.plan(Spec(), *qkv())
    assert (len(planner.bound), len(steady.bound)) == (1, 1)
    planned(Spec(), *qkv(sq=9))
    assert (len(planner.bound), len(steady.bound)) == (1, 2)
    with pytest.raises(SpecError, match="align"):
        attnhub.plan(CAUSAL, *qkv(sq=2, sk=3))


def test_a_planned_call_notices_whatever_changes_after_repeats(install, monkeypatch):  # noqa: F811
    install(Toy(estimates={None: 1e9}, faults={("forward", None): lambda right, *x: (-right(*x)[0], None)}))
    q, k, v = qkv(sq=6, b=2)
    spec = CAUSAL.replace(sinks=torch.ones(2))
    call, planned, plain = (spec, q, k, v), attnhub.plan(spec, q, k, v), contextlib.nullcontext
    for changed, options, context in [
        ((spec.replace(scale=2.0), q, k, v), {}, plain),
        ((spec.replace(sinks=torch.zeros(2)), k, v, q), {}, plain),
        ((spec, q, k, k), {}, plain),
        ((spec, q[:1], k[:1], v[:1]), {}, plain),
        ((spec, q, k, v.mT.contiguous().mT), {}, plain),
        ((spec, q.clone().requires_grad_(), k, v), {}, plain),
        (call, {"return_lse": True}, plain),
        (call, {}, functools.partial(attnhub.use, "toy")),
        (call, {}, functools.partial(torch.autocast, "cpu")),
    ]:
        for _ in range(3):
            planned(*call)
        with context():
            expected = attnhub.attention(*changed, **options)
            for _ in range(4):
                torch.testing.assert_close(found := planned(*changed, **options), expected)
                assert found[0].requires_grad == expected[0].requires_grad
    for _ in range(3):
        planned(*call)
    with pytest.raises(SpecError, match="k must be a torch tensor"):
        planned(spec, q, None, v)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        planned(spec, forward_ad.make_dual(q, k), k, v)
    torch.testing.assert_close(torch.compile(planned, backend="eager", fullgraph=True)(*call), planned(*call))
    monkeypatch.setattr("attnhub.frameworks.torch.forward", None)  # A repeat does not come this way.
    torch.testing.assert_close(planned(*call), planned(*call))


def test_a_planned_call_still_checks_contents():
    lengths = torch.tensor([3])
    call = Spec(layout=Dense(lengths=lengths)), *qkv(sq=4)
    planned = attnhub.plan(*call)
    for _ in range(3):
        planned(*call)
    lengths += 2
    with pytest.raises(SpecError, match="lengths"):
        planned(*call)


def test_jax_plans_from_shapes_and_has_no_out(install):  # noqa: F811
    jax = pytest.importorskip("jax")
    toy, x = install(Toy()), jax.numpy.ones((1, 4, 1, 8))
    planned = attnhub.plan(CAUSAL, *[jax.ShapeDtypeStruct(x.shape, x.dtype)] * 3, backend="toy")
    assert len(toy.bound) == 1
    assert jax.numpy.allclose(planned(CAUSAL, x, x, x), 1) and len(toy.bound) == 1
    with pytest.raises(SpecError, match="torch only"):
        attnhub.attention(CAUSAL, x, x, x, out=x)


@pytest.mark.parametrize("backend", ["portable", "triton"])
@pytest.mark.parametrize("form", ["dense", "batch axes", "packed", "strided"])
def test_out_holds_the_result(backend, form, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    spec = Spec(layout=Packed(torch.tensor([0, 2, 5]))) if form == "packed" else CAUSAL
    inputs = [{"packed": x[0], "batch axes": x[None]}.get(form, x) for x in qkv(sq=5, hq=1)]
    expected = attnhub.attention(spec, *inputs, return_lse=True, backend=backend)
    room = torch.full((*inputs[0].shape[:-1], 32 if form == "strided" else 16), torch.nan)
    out, version = room[..., :16], room._version
    if backend == "triton" and form != "strided":
        monkeypatch.setattr(torch.Tensor, "copy_", None)  # Its kernels write in place.
    found = attnhub.attention(spec, *inputs, return_lse=True, backend=backend, out=out)
    assert found[0] is out and out._version > version and room[..., 16:].isnan().all()
    torch.testing.assert_close(found, expected)
    assert attnhub.attention(spec, *inputs, backend=backend).data_ptr() != out.data_ptr()


def test_out_is_checked_and_works_compiled():
    q, k, v = qkv(sq=5)
    for out, error, message in [
        (torch.zeros(1, 2, 5, 16), SpecError, "out has shape"),
        (q.double(), SpecError, "out is torch.float64"),
        (q.to("meta"), SpecError, "is on meta"),
        (q.numpy(), SpecError, "out must be a torch tensor"),
        (k, SpecError, "overlaps"),
        (q.clone().requires_grad_(), UnsupportedError, "no gradients"),
    ]:
        with pytest.raises(error, match=message):
            attnhub.attention(CAUSAL, q, k, v, out=out)
    out = torch.empty_like(q)
    torch.compile(attnhub.attention, backend="aot_eager", fullgraph=True)(CAUSAL, q, k, v, out=out)
    torch.testing.assert_close(out, attnhub.attention(CAUSAL, q, k, v))


def test_private_tensor_guard():
    x = torch.zeros(2, 2)
    same = torch_private.tensor_guard([x])
    others = x[:1], x.T, x.double(), x.to("meta"), x.clone().requires_grad_(), None
    assert same(x + 1) and not any(map(same, others))
    with torch.autocast("cpu"):
        assert not same(x)
    assert not torch.func.vmap(lambda y: y * same(x))(x + 1).any()
