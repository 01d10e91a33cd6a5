"""The traps in the frameworks' own kernels, and the private API through which `native` reaches them."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch

import attnhub
from attnhub import Spec, masks
from attnhub.backends.native import Native, torch_cudnn
from attnhub.frameworks import torch_private
from attnhub.plugin import Device, reasons_against
from attnhub_conformance import Call, reproduce

H100 = Device("cuda", "NVIDIA H100", "sm90", 132)
CAUSAL = Spec(mask=masks.causal())


def on_h100(spec, q, k, v):
    """The problems of both passes."""
    forward = dataclasses.replace(attnhub.explain(spec, q, k, v, return_lse=True).problem, device=H100)
    return forward, dataclasses.replace(forward, dout=forward.out.canonical(), features=forward.features - {"lse"})


def test_native_is_chosen_where_it_applies():
    x = torch.zeros(1, 8, 2, 4)
    report = attnhub.explain(CAUSAL, x, x, x)
    assert (report.forward, report.backward) == ("native", "native")


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_causal_with_a_nonpositive_scale_hides_keys(scale):
    q, v = torch.ones(1, 3, 1, 1), torch.arange(3.0).reshape(1, 3, 1, 1)
    assert attnhub.attention(CAUSAL.replace(scale=scale), q, q, v, backend="native").flatten().tolist() == [0, 0.5, 1]


def test_a_decoding_steps_causal_mask_hides_nothing():
    q, k = torch.zeros(1, 1, 1, 1), torch.arange(3.0).reshape(1, 3, 1, 1)
    assert attnhub.attention(CAUSAL.replace(align="end"), q, k, k, backend="native").item() == 1
    assert attnhub.attention(CAUSAL.replace(align="start"), q, k, k, backend="native").item() == 0


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sk", [9, 2**14])
def test_a_decoding_step_takes_a_groups_heads_as_queries(layout, dtype, sk):
    call = Call(b=2, sq=1, sk=sk, hk=2, group=3, d=8, dtype=dtype, layout=layout)
    assert 0 < reproduce(call, "native", "torch", "cpu") <= 1


def test_a_scale_that_underflows_float32_still_hides_keys():
    x = torch.arange(3.0).reshape(1, 3, 1, 1)
    assert attnhub.attention(CAUSAL.replace(scale=1e-50), x, x, x).flatten().tolist() == [0, 0.5, 1]


def test_16_bit_gradients_are_summed_in_float32():
    q, k, v = (torch.zeros(1, tokens, 1, 8, dtype=torch.bfloat16, requires_grad=True) for tokens in (2**17, 3, 3))
    attnhub.attention(Spec(), q, k, v, backend="native").sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 2**17 / 3))


STORAGE = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]],
    "expanded": lambda x: x[:1].expand(x.shape),
    "single": lambda x: x[:1, :, :1],
}


def stored_inputs(layout, storage):
    generator = torch.Generator().manual_seed(0)
    tensors = (torch.randn(2, 6, heads, 8, generator=generator) for heads in (4, 2, 2))
    return [STORAGE[storage](x if layout == "bshd" else x.transpose(1, 2).contiguous()) for x in tensors]


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_cpu_results_are_contiguous(layout, storage):
    results = attnhub.attention(Spec(layout=layout), *stored_inputs(layout, storage), return_lse=True, backend="native")
    assert all(x.is_contiguous() for x in results)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_cudnn_is_shown_the_right_values_with_plain_strides(layout, storage, monkeypatch):
    """The CPU's kernel stands in for cuDNN, with out allocated as torch allocates cuDNN's."""

    def forward(q, k, v, bias, with_lse, dropout, causal, *, scale):
        assert all(0 not in x.stride() for x in (q, k, v))
        out, lse = torch_private.cpu_flash(q, k, v, dropout, causal, scale=scale)
        return torch.empty_like(q).copy_(out), lse.contiguous()[..., None]

    def backward(dout, q, k, v, out, lse, *rest, scale):
        assert dout.stride() == out.stride()
        return torch_private.cpu_flash_backward(dout, q, k, v, out, lse.squeeze(3), *rest[-2:], scale=scale)

    monkeypatch.setattr(torch_cudnn, "cudnn", forward)
    monkeypatch.setattr(torch_cudnn, "cudnn_backward", backward)
    spec, inputs = CAUSAL.replace(layout=layout), stored_inputs(layout, storage)
    first, second = on_h100(spec, *inputs)
    out, lse = torch_cudnn.bind_forward(first)(*inputs, ())
    dout = STORAGE["transposed"](out)
    gradients = torch_cudnn.bind_backward(second)(*inputs, (), out, lse, dout, None)
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close((out, lse), attnhub.attention(spec, *inputs, return_lse=True, backend="portable"))
    wanted = attnhub.attention_backward(spec, *inputs, out, lse, dout, backend="portable")
    torch.testing.assert_close(gradients[:3], wanted[:3])


def test_torch_still_has_these_cudnn_operators():
    """On the meta device they check their arguments and shape their results."""
    q, k = (torch.zeros(2, 128, heads, 8, dtype=torch.float16) for heads in (4, 2))
    first, second = on_h100(CAUSAL, q, k, k)
    q, k = q.to("meta"), k.to("meta")
    out, lse = Native().forward(first, None)(q, k, k, ())
    gradients = Native().backward(second, None)(q, k, k, (), out, lse, out, None)
    assert [x.shape for x in (out, lse, *gradients[:3])] == [q.shape, (2, 4, 128), q.shape, k.shape, k.shape]


@pytest.mark.parametrize(
    ("shape", "sk", "forward", "backward"),
    [
        ((2, 256, 2, 64), 128, True, True),
        ((2, 128, 2, 64), 129, True, False),
        ((2, 1, 2, 64), 128, False, False),
        ((2, 128, 2, 64), 1, False, False),
        ((2**16, 128, 2, 64), 128, False, False),
        ((2, 128, 2, 60), 128, False, False),
        ((2, 128, 2, 256), 128, False, False),
    ],
)
def test_cudnn_is_declared_only_within_its_limits(shape, sk, forward, backward):
    q, k = (torch.zeros(shape[3], dtype=torch.float16).expand(shape[0], s, *shape[2:]) for s in (shape[1], sk))
    covered = [not reasons_against(Native.capabilities, problem) for problem in on_h100(Spec(), q, k, k)]
    assert covered == [forward, backward]


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_jax_lowers_to_cudnn_under_vmap_of_an_inner_axis(layout, monkeypatch):
    monkeypatch.setattr("attnhub.frameworks.jax_devices.target", lambda *_: H100)
    q, k = (jnp.zeros((2, 128, heads, 8) if layout == "bshd" else (2, heads, 128, 8), jnp.bfloat16) for heads in (4, 2))

    def total(q):
        return attnhub.attention(CAUSAL.replace(layout=layout), q, k, k, backend="native").sum()

    text = (
        jax.jit(jax.vmap(jax.grad(total), 2)).trace(jnp.stack([q] * 3, 2)).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert text.count("__cudnn$fmhaSoftmax(") == text.count("__cudnn$fmhaSoftmaxBackward") == 1
