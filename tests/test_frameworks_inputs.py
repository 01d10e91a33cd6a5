"""What both frameworks do to a call before a backend sees it: seeds, batch axes, and which arrays get gradients."""
# ruff: noqa: F811 (a fixture is imported)

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dispatch_toys import Toy, install, qkv  # noqa: F401
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub import Dense, Dropout, Spec, SpecError, UnsupportedError, masks, scores
from attnhub.plugin import FEATURES

BIG = 2**64 - 5 - 2**40


def dropped(seed, x, **options):
    return attnhub.attention(Spec(dropout=Dropout(0.5, seed)), x, x, x, **options)


def test_every_kind_of_seed_drops_the_same_entries_and_none_is_a_new_call(install):
    toy, x = install(Toy()), qkv(8)[0]
    assert not torch.allclose(dropped(7, x, backend="toy"), dropped(7 + 2**32, x, backend="toy"))
    dropped(None, x, backend="toy")
    for seed in (torch.tensor(BIG - 2**64), BIG - 2**64):
        assert torch.equal(dropped(seed, x, backend="toy"), dropped(BIG, x, backend="toy"))
    assert len(toy.bound) == 1
    raw = np.array(divmod(BIG, 2**32), np.uint32)
    for seed, same in ((BIG, BIG), (raw, BIG), (jnp.asarray(raw), BIG), (jax.random.key(7), 7)):
        got = dropped(seed, jnp.asarray(x.numpy()), backend="toy")
        np.testing.assert_allclose(got, dropped(same, x, backend="toy"), atol=1e-5)
    assert len(toy.bound) == 2


def test_a_key_of_another_generator_serves_under_jit():
    run, x = jax.jit(dropped), jnp.asarray(qkv(8)[0].numpy())
    first, second = (run(jax.random.key(n, impl="rbg"), x) for n in (1, 2))
    assert not np.allclose(first, second)


def test_the_seed_is_a_specs_last_array():
    seed, other = torch.tensor(1), torch.ones(2)
    assert Spec(dropout=Dropout(0.1, seed), sinks=other, bias=other, score=scores.alibi(other)).arrays[-1] is seed


def test_a_drawn_seed_follows_torchs_generator_through_checkpointing():
    x, found = qkv(8)[0].requires_grad_(), []
    for run in (dropped, lambda *given: checkpoint(dropped, *given, use_reentrant=False)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(run(None, x).square().sum(), x))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert not torch.equal(dropped(None, x), dropped(None, x))


def test_a_seed_is_required_where_none_can_be_drawn():
    x = qkv(8)[0]
    with pytest.raises(SpecError, match="needs the seed that the forward call"):
        attnhub.attention_backward(Spec(dropout=Dropout(0.5)), x, x, x, x, torch.zeros(1, 2, 8), x)
    with pytest.raises(SpecError, match="JAX has no global generator"):
        dropped(None, jnp.asarray(x.numpy()))
    with pytest.raises(SpecError, match=r"keys of shape \[2\]"):
        dropped(jax.random.split(jax.random.key(0)), jnp.asarray(x.numpy()))


@pytest.mark.parametrize(
    ("batch", "convert"), [((), torch.tensor), ((2, 3), torch.tensor), ((2, 0), torch.tensor), ((2, 3), jnp.asarray)]
)
def test_batch_axes_act_as_one(batch, convert):
    generator = np.random.default_rng(0)
    x, lengths = generator.standard_normal((*batch, 5, 2, 4), np.float32), generator.integers(1, 6, batch, np.int32)
    bias = generator.standard_normal((*batch[:1], *[1] * len(batch[1:]), 2, 5, 5), np.float32)

    def run(convert, x, lengths, bias):
        x, lengths, bias = (convert(np.array(array)) for array in (x, lengths, bias))
        spec = Spec(layout=Dense(lengths=lengths), mask=masks.prefix(lengths - 1), bias=bias)
        out, lse = attnhub.attention(spec, x, x, x, return_lse=True)
        *gradients, _, (dbias,) = attnhub.attention_backward(spec, x, x, x, out, lse, x, lse)
        return [np.asarray(result) for result in (out, lse, *gradients)], np.asarray(dbias)

    got, dbias = run(convert, x, lengths, bias)
    whole = np.broadcast_to(bias, (*batch, 2, 5, 5))
    wanted, dwhole = run(torch.tensor, x.reshape(-1, 5, 2, 4), np.ravel(lengths), whole.reshape(-1, 2, 5, 5))
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other.reshape(*batch, *other.shape[1:]), atol=1e-5, strict=True)
    dwhole = dwhole.reshape(whole.shape).sum(tuple(range(1, len(batch))), keepdims=True)
    np.testing.assert_allclose(dbias, dwhole, atol=1e-5, strict=True)


def test_explain_names_what_flattening_copies():
    x = torch.zeros(2, 1, 3, 5, 2, 4)
    assert attnhub.explain(Spec(), x, x[:1].expand_as(x), x[:1, :, :1].expand_as(x)).copied == ("k",)


def test_only_the_gradients_asked_for_are_needed_and_the_forward_call_refuses(install):
    toy = Toy()
    toy.capabilities = [dataclasses.replace(toy.capabilities[0], features=FEATURES - {"scattered_gradients"})]
    install(toy)

    def total(slopes, bias, x):
        return attnhub.attention(Spec(score=scores.alibi(slopes), bias=bias), x, x, x, backend="toy").sum()

    inputs = [torch.ones(2), torch.zeros(8, 8), qkv(8)[0]]
    in_jax = [jnp.asarray(x.numpy()) for x in inputs]
    total(inputs[0], inputs[1].requires_grad_(), inputs[2]).backward()
    np.testing.assert_allclose(jax.grad(total, 1)(*in_jax), inputs[1].grad, atol=1e-5)
    with pytest.raises(UnsupportedError, match="scattered_gradients"):
        total(inputs[0].requires_grad_(), *inputs[1:])
    with pytest.raises(UnsupportedError, match="scattered_gradients"):
        jax.vjp(total, *in_jax)


def test_an_array_that_only_a_mask_reads_has_no_gradient():
    def total(places, x):
        mask = masks.custom(lambda b, h, i, j, at: at[i] < at[j], places)
        return attnhub.attention(Spec(mask=mask), x, x, x).sum()

    with pytest.raises(SpecError, match="custom mask's array 0 has no gradient"):
        total(torch.ones(8, requires_grad=True), qkv(8)[0])
    with pytest.raises(SpecError, match="custom mask's array 0 has no gradient"):
        jax.grad(total)(jnp.ones(8), jnp.ones((1, 8, 2, 4)))


def test_a_misaligned_array_is_described_as_such():
    storage = torch.zeros(68)
    biases = (storage[start : start + 64].view(8, 8) for start in (0, 1, 4))
    problems = [attnhub.explain(Spec(bias=bias), *qkv(8)).problem for bias in biases]
    assert [problem.arrays[0].aligned for problem in problems] == [True, False, True]


def test_a_blocked_import_is_no_framework(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SpecError, match="q must be a torch tensor or a JAX array"):
        attnhub.attention(Spec(), [], [], [])
