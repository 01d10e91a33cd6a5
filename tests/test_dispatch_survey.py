"""The commands that take shipped measurements and check the targets, and the choice on a simulated GPU."""

import json
import math
import time
from collections import Counter
from dataclasses import replace

import pytest
from dispatch_toys import Toy, install, measured  # noqa: F401

from attnhub.dispatch import measurement
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.profile import Profile
from attnhub.plugin import Device
from attnhub_bench.cases import Case, load_cases
from attnhub_bench.dispatch import regret, shapes
from attnhub_bench.dispatch.cli import main
from attnhub_bench.dispatch.survey import survey
from attnhub_bench.dispatch.surveyor import Settings, Surveyor, Task

SMALL = Case.of("small", sq=24, hq=2, d=16, mask="causal", dtype="float32", train=True)


def flat(families):
    return [case for family in families for case in family]


def test_shipped_shapes_hold_the_workloads_and_the_checks_are_others():
    families, drawn = shapes.to_ship(20), flat(shapes.unmeasured(30, 0))
    assert len({shapes.structure(family[0]) for family in families}) == len(families) <= 59
    assert set(load_cases().values()) <= {case for family in families for case in shapes.stages(family)[0]}
    assert len(drawn) == 30
    assert drawn == flat(shapes.unmeasured(30, 0)) != flat(shapes.unmeasured(30, 1))
    assert not set(drawn) & set(flat(families))
    for family in families:
        assert len({shapes.structure(case) for case in family}) == 1
        assert Counter(flat(shapes.stages(family))) == Counter(family)
    for case in set(flat(families)).difference(load_cases().values()):
        assert max(sum(case.query_lengths()) * case.hq, sum(case.sequence_lengths()) * case.hk) * case.d <= 2**28


def simulated(case):
    """A forward pass on a made-up GPU, where larger tiles are more efficient but waste rows, keys and cores."""
    b, q_len, kv_len = case.b, case.sq, case.sk
    if case.packed:
        b = len(case.query_lengths())
        q_len, kv_len = sum(case.query_lengths()) // b, sum(case.sequence_lengths()) // b
    keys = max(min(kv_len // (2 if case.causal and case.train else 1), case.window or kv_len), 1)
    features = ("causal",) * (case.mask != "none") + ("packed",) * case.packed
    profile = Profile("forward", case.dtype, case.d, case.dv, case.hq, case.hk, b, q_len, kv_len, keys, False, features)
    times = {}
    for tile_q, tile_k, efficiency in ((16, 64, 0.3), (64, 32, 0.7), (64, 64, 0.85), (128, 64, 0.95), (128, 128, 1)):
        blocks = b * case.hk * math.ceil(q_len * profile.group / tile_q)
        steps = 1 + math.ceil(keys / tile_k) + (case.mask != "none") * tile_q / tile_k / 2
        block_us = steps * tile_q * tile_k * case.d * 1e-6 / efficiency
        times[f"toy {tile_q}x{tile_k}"] = 4 + block_us * max(blocks / 132, 1)
    return Measurement(Device("cuda", "Simulated", "sm90", 132), "torch", {}, profile, times, dict.fromkeys(times, 1.0))


def test_nearest_measurements_choose_well_on_a_simulated_gpu():
    table = [simulated(case) for case in flat(shapes.to_ship(20))]
    fresh = [simulated(case) for case in flat(shapes.unmeasured(200, 0))]
    behind = sorted(one.behind for one in regret.regrets(fresh, [table]))
    assert sum(behind) / len(behind) < 0.03
    assert behind[int(0.98 * len(behind))] < 0.25
    assert not regret.meets_target(regret.regrets(fresh, []))


def test_scoring_leaves_each_call_out_of_its_own_evidence(tmp_path, capsys):
    estimates = {"toy a": 1, "toy b": 1}
    times = {60: {"toy a": 10, "toy b": 20}, 62: {"toy a": 30, "toy b": 20}}
    path = tmp_path / "times.jsonl"
    measurement.write(path, [measured(times[sq], sq=sq)._replace(estimates=estimates) for sq in times])
    assert main(["score", str(path), "--against", str(path)]) == 1
    assert "2 calls, mean 75.0%, worst 100.0%" in capsys.readouterr().out


def test_a_surveyor_reports_wrong_and_failing_candidates_and_skips_hopeless_ones(request):
    faults = {
        ("backward", "raises"): lambda *_: 1 / 0,
        ("backward", "wrong"): lambda right, *given: right(*given)[2::-1],
    }
    request.getfixturevalue("install")(
        Toy(estimates={"good": 1, "raises": 1, "wrong": 1, "hopeless": 99}, faults=faults)
    )
    surveyor, task = Surveyor(Settings("cpu", ("toy",))), Task((SMALL, SMALL), "backward")
    assert surveyor.prepare(task, time.monotonic() - 1) == (0, [])
    calls, (raised, wrong) = surveyor.prepare(task, math.inf)
    assert calls == 2
    assert "ZeroDivisionError" in raised and "answer is wrong" in wrong
    assert surveyor.prepare(task, math.inf) == (2, [])
    assert set(surveyor.time_next().times) == {"toy good"}


def test_measure_then_check_on_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shapes, "to_ship", lambda count: [[SMALL] * count])
    options = ["--device", "cpu", "--deadline", "3000"]
    assert main(["measure", *options, "--shapes", "2", "--output", str(tmp_path)]) == 0
    table = tmp_path / "cpu.jsonl.gz"
    assert [set(one.times) for one in measurement.read(table).measurements] == [{"native", "portable"}] * 4
    assert main(["check", *options, "--shapes", "2", "--against", str(table), "--output", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "check.json").read_text())
    assert len(results["regret"]) == len(measurement.read(tmp_path / "times.jsonl").measurements) >= 2
    assert {row["contender"] for row in results["host"]} == {"auto", "torch SDPA"}
    assert results["lengths.train"]["calls"] == 40
    assert "says nothing about the targets" in capsys.readouterr().out


def test_a_survey_takes_workloads_first_and_then_goes_round_the_families(tmp_path):
    workload = load_cases()["short.swin-49"]
    small = replace(SMALL, train=False)
    families = [[replace(small, d=d, sq=sq, sk=sq) for sq in (24, 8, 16)] for d in (16, 32)]
    outcome = survey(families, Settings("cpu", ("portable",)), 1, 3000, tmp_path / "times.jsonl")
    order = [(one.profile.q_len, one.profile.d) for one in outcome.measurements]
    assert order == [(sq, d) for sq in (8, 24, 16) for d in (16, 32)]
    assert shapes.stages([workload, *families[0]])[0] == [workload, families[0][1]]


def test_a_deadline_that_allows_nothing_fails_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "old.jsonl").write_text("old")
    assert main(["measure", "--device", "cpu", "--deadline", "0.05", "--output", str(path)]) == 1
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("measure --device cpu", "--output is required"),
        ("measure --device cpu --backends absent --output {}", "no backend is named 'absent'"),
        ("score {}/absent.jsonl", "No such file"),
        ("check --device cpu --output {0} --against {0}/absent.jsonl", "No such file"),
    ],
)
def test_a_wrong_command_names_its_cause(tmp_path, capsys, words, cause):
    assert main([word.format(tmp_path) for word in words.split()]) == 2
    assert cause in capsys.readouterr().err
