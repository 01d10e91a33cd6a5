"""vmap folds its axes into the batch, and equals a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, masks, scores

N = 3
pytestmark = pytest.mark.usefixtures("quick_compiles")
_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


def dense(x):
    return Spec(
        layout=Dense("bhsd", lengths=x["lengths"]),
        mask=masks.window(x["left"], 1) & masks.custom(lambda b, h, i, j: (b + j) % 3 > 0),
        sinks=x["sinks"],
        bias=x["bias"],
        score=scores.custom(lambda s, b, h, i, j, table: s * table[b, i - j], x["table"]),
        dropout=Dropout(0.25, x["seed"]),
    )


def packed(x):
    return Spec(
        layout=Packed(x["offsets"], x["key_offsets"]),
        mask=masks.key_padding(x["keep"]) & masks.custom(lambda b, h, i, j, *, q_start: (b + q_start + j) % 4 > 0),
        sinks=x["sinks"],
        align="end",
        score=scores.alibi(x["slopes"]),
    )


def single(x):
    return Spec(mask=masks.causal() & masks.segments(x["ids"]), bias=x["bias"], sinks=x["sinks"])


# Each array has a leading axis of N examples.
CALLS = {
    dense: {
        "q": normal(N, 2, 4, 6, 4),
        "k": normal(N, 2, 2, 6, 4),
        "lengths": ints([[6, 3], [0, 5], [2, 6]]),
        "left": ints([3, 0, 2]),
        "sinks": normal(N, 4),
        "bias": normal(N, 6, 6),
        "table": normal(N, 2, 11),
        "seed": ints([5, 6, 7]),
    },
    packed: {
        "q": normal(N, 9, 2, 4),
        "k": normal(N, 8, 1, 4),
        "offsets": ints([[0, 4, 7], [2, 2, 9], [1, 5, 6]]),
        "key_offsets": ints([[0, 5, 8], [0, 3, 3], [2, 4, 7]]),
        "keep": normal(N, 8) > -1,
        "sinks": normal(N, 2),
        "slopes": normal(N, 2, 2),
    },
    single: {
        "q": normal(N, 6, 2, 4),
        "k": normal(N, 6, 2, 4),
        "ids": ints([[0, 0, 0, 1, 1, 1], [0] * 6, [0, 1, 1, 2, 2, 2]]),
        "bias": normal(N, 1, 6, 6),
        "sinks": normal(N, 2),
    },
}


def loss(build, floats, others, backend=None):
    x = floats | others
    out, lse = attnhub.attention(build(x), x["q"], x["k"], 2 * x["k"], return_lse=True, backend=backend)
    return (out**2).sum() + (lse.clip(-9) ** 2).sum(), (out, lse)


def in_torch(build, example):
    """(out, lse) and the gradients of one example."""
    x = {name: torch.tensor(array, requires_grad=array.dtype == np.float32) for name, array in example.items()}
    total, results = loss(build, x, {})
    total.backward()
    return [y.detach().numpy() for y in results], {name: y.grad.numpy() for name, y in x.items() if y.requires_grad}


def looped(build, mapped):
    examples = [{name: x[n * (name in mapped)] for name, x in CALLS[build].items()} for n in range(N)]
    return jax.tree.map(lambda *x: np.stack(x), *(in_torch(build, example) for example in examples))


def arguments(build, mapped):
    """The floats and the other arrays, mapped along their last axis, and their in_axes."""
    x = {name: np.moveaxis(x, 0, -1) if name in mapped else x[0] for name, x in CALLS[build].items()}
    floats = {name: jnp.asarray(array) for name, array in x.items() if array.dtype == np.float32}
    sides = floats, {name: array for name, array in x.items() if name not in floats}
    return sides, tuple({name: -1 if name in mapped else None for name in side} for side in sides)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5), actual, expected)


@pytest.mark.parametrize(
    ("build", "mapped", "backend"),
    [
        (dense, CALLS[dense], "portable"),
        (packed, CALLS[packed], "portable"),
        (dense, ("q", "left", "seed"), "triton"),
        (packed, ("k", "offsets"), "triton"),
    ],
    ids=["dense", "packed", "dense_on_triton", "packed_on_triton"],
)
def test_vmap_of_grad_equals_a_loop(build, mapped, backend, monkeypatch):
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    sides, in_axes = arguments(build, mapped)
    function = jax.vmap(jax.grad(lambda *x: loss(build, *x, backend), has_aux=True), in_axes)
    gradients, results = jax.jit(function)(*sides)
    assert_close((list(results), gradients), looped(build, mapped))


def test_grad_of_vmap_sums_what_is_shared_without_a_copy_for_each_example():
    mapped = ("q", "k")
    (floats, others), in_axes = arguments(single, mapped)
    function = jax.grad(lambda floats: jax.vmap(lambda *x: loss(single, *x)[0], in_axes)(floats, others).sum())
    traced = jax.jit(function).trace(floats)
    wanted = {
        name: np.moveaxis(x, 0, -1) if name in mapped else x.sum(0) for name, x in looped(single, mapped)[1].items()
    }
    assert_close(traced.lower().compile()(floats), wanted)
    assert f"[{N},1,6,6]" not in str(traced.jaxpr)


def test_nested_vmaps_may_each_map_other_arrays():
    x = {name: jnp.asarray(array) for name, array in CALLS[single].items()}

    def attend(q, ids, sinks):
        return attnhub.attention(single({"ids": ids, "sinks": sinks, "bias": x["bias"][0]}), q, x["k"][0], x["k"][1])

    nested = jax.vmap(jax.vmap(attend, (0, None, 0)), (None, 0, None))(x["q"], x["ids"][:2], x["sinks"])
    wanted = [[attend(q, ids, sinks) for q, sinks in zip(x["q"], x["sinks"], strict=True)] for ids in x["ids"][:2]]
    assert_close(nested, np.array(wanted))


def test_a_jacobian_maps_the_backward_pass_alone():
    zeros, v = jnp.zeros((4, 1, 1)), jnp.arange(1.0, 5).reshape(4, 1, 1)
    jacobian = jax.jit(jax.jacrev(lambda v: attnhub.attention(Spec(mask=masks.causal()), zeros, zeros, v)))(v)
    assert_close(jacobian.reshape(4, 4), np.tri(4) / np.arange(1, 5)[:, None])


def test_a_bad_offset_spoils_only_its_own_example():
    q, offsets = jnp.ones((2, 4, 1, 2)), ints([[0, 2, 99], [0, 2, 4]])
    out = jax.vmap(lambda q, offsets: attnhub.attention(Spec(layout=Packed(offsets)), q, q, q))(q, offsets)
    np.testing.assert_array_equal(out[..., 0, 0], [[1, 1, np.nan, np.nan], [1, 1, 1, 1]])


def test_vmap_makes_one_call_of_the_backend(monkeypatch):
    seen = []
    monkeypatch.setattr("attnhub.dispatch.history.record", lambda problem, _: seen.append((problem.which, problem.b)))
    q = jax.ShapeDtypeStruct((5, 7, 2, 3, 1, 4), jnp.float32)
    jax.jit(jax.vmap(jax.vmap(jax.grad(lambda q: attnhub.attention(Spec(), q, q, q).sum())))).lower(q)
    assert seen == [("forward", 70), ("backward", 70)]


def test_vmap_over_nothing():
    q = jnp.zeros((0, 1, 3, 1, 4))
    assert jax.vmap(jax.grad(lambda q: attnhub.attention(Spec(), q, q, q).sum()))(q).shape == q.shape
