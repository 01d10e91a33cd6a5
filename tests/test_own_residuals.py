"""A candidate that is right only for a call's own out and lse runs in training, and never for `attention_backward`."""

import jax
import jax.numpy as jnp
import pytest
import torch
from dispatch_toys import Toy, install, qkv  # noqa: F401

import attnhub
from attnhub import Spec
from attnhub.dispatch import families
from attnhub.plugin import Gradients

OWN, ANY = 1.0, 2.0


class Marking(Toy):
    """Its gradients say which candidate ran."""

    symbolic_sizes = True

    def __init__(self):
        super().__init__(estimates=lambda p: {ANY: 2e-3} | ({OWN: 1e-3} if p.own_residuals else {}))

    def forward(self, problem, config):
        return lambda q, k, v, arrays: (q * 0, q.sum(-1).swapaxes(1, 2))

    def backward(self, problem, config):
        def run(q, k, v, arrays, *residuals):
            return Gradients(*(x * 0 + config for x in (q, k, v)), arrays[0] if arrays else None, ())

        return run


@pytest.fixture(autouse=True)
def _marking(install):  # noqa: F811
    install(Marking())


def loss(q, k, v, sinks=None):
    return attnhub.attention(Spec(sinks=sinks), q, k, v, backend="toy").sum()


def given(q, k, v):
    out, lse = attnhub.attention(Spec(), q, k, v, return_lse=True, backend="toy")
    return attnhub.attention_backward(Spec(), q, k, v, out, lse, out, backend="toy").dq


def trained(q, k, v, loss=loss):
    return torch.autograd.grad(loss(q, k, v), q)[0]


def marks(x):
    return set(x.reshape(-1).tolist())


def test_eager_calls_and_their_families(monkeypatch):
    bound, commit = [], families.commit
    monkeypatch.setattr(families, "commit", lambda problem, name: bound.append(problem.sq) or commit(problem, name))
    for length in range(129, 153):
        inputs = [x.requires_grad_() for x in qkv(length)]
        assert [marks(run(*inputs)) for run in (trained, given, trained)] == [{OWN}, {ANY}, {OWN}]
    assert 152 not in bound


def test_operators():
    inputs = [x.requires_grad_() for x in qkv()]
    compiled_loss, compiled_given = (torch.compile(f, backend="aot_eager", fullgraph=True) for f in (loss, given))
    assert marks(trained(*inputs, compiled_loss)) == {OWN}
    with torch.no_grad():
        assert marks(compiled_given(*inputs)) == {ANY}


@pytest.mark.parametrize(("transforms", "convert"), [(torch.func, torch.as_tensor), (jax, jnp.asarray)])
def test_transforms(transforms, convert):
    grad, vmap = transforms.grad, transforms.vmap
    inputs, many = [convert(x) for x in qkv()], [convert(torch.stack([x, x])) for x in qkv()]
    assert [marks(run(*inputs)) for run in (grad(loss), given, grad(loss))] == [{OWN}, {ANY}, {OWN}]
    assert [marks(vmap(run)(*many)) for run in (grad(loss), given)] == [{OWN}, {ANY}]
    # Each example's sinks are applied outside the kernels, so lse covers more than they are told of.
    assert marks(vmap(grad(loss))(*many, convert(torch.zeros(2, 2)))) == {ANY}


def test_explain_stands_for_training():
    assert attnhub.explain(Spec(), *qkv(), backend="toy").choices["backward"].config == OWN
