"""attention under torch.func's transforms equals a Python loop."""

import pytest
import torch
from dispatch_toys import Toy, install  # noqa: F401
from torch.func import grad, jacfwd, jacrev, vmap

import attnhub
from attnhub import Dense, Dropout, Packed, Paged, Spec, SpecError, UnsupportedError, masks, scores
from attnhub.frameworks import torch_eager, torch_private

CAUSAL = Spec(mask=masks.causal())


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def looped(function, places):
    def loop(*arguments):
        each = [
            function(*(x if at is None else x.select(at, n) for x, at in zip(arguments, places, strict=True)))
            for n in range(3)
        ]
        return tuple(map(torch.stack, zip(*each, strict=True)))

    return loop


SINKS = normal(4)
SPECS = {  # each from an array, of which there are three
    "sinks": (lambda x: CAUSAL.replace(sinks=x), normal(3, 4)),
    "bias": (lambda x: Spec(bias=x), normal(3, 5, 5)),
    "score that reads b": (
        lambda x: Spec(score=scores.custom(lambda s, b, h, i, j, w: s * w[b] + b * j, x)),
        normal(3, 2),
    ),
    "lengths": (lambda x: Spec(layout=Dense(lengths=x), sinks=SINKS), torch.tensor([[5, 2], [1, 4], [3, 3]])),
    "dropout": (lambda x: Spec(dropout=Dropout(0.3, x)), torch.arange(3)),
    "packed": (
        lambda x: Spec(layout=Packed(x), mask=masks.causal(), sinks=SINKS),
        torch.tensor([[0, 4, 10], [2, 3, 9], [0, 0, 10]]),
    ),
    "packed with sinks": (
        lambda x: Spec(layout=Packed(torch.tensor([1, 4, 9]), lengths=torch.tensor([2, 5])), sinks=x),
        normal(3, 4),
    ),
}


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("places", [(0, 0, 0), (2, None, None), (None, None, 0)])
def test_vmap_with_gradients_inside_and_outside(name, places):
    build, arrays = SPECS[name]

    def attend(q, k, x):
        q, k = (q.flatten(0, 1), k.flatten(0, 1)) if "packed" in name else (q, k)
        return attnhub.attention(build(x), q, k, k.cos(), return_lse=True)

    def loss(function):
        def total(*arguments):
            out, lse = function(*arguments)
            return out.square().sum() + lse.clamp(-9).sin().sum()

        return total

    every = normal(3, 2, 5, 4, 8), normal(3, 2, 5, 2, 8), arrays
    arguments = [x[0] if at is None else x.movedim(0, at) for x, at in zip(every, places, strict=True)]
    learned = (0, 1, 2) if arrays.is_floating_point() else (0, 1)

    def by_autograd(function):
        def gradients(*given):
            leaves = [x.detach().requires_grad_(n in learned) for n, x in enumerate(given)]
            return torch.autograd.grad(loss(function)(*leaves), leaves[: len(learned)])

        return gradients

    mapped, loop = vmap(attend, places), looped(attend, places)
    torch.testing.assert_close(mapped(*arguments), loop(*arguments))
    summed = by_autograd(loop)(*arguments)
    torch.testing.assert_close(
        (grad(loss(mapped), learned)(*arguments), by_autograd(mapped)(*arguments)), (summed,) * 2
    )
    each = vmap(grad(loss(attend), learned), places)(*arguments)
    torch.testing.assert_close(each, looped(by_autograd(attend), places)(*arguments))


def test_nested_vmaps_are_one_launch(install):  # noqa: F811
    shapes = []
    toy = install(Toy(faults={("forward", None): lambda right, q, *rest: shapes.append(q.shape) or right(q, *rest)}))
    q, keep = normal(3, 2, 5, 1, 8).float(), normal(2, 5) > 0

    def attend(q, keep, backend=toy.name):
        return attnhub.attention(Spec(mask=masks.key_padding(keep)), q, q, q, backend=backend)

    expected = torch.stack([attend(x, keep, "portable") for x in q])
    torch.testing.assert_close(vmap(vmap(attend), (0, None))(q, keep), expected)
    assert shapes == [(6, 5, 1, 8)]


@pytest.mark.parametrize("pools", [None, 0])
@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 1, 4])])
def test_vmap_over_pages_is_one_call_that_copies_no_shared_pool(pools, offsets, monkeypatch):
    def attend(q, k, table, sinks):
        spec = Spec(layout=Paged(table, torch.tensor([3, 4]), offsets), mask=masks.causal(), sinks=sinks)
        return attnhub.attention(spec, q if offsets is None else q.flatten(0, 1), k, k, return_lse=True)

    k, tables = normal(3, 5, 2, 2, 8), torch.arange(12).view(3, 2, 2) % 5
    arguments, places = (normal(3, 2, 2, 4, 8), k if pools == 0 else k[0], tables, normal(3, 4)), (0, pools, 0, 0)
    wanted, forward, seen = looped(attend, places)(*arguments), torch_eager.forward, []
    monkeypatch.setattr(torch_eager, "forward", lambda *call: seen.append(call[2].data_ptr()) or forward(*call))
    torch.testing.assert_close(vmap(attend, places)(*arguments), wanted)
    assert seen == [k.data_ptr()]


def test_jacobian_empty_map_and_drawn_seeds():
    x = normal(1, 3, 1, 4)

    def attend(x, spec=CAUSAL):
        return attnhub.attention(spec, x, x, x)

    torch.testing.assert_close(jacrev(attend)(x), torch.autograd.functional.jacobian(attend, x))
    assert vmap(grad(lambda x: attend(x).sum()))(x[None][:0]).shape == (0, *x.shape)
    for randomness in ("same", "different"):
        out = vmap(attend, randomness=randomness)(
            normal(9, 1, 4).expand(2, -1, -1, -1), spec=Spec(dropout=Dropout(0.5))
        )
        assert out[0].equal(out[1]) == (randomness == "same")


@pytest.mark.parametrize(("transform", "message"), [(jacfwd, "forward-mode"), (lambda f: jacrev(grad(f)), "second")])
def test_other_derivatives_raise(transform, message):
    with pytest.raises(UnsupportedError, match=message):
        transform(lambda x: attnhub.attention(CAUSAL, x, x, x).sum())(normal(1, 2, 1, 8))


def test_wrong_calls_are_named_in_one_examples_terms():
    with pytest.raises(SpecError, match=r"sinks has shape \[3\]"):
        vmap(lambda x, sinks: attnhub.attention(Spec(sinks=sinks), x, x, x))(normal(5, 1, 2, 2, 8), normal(5, 3))
    with pytest.raises(SpecError, match=r"cu_seqlens\[2\] is 1\. .* \[0, 4\]"):
        offsets = torch.tensor([[0, 2, 4], [0, 2, 1]])
        vmap(lambda x, offsets: attnhub.attention(Spec(layout=Packed(offsets)), x, x, x))(normal(2, 4, 1, 8), offsets)


def test_private_transforming_and_below_autograd():
    x = torch.ones(1, requires_grad=True)
    assert vmap(lambda x: x * torch_private.transforming())(x) == 1 and not torch_private.transforming()
    with torch_private.below_autograd():
        assert not (x + 1).requires_grad
