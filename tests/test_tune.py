"""tune and ATTNHUB_TUNE, from both frameworks."""
# ruff: noqa: F811 (a fixture is imported)

import jax
import jax.numpy as jnp
import pytest
import torch
from dispatch_toys import Toy, install, new_process, qkv, slow  # noqa: F401

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, masks, scores
from attnhub.dispatch import measurement, store
from attnhub.dispatch.trial import race
from attnhub.frameworks import torch as from_torch
from attnhub.frameworks import torch_eager

BOTH = ("forward", "backward")


def stored():
    return [one for path in store.files() for one in measurement.read(path).measurements]


def boaster():
    """The configuration with the better estimate is by far the slower."""
    return Toy(estimates={"slow": 1e-3, "fast": 1.0}, faults={(which, "slow"): slow for which in BOTH})


def test_tuning_overrules_estimates_now_and_in_later_processes(install):
    toy, inputs = install(boaster()), qkv()
    attnhub.attention(Spec(), *inputs, backend="toy")
    assert toy.bound == [("forward", "slow")]
    report = attnhub.tune(Spec(), *inputs, backend="toy")
    assert [choice[1:2] + choice[3:] for choice in report.choices.values()] == [("fast", "tuned", True)] * 2
    attnhub.attention(Spec(), *inputs, backend="toy")
    assert toy.bound[-1] == ("forward", "fast")
    new_process()
    assert attnhub.explain(Spec(), *inputs, backend="toy").choices["backward"].config == "fast"


def test_tuning_leaves_the_callers_arrays_gradients_and_generator_alone(install):
    def vandal(right, q, k, v, arrays, *others):
        results = right(q, k, v, arrays, *others)
        for x in (q, k, v, *arrays):
            x.add_(0)
        return results

    install(Toy(faults={(which, None): vandal for which in BOTH}))
    leaves = [x.requires_grad_() for x in (*qkv(), torch.ones(2))]
    leaves[0].grad = torch.ones_like(leaves[0])
    lengths, state = torch.tensor([20]), torch.get_rng_state()
    versions = [x._version for x in (*leaves, lengths)]
    attnhub.tune(Spec(layout=Dense(lengths=lengths), sinks=leaves[3]), *leaves[:3])
    assert len(stored()) == 3
    assert [x._version for x in (*leaves, lengths)] == versions
    assert bool((leaves[0].grad == 1).all())
    assert [x.grad for x in leaves[1:]] == [None] * 3
    assert torch.equal(torch.get_rng_state(), state)


def spoil(position, change):
    def fault(right, *operands):
        results = list(right(*operands))
        results[position] = change(results[position])
        return results

    return fault


def drop_last_key(right, q, k, v, arrays):
    return right(q, k, torch.cat([v[:, :-1], 0 * v[:, -1:]], 1), arrays)


FAULTS = {
    "last key dropped": ("forward", drop_last_key),
    "one row unwritten": ("forward", spoil(0, lambda out: out.index_fill(1, torch.tensor([7]), 0))),
    "NaN": ("forward", spoil(0, lambda out: out.index_fill(1, torch.tensor([7]), torch.nan))),
    "lse in base 2": ("forward", spoil(1, lambda lse: lse * 1.4427)),
    "no lse": ("forward", spoil(1, lambda lse: None)),
    "another dtype": ("forward", spoil(0, lambda out: out.double())),
    "dk unscaled": ("backward", spoil(1, lambda dk: dk * 4)),
    "no dsinks": ("backward", spoil(3, torch.zeros_like)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_candidate_is_rejected_at_every_length(install, name, dtype):
    which, fault = FAULTS[name]
    install(Toy(estimates={"bad": 1e-3, "good": 1e6}, faults={(which, "bad"): fault}))
    spec, options = Spec(sinks=torch.full([2], 3.0)), {"backend": "toy", "return_lse": True}
    with pytest.warns(RuntimeWarning, match=f"toy bad: its {which} pass gave a wrong answer"):
        report = attnhub.tune(spec, *qkv(dtype=dtype), **options)
    assert {one: ranking.wrong for one, ranking in report.rankings.items() if ranking.wrong} == {which: ["toy bad"]}
    assert "wrong    toy bad" in str(report)
    new_process()
    later = attnhub.explain(spec.replace(deterministic=True), *qkv(sq=3000, dtype=dtype), **options)
    assert later.choices[which].config == "good"


def test_an_arrays_wrong_gradient_is_rejected(install):
    faults = {"doubled": lambda darrays: [2 * x for x in darrays], "missing": lambda darrays: ()}
    estimates = dict.fromkeys((*faults, "good"), 1.0)
    install(Toy(estimates=estimates, faults={("backward", name): spoil(4, fault) for name, fault in faults.items()}))
    gain, bias = torch.ones((), requires_grad=True), torch.zeros(24, 24, requires_grad=True)
    spec = Spec(score=scores.custom(lambda s, b, h, i, j, gain: s * gain, gain), bias=bias, dropout=Dropout(0.2))
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        report = attnhub.tune(spec, *qkv(), backend="toy")
    assert report.rankings["backward"].wrong == ["toy doubled", "toy missing"]
    assert report.choices["backward"].exact and torch.equal(torch.get_rng_state(), state)


def test_a_backend_with_only_wrong_candidates_refuses_until_it_is_tuned_again(install):
    toy = install(Toy(faults={("forward", None): drop_last_key}))
    with pytest.warns(RuntimeWarning, match="wrong answer"):
        assert attnhub.tune(Spec(), *qkv(), backward=False).forward != "toy"
    with pytest.raises(attnhub.UnsupportedError, match="wrong answer when tuned: toy"):
        attnhub.attention(Spec(), *qkv(), backend="toy")
    toy.faults.clear()
    attnhub.tune(Spec(), *qkv(), backward=False)
    new_process()
    assert attnhub.explain(Spec(), *qkv(), backend="toy").forward == "toy"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("sq", "sk", "scale"), [(130, 130, None), (300, 1, None), (1, 300, 5.0), (40, 3, 1e-6)])
def test_a_right_kernel_is_not_rejected(dtype, sq, sk, scale):
    attnhub.tune(Spec(scale=scale), *qkv(sq, sk, dtype=dtype), return_lse=True, backend="native")
    assert [set(one.times) for one in stored()] == [{"native"}] * 2


@pytest.mark.filterwarnings("error")
def test_gradients_closer_than_the_references_are_not_rejected_where_most_rows_are_hidden(install):
    spec = Spec(mask=masks.causal() & masks.key_padding(torch.arange(512) >= 508))

    def exact(right, q, k, v, arrays, out, lse, dout, dlse):
        leaves = [x.float().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            found = torch.autograd.grad(attnhub.attention(spec, *leaves, backend="portable"), leaves, dout.float())
        return *(x.bfloat16() for x in found), None, ()

    install(Toy(faults={("backward", None): exact}))
    report = attnhub.tune(spec, *qkv(512, hq=8, dtype=torch.bfloat16), backend="toy")
    assert report.rankings["backward"].wrong == []


def test_a_kernels_failure_is_not_hidden(install):
    install(Toy(faults={("forward", None): lambda *_: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        attnhub.tune(Spec(), *qkv())


def test_an_approximate_backend_is_timed_only_when_named_and_not_judged(install):
    toy = install(Toy(faults={("forward", None): drop_last_key}))
    toy.approximate = True
    attnhub.tune(Spec(), *qkv(), backward=False)
    assert not toy.bound
    assert attnhub.tune(Spec(), *qkv(), backward=False, backend="toy").choices["forward"].basis == "tuned"
    assert attnhub.explain(Spec(), *qkv()).forward != "toy"


def test_bad_and_empty_calls():
    q, k, v = (x[0] for x in qkv())
    with pytest.raises(attnhub.SpecError, match=r"cu_seqlens\[1\] is 99"):
        attnhub.tune(Spec(layout=Packed(torch.tensor([0, 99]))), q, k, v)
    with pytest.raises(attnhub.UnsupportedError, match="softcap"):
        attnhub.tune(Spec(softcap=5.0), *qkv(), backend="native")
    assert attnhub.tune(Spec(), *qkv(b=0)).forward == "portable"
    assert not stored()


def test_the_variable_tunes_on_first_use_and_not_for_similar_calls(install, monkeypatch):
    toy = install(boaster())
    monkeypatch.setenv("ATTNHUB_TUNE", "1")
    for sq in (24, 24, 23, 22):
        q, k, v = qkv(sq)
        attnhub.attention(Spec(), q.requires_grad_(), k, v, backend="toy").sum().backward()
        assert toy.bound[-2:] == [("forward", "fast"), ("backward", "fast")]
    assert [one.profile.which for one in stored()] == list(BOTH)


def test_nothing_is_tuned_during_graph_capture(monkeypatch):
    monkeypatch.setenv("ATTNHUB_TUNE", "1")
    for module in (from_torch, torch_eager):
        monkeypatch.setattr(module, "capturing", lambda device: True)
    attnhub.attention(Spec(), *qkv())
    with pytest.raises(attnhub.UnsupportedError, match="before the capture"):
        attnhub.tune(Spec(), *qkv())
    assert not stored()


def test_jax_tunes_and_rejects(install):
    install(Toy(estimates={"bad": 1e-3, "good": 1.0}, faults={("forward", "bad"): spoil(0, lambda out: out / 2)}))
    x = jnp.zeros((24, 2, 16))
    spec = Spec(layout=Packed(jnp.array([0, 10, 20])), mask=masks.causal())
    with pytest.warns(RuntimeWarning, match="toy bad"):
        report = attnhub.tune(spec, x, x, x, backward=False, backend="toy")
    assert report.choices["forward"][1::2] == ("good", "tuned")
    assert [one.framework for one in stored()] == ["jax"]
    with pytest.raises(attnhub.SpecError, match="outside jax"):
        jax.jit(lambda spec: attnhub.tune(spec, x, x, x))(spec)


def test_the_variable_tunes_inside_jit_and_grad(install, monkeypatch):
    install(Toy(estimates={"a": 1, "b": 1}))
    monkeypatch.setenv("ATTNHUB_TUNE", "1")
    x = jnp.ones((1, 8, 1, 8))
    spec = Spec(sinks=jnp.full([1], -jnp.inf))
    gradient = jax.jit(jax.grad(lambda v: attnhub.attention(spec, x, x, v, backend="toy").sum()))(x)
    assert jnp.allclose(gradient, 1)
    assert {one.profile.which for one in stored()} == set(BOTH)


def test_a_race_takes_medians_and_drops_only_the_hopeless():
    samples = {"steady": [100] * 15, "interrupted": [900] + [90] * 14, "hopeless": [50_000]}
    times = race({label: iter(values).__next__ for label, values in samples.items()}, 1000)
    assert times == {"steady": 100, "interrupted": 90, "hopeless": 50_000}
