"""What the conformance suite cannot see of `portable`: the work it skips, its memory, and its programs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnhub
from attnhub import Dense, Dropout, Packed, Paged, Spec, masks, scores
from attnhub.backends.portable import Portable
from attnhub.backends.portable.passes import Passes
from attnhub.backends.portable.torch_ops import TorchOps
from attnhub.plugin import Device


class Watch(TorchDispatchMode):
    """Counts the multiplications in matrix products, and notes the largest result of any operation."""

    products = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default):
            self.products += args[0].numel() * args[1].shape[-1]
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


class Unreadable(TorchOps):
    """Steers its loops as on a GPU, by shapes and numbers alone."""

    host = TorchOps(Device("cpu"))


def inputs(spec, tokens, b=1, hq=2, hk=1, d=4, dtype=torch.float32):
    lead = (tokens,) if isinstance(spec.layout, Packed) else (b, tokens)
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*lead, heads, d, dtype=dtype, generator=generator) for heads in (hq, hk, hk)]


def both_passes(spec, q, k, v, ops=None, device="cpu"):
    problem = attnhub.explain(spec, q, k, v, return_lse=True).problem
    passes = Passes(problem, ops or TorchOps(Device(device)))
    q, k, v, *arrays = (x.to(device) for x in (q, k, v, *spec.arrays))
    out, lse = passes.forward(q, k, v, arrays)
    return out, lse, *passes.backward(q, k, v, arrays, out, lse, out, None)[:3]


def share_visited(spec, tokens, ops=None):
    with Watch() as watch:
        both_passes(spec, *inputs(spec, tokens), ops)
    return watch.products / (7 * 2 * 4 * tokens**2)  # seven products a block, two heads, d = 4


PLACES = torch.arange(2048)
SPARSE = {
    "window": Spec(mask=masks.sliding_window(64)),
    "chunks": Spec(mask=masks.chunks(128)),
    "segments": Spec(mask=masks.segments(PLACES // 128 * 7 % 16)),
    "key_padding": Spec(mask=masks.key_padding(PLACES // 128 == 9)),
    "union": Spec(mask=masks.sliding_window(64) | masks.prefix(4)),
    "lengths": Spec(layout=Dense(kv_lengths=torch.tensor([128]))),
    "packed": Spec(layout=Packed(torch.arange(0, 2049, 8))),
    "array": Spec(mask=masks.array(PLACES[:, None] // 128 * 7 % 16 == PLACES // 128)),
    "blocks": Spec(mask=masks.blocks(torch.eye(128, dtype=torch.bool).flip(0), (16, 16))),
    "selected": Spec(mask=masks.selected((PLACES // 128 * 7 % 32).view(1, 1, -1, 1), 64)),
    "neighborhood": Spec(mask=masks.neighborhood((64, 32), 1)),
    "floats_by_head": Spec(mask=masks.custom(lambda b, h, i, j, x: abs(x[i] - x[j]) < h + 1.5, PLACES / 16)),
}


def test_every_block_is_visited_once_without_a_mask():
    assert share_visited(Spec(), 512) == 1


@pytest.mark.parametrize("name", SPARSE)
def test_hidden_blocks_are_skipped(name):
    assert share_visited(SPARSE[name], 2048) <= 1 / 8


@pytest.mark.parametrize("layout", ["bshd", Dense(lengths=torch.tensor([2000])), Packed(torch.tensor([0, 700, 2048]))])
def test_a_window_is_skipped_without_reading_arrays(layout):
    spec = Spec(layout=layout, mask=masks.sliding_window(64))
    assert share_visited(spec, 2048, Unreadable(Device("cpu"))) <= 1 / 8


OFFSETS, IDS = torch.tensor([3, 150, 150, 420, 590]), torch.arange(600) // 130
ON_DEVICE = {
    "plain": Spec(sinks=torch.tensor([0.5, -1.0]), softcap=2.0),
    "causal": Spec(mask=masks.causal()),
    "scored": Spec(score=scores.alibi(torch.ones(2)), bias=torch.eye(600), dropout=Dropout(0.5, torch.tensor(1))),
    "by_head": Spec(mask=masks.custom(lambda b, h, i, j: abs(i - j) < 200.0 * h + 1)),
    "documents": Spec(mask=masks.causal() & masks.segments(IDS)),
    "negated": Spec(mask=~(masks.causal() & masks.segments(IDS)) & masks.window(200, 200)),
    "offset": Spec(mask=masks.sliding_window(70), q_offset=torch.tensor(-200)),
    "end": Spec(layout=Dense(kv_lengths=torch.tensor([350])), mask=masks.sliding_window(70), align="end"),
    "packed_window": Spec(layout=Packed(OFFSETS), mask=masks.window(70, 5)),
    "packed_prefix": Spec(layout=Packed(OFFSETS), mask=masks.prefix(9) | masks.chunks(50)),
    "packed_cross": Spec(layout=Packed(OFFSETS, OFFSETS // 2), mask=masks.sliding_window(70), align="start"),
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_steering_by_shapes_gives_the_same_results(name):
    spec = ON_DEVICE[name]
    q, k, v = inputs(spec, 600, dtype=torch.float64)
    torch.testing.assert_close(both_passes(spec, q, k, v, Unreadable(Device("cpu"))), both_passes(spec, q, k, v))


@pytest.mark.parametrize("name", ["documents", "end", "packed_prefix", "scored"])
def test_no_contents_are_read_back_from_a_device(name):
    """Reading a meta tensor raises, as does mixing one with the host's."""
    spec = ON_DEVICE[name]
    assert all(x.is_meta for x in both_passes(spec, *inputs(spec, 600), device="meta"))


@pytest.mark.parametrize(
    ("spec", "b", "tokens"),
    [
        (Spec(mask=masks.causal()), 1, 3000),
        (Spec(), 1000, 64),
        (Spec(layout=Packed(torch.arange(0, 4097, 2))), 1, 4096),
    ],
)
def test_no_array_outgrows_the_inputs_or_one_block(spec, b, tokens):
    q, k, v = inputs(spec, tokens, b)
    with Watch() as watch:
        both_passes(spec, q, k, v)
    assert watch.largest <= max(q.numel(), 2**19)


def test_a_bias_is_sliced_and_its_gradient_is_never_expanded():
    class Gathers(Watch):
        gathered = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.gathered += function in (torch.ops.aten.index.Tensor, torch.ops.aten.index_add_.default)
            return super().__torch_dispatch__(function, types, args, kwargs)

    spec = Spec(bias=torch.zeros(1, 2, 256, 256, requires_grad=True))
    with Gathers() as watch:
        attnhub.attention(spec, *inputs(spec, 256, b=16), backend="portable").sum().backward()
    assert watch.gathered == 0 and 0 < watch.largest <= 2**19


def test_a_faulty_packed_sequence_spoils_only_itself():
    good = Spec(layout=Packed(torch.tensor([0, 3, 7, 12]), lengths=torch.tensor([3, 4, 5])))
    q, k, v = inputs(good, 12)
    passes = Passes(attnhub.explain(good, q, k, v).problem, TorchOps(Device("cpu")))
    wanted, _ = passes.forward(q, k, v, good.arrays)
    wanted[3:7] = math.nan
    out, lse = passes.forward(q, k, v, (good.arrays[0], torch.tensor([3, -1, 5])))
    torch.testing.assert_close(out, wanted, equal_nan=True)
    assert torch.equal(lse.isnan(), wanted[..., 0].T.isnan())


@pytest.mark.parametrize("offsets", [[0, 5, 15, 2, 3, 20], [0, 5, 15, 21, 17, 20], [0, 5, 15, -1, 9, 20]])
@pytest.mark.parametrize("side", ["both", "keys", "paged"])
def test_an_offset_that_falls_gives_nan_and_no_finite_wrong_row(side, offsets):
    good, offsets = torch.tensor([0, 5, 15, 16, 17, 20]), torch.tensor(offsets)
    pages = Paged(torch.arange(5)[:, None], torch.full((5,), 4), good)
    spec = Spec(layout={"both": Packed(good), "keys": Packed(good, good.clone()), "paged": pages}[side])
    q, k, v = inputs(Spec(layout=Packed(good)), 20)
    k, v = (x.view(5, 4, 1, 4) if side == "paged" else x for x in (k, v))
    problem = attnhub.explain(spec, q, k, v).problem
    forward, arrays = Portable().forward(problem, None), list(spec.arrays)
    wanted, _ = forward(q, k, v, arrays)
    arrays[problem.slots.cu_seqlens_k if side == "keys" else problem.slots.cu_seqlens] = offsets
    out, _ = forward(q, k, v, arrays)
    assert out[15:].isnan().all()
    torch.testing.assert_close(out[:15], wanted[:15])


def gradients(q, k, v, ids):
    spec = Spec(mask=masks.causal() & masks.segments(ids))
    return jax.grad(lambda *x: attnhub.attention(spec, *x, backend="portable").sum(), (0, 1, 2))(q, k, v)


def traced(tokens):
    x = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.float32)
    return jax.jit(gradients).trace(x, x, x, jax.ShapeDtypeStruct((tokens,), jnp.int32))


def test_the_jax_program_does_not_grow_with_length():
    short, long = (traced(tokens).lower().as_text().count("\n") for tokens in (2**13, 2**20))
    assert long == short


def test_jax_needs_memory_linear_in_tokens():
    tokens = 20_000
    assert traced(tokens).lower().compile().memory_analysis().temp_size_in_bytes < 12 * tokens * 2 * 64 * 4


def test_jax_skips_hidden_blocks():
    """A weight of 0 does not hide NaN, so a finite result shows that the other document's block was never read."""
    ids = jnp.arange(512) // 256
    x = jnp.where(ids == 0, jnp.nan, 1.0).reshape(1, 512, 1, 1)
    out = attnhub.attention(Spec(mask=masks.segments(ids)), x, x, x, backend="portable")
    np.testing.assert_array_equal(out[0, 256:], 1)


def test_jax_lowers_for_tpu():
    text = traced(5000).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text and "custom_call" not in text


def test_vmap_over_mask_arrays_equals_a_loop():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 1, 4), np.float32)
    ids = np.arange(300, dtype=np.int32) // np.array([[70], [300]], np.int32)
    mapped = jax.vmap(gradients, (None, None, None, 0))(jnp.asarray(q), k, v, ids)
    for n, row in enumerate(ids):
        spec, leaves = Spec(mask=masks.causal() & masks.segments(torch.tensor(row))), torch.tensor(np.stack((q, k, v)))
        attnhub.attention(spec, *leaves.requires_grad_(), backend="portable").sum().backward()
        torch.testing.assert_close(torch.tensor(np.stack(mapped)[:, n]), leaves.grad)
