"""Which candidate is chosen, and on what basis."""
# ruff: noqa: F811 (a fixture is imported)

import random

import pytest
import torch
from dispatch_toys import Toy, install, measured, qkv  # noqa: F401

import attnhub
from attnhub import Spec, masks
from attnhub.dispatch import history, measurement, shipped, store
from attnhub.dispatch.os_private import variable_probe
from attnhub.frameworks import torch_eager
from attnhub.plugin import Device


@pytest.fixture
def ship(tmp_path, install):
    def ship(backend, *measurements):
        backend.measurements = [tmp_path / f"{backend.name}.jsonl.gz"]
        measurement.write(backend.measurements[0], measurements)
        return install(backend)

    return ship


def chosen(spec=None, backend="toy", **sizes):
    return attnhub.explain(spec or Spec(), *qkv(**sizes), backend=backend).choices["forward"]


def test_estimates_decide_when_nothing_is_measured(install):
    install(Toy(estimates={"a": 9.0, "b": 7.0}))
    assert chosen()[1:] == ("b", 7.0, "estimate", False)


def test_tuned_comes_before_shipped_before_estimates(ship):
    ship(Toy(estimates={"a": 1, "b": 2, "c": 3}), measured({"toy a": 30, "toy b": 20, "toy c": 25}))
    assert chosen()[1:] == ("b", 20, "shipped", True)
    assert "toy b, about 20 us (a shipped measurement)" in str(attnhub.explain(Spec(), *qkv(), backend="toy"))
    store.save(measured({"toy a": 30, "toy b": 20, "toy c": 11}))
    assert chosen()[1:] == ("c", 11, "tuned", True)
    assert chosen(sq=26).config == "c"
    assert chosen(sq=26)[3:] == ("tuned", False)


def test_a_measurement_serves_the_same_call_with_and_without_lse(ship):
    def twin(one):
        return one._replace(profile=one.profile.twin)

    neighbours = [measured({"toy a": 10, "toy b": 30}, sq=sq) for sq in (23, 25)]
    ship(Toy(estimates={"a": 1, "b": 1}), twin(measured({"toy a": 21, "toy b": 20})), *neighbours)
    assert chosen()[1:] == ("b", 20, "shipped", True)
    store.save(measured({"toy a": 18, "toy b": 19}))
    store.save(twin(measured({"toy a": 19, "toy b": 17})))
    assert chosen()[1:] == ("a", 18, "tuned", True)


def test_distant_tuning_does_not_override_shipped_measurements(ship):
    ship(Toy(estimates={"a": 1, "b": 1}), measured({"toy a": 30, "toy b": 20}, sq=120))
    store.save(measured({"toy a": 10, "toy b": 20}, sq=32))
    assert (chosen(sq=128).config, chosen(sq=128).basis) == ("b", "shipped")


@pytest.mark.parametrize("other", [{"sq": 2048}, {"d": 256}, {"dtype": torch.bfloat16}])
def test_unlike_calls_fall_back_on_estimates(ship, other):
    ship(Toy(estimates={"a": 1, "b": 2}), measured({"toy a": 30, "toy b": 20}))
    assert (chosen(**other).config, chosen(**other).basis) == ("a", "estimate")


def test_the_passes_are_chosen_apart(install):
    install(Toy(estimates={"a": 1, "b": 2}))
    store.save(measured({"toy a": 30, "toy b": 20}))
    choices = attnhub.explain(Spec(), *qkv(), backend="toy").choices
    assert (choices["forward"].config, choices["backward"].config) == ("b", "a")


def test_deterministic_ignores_tuning_but_not_shipped_measurements(ship):
    ship(Toy(estimates={"a": 1, "b": 2, "c": 3}), measured({"toy a": 30, "toy b": 20, "toy c": 25}))
    spec = Spec(deterministic=True)
    store.save(measured({"toy a": 30, "toy b": 20, "toy c": 1}, spec))
    assert (chosen(spec).config, chosen(spec).basis) == ("b", "shipped")
    assert chosen().config == "c"


def test_a_steady_candidate_beats_one_that_only_the_nearest_favours(ship):
    times = {60: (10, 10.2), 50: (20, 10), 80: (30, 15)}
    ship(Toy(estimates={"a": 1, "b": 1}), *(measured({"toy a": a, "toy b": b}, sq=sq) for sq, (a, b) in times.items()))
    assert chosen(sq=60).config == "a"
    assert chosen(sq=58).config == "b"


def test_a_candidate_that_a_neighbour_lacks_is_judged_by_the_others(ship):
    """The neighbour without c is far slower as a whole, which must not count for c."""
    lacking, whole = measured({"toy a": 100, "toy b": 130}, sq=60), measured({"toy a": 10, "toy c": 12}, sq=50)
    ship(Toy(estimates={"a": 3, "b": 2, "c": 1}), lacking, whole)
    ranking = attnhub.explain(Spec(), *qkv(sq=58), backend="toy").rankings["forward"]
    assert {choice.config: choice.microseconds for choice in ranking.choices} == pytest.approx(
        {"a": 100, "b": 130, "c": 120}, rel=0.05
    )


def test_a_neighbours_irregular_mask_gives_its_ratios_but_not_its_speed(ship):
    def documents(sq):
        return Spec(mask=masks.segments(torch.zeros(sq, dtype=torch.int32)))

    ship(Toy(estimates={"a": 1000, "b": 1000}), measured({"toy a": 11, "toy b": 10}, documents(60), sq=60))
    assert chosen(documents(60), sq=60)[1:3] == ("b", 10)
    assert chosen(documents(58), sq=58)[1:3] == ("b", pytest.approx(1000, rel=0.1))


def test_a_measured_candidate_that_is_no_longer_offered_is_not_chosen(ship):
    ship(Toy(estimates={"a": 1, "b": 2}), measured({"toy gone": 1, "toy a": 30, "toy b": 20}))
    assert chosen().config == "b"


@pytest.mark.parametrize(("claim", "winner"), [(0.9e-2, "toy"), (0.5e-2, "newcomer")])
def test_an_estimate_is_put_on_the_measured_scale_and_must_win_clearly(ship, install, claim, winner):
    ship(Toy(estimates={None: 1e-2}), measured({"toy": 100}))
    install(Toy("newcomer", {None: claim}))
    choice = chosen(backend=None)
    assert choice.backend.name == winner
    assert choice.microseconds == pytest.approx(100 if winner == "toy" else 50)


def test_shipped_measurements_from_torch_serve_jax(ship):
    import jax.numpy as jnp

    ship(Toy(estimates={"a": 1, "b": 2}), measured({"toy a": 30, "toy b": 20}))
    x = jnp.zeros((1, 24, 2, 16))
    assert attnhub.explain(Spec(), x, x, x, backend="toy").choices["forward"][1:4] == ("b", 20, "shipped")


def test_a_gpu_takes_its_own_file_or_else_one_of_its_architecture(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    one, two = (Device("cuda", name, "sm90", 132) for name in ("One", "Two / 2"))
    for device in (one, two):
        measurement.write(shipped.path_for(device), [measured({"toy": 1})._replace(device=device)])

    def sources(device):
        return [{found.device.name for found in source} for source in shipped.measurements_for(device)]

    assert sources(two) == [{"Two / 2"}]
    assert sources(one._replace(name="Three")) == [{"One"}]
    assert sources(one._replace(arch="sm80")) == []


def test_shipped_files_are_whole():
    for path in shipped.FOLDER.glob("*.gz"):
        measurements, skipped = measurement.read(path)
        assert not skipped
        assert {shipped.path_for(one.device) for one in measurements} == {path}


def test_unreadable_shipped_measurements_are_reported_and_left_out(ship):
    toy = ship(Toy(), measured({"toy": 1}))
    toy.measurements[0].write_bytes(toy.measurements[0].read_bytes()[:30])
    with pytest.warns(RuntimeWarning, match="cannot read the measurements"):
        assert chosen().basis == "estimate"


def run_lengths(lengths, spec=None, backend=None):
    q, k, _ = qkv(sq=1, sk=max(lengths), d=4, hq=1)
    for length in lengths:
        attnhub.attention(spec or Spec(), q, k[:, :length], k[:, :length], backend=backend)


def test_a_thousand_lengths_stay_on_the_first_kernels_and_caches_stay_bounded(install):
    """Every length has a best configuration of its own, by a little."""
    toy = install(Toy(estimates=lambda p: {n: 100 + (n != p.sk % 50) for n in range(50)}))
    toy.forward = lambda problem, config: toy.bound.append(config) or (lambda q, *_: (q, None))
    run_lengths(random.Random(0).sample(range(1, 1001), 1000), backend="toy")
    assert set(toy.bound) == set(toy.bound[: history.FEW_SHAPES])
    assert len(torch_eager.calls) <= 512
    assert [len(seen.shapes) for seen in history._seen.values()] == [history.MANY_SHAPES]


def test_a_much_faster_kernel_is_still_compiled_late(install):
    toy = install(Toy(estimates=lambda p: {"short": 100, "long": 50 if p.sk > 20 else 200}))
    run_lengths(range(1, 23), backend="toy")
    assert [config for _, config in toy.bound] == ["short"] * 20 + ["long"] * 2


def test_a_backend_that_compiles_per_shape_gets_only_the_first_shapes_and_tuned_ones(install):
    planner = install(Toy("planner", per_shape=True))
    run_lengths(range(1, 30))
    assert len(planner.bound) == history.FEW_SHAPES
    sizes = {"sq": 1, "d": 4, "hq": 1, "backend": None}
    assert chosen(sk=3, **sizes).backend is planner
    assert chosen(sk=40, **sizes).backend is not planner
    store.save(measured({"planner": 10, "native": 11}, sq=1, sk=40, d=4, hq=1))
    assert chosen(sk=40, **sizes).backend is planner


def test_a_deterministic_choice_does_not_depend_on_earlier_calls(install):
    install(Toy(estimates=lambda p: {n: 100 + (n != p.sk) for n in range(30)}))
    spec = Spec(mask=masks.causal(), align="end", deterministic=True)
    run_lengths(range(1, 20), spec, "toy")
    assert chosen(spec, sq=1, sk=25, d=4, hq=1).config == 25


def test_a_repeated_call_binds_once_and_sees_every_switch(install, monkeypatch):
    toy, (q, k, v) = install(Toy(estimates={None: 1e9})), qkv()
    monkeypatch.setenv("ATTNHUB_BACKEND", "toy")
    for _ in range(3):
        assert not attnhub.attention(Spec(), q, k, v).requires_grad
    assert len(toy.bound) == 1
    assert attnhub.attention(Spec(), q, k, v.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not attnhub.attention(Spec(), q, k, v).requires_grad
    monkeypatch.setenv("ATTNHUB_BACKEND", "")
    before = len(toy.bound)
    attnhub.attention(Spec(), q, k, v)
    assert len(toy.bound) == before


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_repeated_attention_backward_binds_once(install, framework):
    toy, inputs = install(Toy(name=f"toy-{framework}")), qkv()
    if framework == "jax":
        import jax.numpy as jnp

        inputs = [jnp.asarray(x.numpy()) for x in inputs]
    out, lse = attnhub.attention(Spec(), *inputs, return_lse=True, backend="portable")
    for _ in range(2):
        attnhub.attention_backward(Spec(), *inputs, out, lse, out, backend=toy.name)
    assert toy.bound == [("backward", None)]


def test_a_backend_that_is_no_name_is_a_spec_error():
    with pytest.raises(attnhub.SpecError, match="no backend"):
        attnhub.attention(Spec(), *qkv(), backend=["portable"])


def test_the_environment_probe_takes_the_fast_way_and_follows_changes(monkeypatch):
    probe = variable_probe("ATTNHUB_PROBED")
    assert type(probe.func.__self__) is dict
    assert not probe()
    monkeypatch.setenv("ATTNHUB_PROBED", "1")
    assert probe()
