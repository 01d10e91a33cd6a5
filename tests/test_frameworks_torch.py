"""attention among torch's other features."""

import contextlib

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub import Spec, SpecError, UnsupportedError, masks
from attnhub.frameworks import torch_private

CAUSAL = Spec(mask=masks.causal())


def inputs(tokens=5):
    """q, k, v and sinks."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, tokens, 2, 8)] * 3 + [(2,)]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def with_sinks(q, k, v, sinks):
    return attnhub.attention(CAUSAL.replace(sinks=sinks), q, k, v)


def without_sinks(q, k, v, sinks):
    """Plain enough for the native backend."""
    return attnhub.attention(CAUSAL, q, k, v) * sinks.sum()


def results(function, tokens=5):
    leaves = inputs(tokens)
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


both_calls = pytest.mark.parametrize("attend", [with_sinks, without_sinks])


def test_gradients_match_finite_differences():
    def function(q, k, v, sinks):
        return attnhub.attention(CAUSAL.replace(sinks=sinks), q, k, v, return_lse=True)

    assert torch.autograd.gradcheck(function, [x.double() for x in inputs(3)], fast_mode=True)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_casts_inputs_and_keeps_lse_and_gradients_wide(backward_inside):
    q, k, v, _ = inputs()
    v = v.bfloat16()
    expected = attnhub.attention(CAUSAL, q.bfloat16(), k.bfloat16(), v)
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = attnhub.attention(CAUSAL, q, k, v, return_lse=True)
        assert attnhub.explain(CAUSAL, q, k, v).problem.dtype == "bfloat16"
    with torch.autocast("cpu", torch.bfloat16, enabled=backward_inside):
        gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.dtype for x in (out, lse, *gradients)] == [v.dtype, q.dtype, q.dtype, k.dtype, v.dtype]
    torch.testing.assert_close((out, *gradients), (expected, *torch.autograd.grad(expected.sum(), (q, k, v))))
    with pytest.raises(SpecError, match="one dtype"):
        attnhub.attention(CAUSAL, q, k, v)


def test_autocast_leaves_float64():
    with torch.autocast("cpu", torch.bfloat16):
        assert with_sinks(*(x.double() for x in inputs())).dtype == torch.float64


@both_calls
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(attend, reentrant):
    leaves = inputs()
    out = checkpoint(attend, *leaves, use_reentrant=reentrant)
    out.square().sum().backward()
    torch.testing.assert_close((out, *(x.grad for x in leaves)), results(attend))


@both_calls
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_does_not_spoil_training(attend, mode):
    with mode():
        out = attend(*inputs(7))
    assert not out.requires_grad
    torch.testing.assert_close(out, results(attend, 7)[0])


@both_calls
@pytest.mark.parametrize("store", [torch.clone, lambda x: x.mT.contiguous().mT if x.ndim > 1 else x])
def test_saved_tensor_hooks_may_change_strides(attend, store):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), store):
        hooked = results(attend)
    torch.testing.assert_close(hooked, results(attend))


@pytest.mark.parametrize("wanted", range(4))
def test_one_input_alone_gets_its_gradient(wanted):
    leaves = [x.requires_grad_(n == wanted) for n, x in enumerate(inputs())]
    with_sinks(*leaves).square().sum().backward()
    torch.testing.assert_close(leaves[wanted].grad, results(with_sinks)[1 + wanted])


def test_array_changed_before_the_backward_pass_raises():
    q, k, v, _ = inputs()
    size = torch.tensor(2)
    out = attnhub.attention(Spec(mask=masks.chunks(size)), q, k, v)
    size += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_attention_backward_gives_autograds_gradients():
    q, k, v, sinks = inputs()
    spec = CAUSAL.replace(sinks=sinks)
    out, lse = attnhub.attention(spec, q, k, v, return_lse=True)
    gradients = attnhub.attention_backward(spec, q, k, v, out, lse, 2 * out)
    torch.testing.assert_close(gradients[:4], results(with_sinks)[1:])
    for dout in (out[:, 1:], out.half()):  # A call that has run once is checked again.
        with pytest.raises(attnhub.SpecError, match="dout is"):
            attnhub.attention_backward(spec, q, k, v, out, lse, dout)


@both_calls
def test_second_derivative_raises(attend):
    leaves = inputs()
    (dq,) = torch.autograd.grad(attend(*leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(UnsupportedError, match="second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize("dual", [0, 3])
def test_forward_mode_derivative_raises(dual):
    leaves = [x.detach() for x in inputs()]
    with forward_ad.dual_level():
        leaves[dual] = forward_ad.make_dual(leaves[dual], leaves[dual].clone())
        with pytest.raises(UnsupportedError, match="forward-mode"):
            with_sinks(*leaves)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (0, lambda x: x.numpy(), SpecError, "q must be a torch tensor or a JAX array, got numpy.ndarray"),
        (1, lambda x: None, SpecError, "k must be a torch tensor, as q is, got builtins.NoneType"),
        (2, lambda x: x.tolist(), SpecError, "v must be a torch tensor, as q is, got builtins.list"),
        (3, lambda x: np.zeros(2), SpecError, "must be a torch tensor, as q is, got numpy.ndarray"),
        (1, lambda x: x.to("meta"), SpecError, "k.* is on meta, but q is on cpu"),
        (3, lambda x: x.to("meta"), SpecError, r"shape \[2\], is on meta, but q is on cpu"),
        (2, lambda x: x.to_sparse(), UnsupportedError, "v is not a plain strided tensor"),
    ],
)
def test_wrong_type_or_device_is_named(mode, place, spoil, error, message):
    leaves = [x.detach() for x in inputs()]
    with_sinks(*leaves)
    leaves[place] = spoil(leaves[place])
    with mode(), pytest.raises(error, match=message):
        with_sinks(*leaves)


def test_parameters_are_tensors():
    torch.testing.assert_close(with_sinks(*map(torch.nn.Parameter, inputs())), with_sinks(*inputs()))


def test_deterministic_switch_reaches_the_call():
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in attnhub.explain(CAUSAL, *inputs()[:3]).problem.features
    finally:
        torch.use_deterministic_algorithms(False)


def test_argument_beats_use_and_use_beats_the_variable(monkeypatch):
    def chosen(**named):
        return attnhub.explain(CAUSAL, *inputs()[:3], **named).forward

    monkeypatch.setenv("ATTNHUB_BACKEND", "portable")
    with attnhub.use("native"):
        assert (chosen(), chosen(backend="portable")) == ("native", "portable")
        with attnhub.use("portable"):
            assert chosen() == "portable"
        assert chosen() == "native"
    assert chosen() == "portable"


def test_named_backend_that_cannot_run_a_repeated_call_raises(monkeypatch):
    q, k, v, _ = inputs()
    spec = Spec(mask=masks.chunks(2), softcap=1.0, out_dtype="float16")
    attnhub.attention(spec, q, k, v)
    with pytest.raises(UnsupportedError, match=r"'native'.*out_dtype.*softcap"), attnhub.use("native"):
        attnhub.attention(spec, q, k, v)
    attnhub.attention(spec, q, k, v)
    monkeypatch.setenv("ATTNHUB_BACKEND", "native")
    with pytest.raises(UnsupportedError, match="'native'"):
        attnhub.attention(spec, q, k, v)


def test_unknown_backend_lists_the_known_ones(monkeypatch):
    with pytest.raises(SpecError, match=r"'flash'.*portable"), attnhub.use("flash"):
        pass
    monkeypatch.setenv("ATTNHUB_BACKEND", "flash")
    with pytest.raises(SpecError, match=r"'flash'.*portable"):
        with_sinks(*inputs())


def test_private_any_autocast():
    with torch.autocast("cpu"):
        assert torch_private.any_autocast()
    assert not torch_private.any_autocast()


def test_private_empty_on_gpu():
    if torch.cuda.is_available():
        found = torch_private.empty_on_gpu((2, 3), (3, 1), torch.int8)
        assert (found.shape, found.stride(), found.dtype, found.is_cuda) == ((2, 3), (3, 1), torch.int8, True)
    else:
        with pytest.raises(RuntimeError, match="PyTuple"):  # raised before the driver is needed
            torch_private.empty_on_gpu([2, 3], [3, 1], torch.int8)


def test_private_forward_mode():
    with forward_ad.dual_level():
        assert torch_private.forward_mode()
    assert not torch_private.forward_mode()


def test_private_plain_apply():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(torch_private.plain_apply(Double)(x), x) == (2,)


def test_private_is_plain():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            return NotImplemented

    x = torch.zeros(2, 2)
    seen = [torch_private.is_plain(one) for one in (x, torch.nn.Parameter(x), Wrapper(x))]
    torch.func.vmap(lambda row: seen.append(torch_private.is_plain(row)) or row)(x)
    assert seen == [True, True, False, False]


def test_private_register_pytree_node():
    class Box(list):
        pass

    torch_private.register_pytree_node(Box, lambda box: (list(box), None), lambda leaves, _: Box(leaves))
    assert torch.func.vmap(lambda box: box[0] + 1)(Box([torch.zeros(2)])).tolist() == [1, 1]


def test_private_cpu_flash_and_its_backward():
    q, k, v = (x.transpose(1, 2) for x in inputs()[:3])
    scores = (q @ k.mT / 2).masked_fill(~torch.ones(5, 5, dtype=torch.bool).tril(), -torch.inf)
    expected = scores.softmax(-1) @ v
    out, lse = torch_private.cpu_flash(q, k, v, 0.0, True, scale=0.5)
    gradients = torch_private.cpu_flash_backward(v, q, k, v, out, lse, 0.0, True, scale=0.5)
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (q, k, v), v))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build of torch has no CUDA")
def test_private_current_stream():
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream(0)):
            assert torch_private.current_stream(0) == stream.cuda_stream
    else:
        with pytest.raises(RuntimeError, match="invalid argument"):  # raised before the driver is needed
            torch_private.current_stream("no index")


def test_private_cudnn_and_its_backward_take_these_arguments():
    x = torch.empty(2, 3, 16, 64, dtype=torch.float16, device="meta")
    out, lse, _, _, _, _, seed, offset, _ = torch_private.cudnn(x, x, x, None, True, 0.0, True, scale=0.5)
    unused = seed, offset, None, None, None
    gradients = torch_private.cudnn_backward(x, x, x, x, out, lse, *unused, 16, 16, 0.0, True, scale=0.5)
    assert [one.shape for one in (out, *gradients)] == [x.shape] * 4
    assert (lse.numel(), lse.dtype) == (2 * 3 * 16, torch.float32)
