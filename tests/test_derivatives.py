"""A score's derivatives against torch's autograd."""

import types

import numpy as np
import pytest
import torch
from graphs import everywhere, problem_of

from attnhub import Spec, ops, scores
from attnhub.plugin import derivative, sites

SAME = ("abs", "ceil", "clip", "cos", "exp", "exp2", "floor", "log", "log2", "sigmoid", "sin", "sqrt", "tanh", "where")
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in SAME},
    minimum=lambda x, y: torch.minimum(x, torch.as_tensor(y)),
    maximum=lambda x, y: torch.maximum(x, torch.as_tensor(y)),
)
SCORES = [
    "s",
    "w[h]",
    "s - w[h] * abs(i - j)",
    "s * w[h] + w[j] * w[i] - w[-1]",
    "s + w[f.clip(i - j, -2, 2) + 2]",
    "s / w[j] - w[i] / (1 + s * s)",
    "w[h] * f.tanh(s / w[h])",
    "f.exp(s) * f.sin(s * w[i]) + f.cos(w[j]) + f.exp2(-s)",
    "f.log(w[h] + s * s) + f.sqrt(w[j]) * f.log2(w[i] + f.abs(s))",
    "f.sigmoid(s * w[h]) + f.sigmoid(s * 1000)",
    "f.minimum(s, w[j]) + f.maximum(w[i], w[j])",
    "f.floor(s) * s + f.ceil(w[h] * s) + s % w[h]",
    "s ** 3 + w[j] ** -2 + w[i] ** 0.5 + w[h] ** 1.7 + 1.5 ** s + w[j] ** s + w[h] ** (i - j)",
    "s - abs(i - j) ** w[h]",
    "f.where(w[j] > 1, s, -s * w[h])",
    "f.where(i >= j, s * w[h], -float('inf'))",
    "f.sqrt(f.maximum(s * w[h], 0.25) - 0.25)",
    "f.sqrt(f.where(s > 0, s * w[h], 0.0))",
]


def gradients(fn, s, w, weights):
    """Of the sum of weights times the visible scores, by s and by w."""
    spec = Spec(score=scores.custom(fn, w))
    problem = problem_of(spec, *s.shape[2:], batch=s.shape[:1], hq=s.shape[1])
    weights = np.where(everywhere(spec, problem, problem.score, s) == -np.inf, 0, weights)
    dw = np.zeros_like(w)
    for site in sites(problem.score, problem.differentiable):
        at = tuple(everywhere(spec, problem, index) for index in site.indices)
        np.add.at(dw, at, weights * everywhere(spec, problem, site.weight, s))
    return weights * everywhere(spec, problem, derivative(problem.score), s), dw


@pytest.mark.parametrize("source", SCORES)
def test_derivatives_equal_autograds(source):
    random = np.random.default_rng(0)
    (s, weights), w = random.normal(size=(2, 1, 2, 5, 5)), random.uniform(0.5, 2, 5)
    s[0, 0, 0, 0] = 0
    traced, plain = (eval(f"lambda s, b, h, i, j, w: {source}", {"f": f}) for f in (ops, TORCH))
    inputs = [torch.tensor(x, requires_grad=True) for x in (s, w)]
    result = plain(inputs[0], *torch.tensor(np.indices(s.shape)), inputs[1])
    wanted = torch.autograd.grad((result * torch.tensor(weights)).sum(), inputs, materialize_grads=True)
    for found, expected in zip(gradients(traced, s, w, weights), wanted, strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12, equal_nan=False)


def test_branch_not_taken_leaves_no_nan():
    def fn(s, b, h, i, j, w):
        return ops.where(s > 0, ops.sqrt(s) * w[0], s)

    ds, dw = gradients(fn, np.array([[[[-1.0, 0.0, 4.0]]]]), np.array([3.0]), 1.0)
    assert (ds.ravel().tolist(), dw.tolist()) == ([1, 1, 0.75], [2])


def test_bias_and_alibi_cost_no_derivative():
    problem = problem_of(Spec(score=scores.alibi(np.ones(1)), bias=np.ones((4, 4))), 4, 4)
    (site,) = sites(problem.score, (problem.slots.bias,))
    assert repr(derivative(problem.score)) == repr(site.weight) == "1.0"
