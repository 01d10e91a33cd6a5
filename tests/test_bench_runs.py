"""The benchmark's commands from end to end, on a CPU with tiny shapes."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch

from attnhub.dispatch import history
from attnhub.frameworks import torch_eager
from attnhub_bench import main, steps
from attnhub_bench.cases import load_cases
from attnhub_bench.contenders import find_contenders
from attnhub_bench.contenders.sdpa import Sdpa
from attnhub_bench.inputs import make_inputs
from attnhub_bench.jobs import plan_jobs
from attnhub_bench.models import MODELS
from attnhub_bench.reference import check
from attnhub_bench.results import Results
from attnhub_bench.suite import run_suite
from attnhub_bench.worker import Settings


class Faulty(Sdpa):
    """Misbehaves as its name says."""

    @contextmanager
    def prepare(self, inputs, variant):
        with super().prepare(inputs, variant) as attend:

            def faulty():
                if self.name == "crashes":
                    os.kill(os.getpid(), signal.SIGKILL)
                if self.name == "raises":
                    raise RuntimeError("no such kernel")
                if self.name == "exhausts":
                    raise torch.OutOfMemoryError("tried to allocate 1 TiB")
                if self.name == "hangs":
                    time.sleep(600)
                return attend() * (2 if self.name == "errs" else 1)

            yield faulty


def run_faulty(names, **options):
    case = load_cases()["short.swin-49"].tiny()
    planned = plan_jobs([case], ["forward"], [Faulty(name) for name in names])
    return {row.contender: row for row in run_suite(planned, Settings("cpu", repeats=2), **options).rows}


def test_run_checks_and_times_every_case(tmp_path, capsys):
    path = tmp_path / "run.json"
    assert main(["--device", "cpu", "--repeats", "2", "--json", str(path)]) == 0
    assert "best/portable" in capsys.readouterr().out
    cases, results = load_cases(), Results.load(path)
    assert results.machine["versions"]["torch"] in torch.__version__
    assert {(row.case, row.pass_) for row in results.rows} == {(c.name, p) for c in cases.values() for p in c.passes}
    for row in results.rows:
        if row.own:
            assert row.status == "ok", row
        else:
            assert row.status in ("ok", "unsupported"), row
        if row.status == "ok":
            assert row.device_us > 0
            assert row.extra_bytes >= 0
            assert set(row.errors) >= ({"out", "dq", "dk", "dv"} if row.pass_ == "train" else {"out"})

    assert main(["report", str(path), "--markdown", "--metric", "memory"]) == 0
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) == 2 + sum(len(case.passes) for case in cases.values())


def test_own_leaves_out_native_and_auto_gets_it_back(monkeypatch):
    inputs, runs = make_inputs(load_cases()["dense.gpt2-1k"].tiny(), "cpu", train=True), []
    monkeypatch.setattr(history, "record", lambda problem, label: runs.append(label))
    torch_eager.forget()
    for name, backend in (("auto", "native"), ("own", "portable"), ("auto", "native")):
        (contender,) = find_contenders([name], "cpu")
        with contender.subject(inputs, "default") as subject:
            check(inputs, subject.results())
            assert contender.ran(inputs) == backend and set(runs) == {backend}
        runs.clear()


def test_one_contenders_failure_is_only_its_row():
    rows = run_faulty(["errs", "raises", "exhausts", "crashes", "works"], workers=2, timeout_s=120)
    assert {name: row.status for name, row in rows.items()} == {
        "errs": "wrong",
        "raises": "error",
        "exhausts": "out of memory",
        "crashes": "crashed",
        "works": "ok",
    }
    assert rows["errs"].device_us is None
    assert rows["raises"].note == "RuntimeError: no such kernel"


def test_job_past_its_time_limit_is_reported_hung():
    rows = run_faulty(["hangs"], workers=1, timeout_s=0.3)
    assert rows["hangs"].status == "hung"


def test_deadline_leaves_a_report(tmp_path):
    rows = run_faulty(["hangs"], workers=1, timeout_s=120, deadline_s=0.3, output=tmp_path / "run.json")
    assert rows["hangs"].status == "unfinished"
    assert Results.load(tmp_path / "run.json").rows == [rows["hangs"]]


def test_memory_command_reports_each_spec_and_pass(capsys):
    assert main(["memory", "--device", "cpu", "--tokens", "256", "512"]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[2:]] == ["linear"] * 8


def test_masks_command_makes_each_measurement(capsys):
    assert main(["masks", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert [line.split()[0] for line in lines] == ["first"] * 2 + ["custom"] * 8 + ["window,"] * 4
    assert all(float(line.split()[-1]) >= 0 for line in lines)


def test_training_follows_eager_attention(capsys):
    pytest.importorskip("transformers")
    assert main(["train", "--device", "cpu", "--steps", "12"]) == 0
    steps = [line.split() for line in capsys.readouterr().out.splitlines() if line[:4].strip().isdigit()]
    assert len(steps) == 12
    assert max(abs(float(ours) - float(eager)) for _, ours, eager, _ in steps) < 0.02
    assert float(steps[-1][1]) < 0.9 * float(steps[0][1])


def test_steps_command_trains_each_model_as_its_stock_attentions_do(capsys):
    assert main(["steps", "--device", "cpu", "--repeats", "1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows if row[1] == "eager"] == list(MODELS)
    assert all(float(row[4]) == 0 for row in rows if row[1] != "attnhub")


def test_steps_command_prints_each_model_before_the_next_and_fails_if_any_differs(monkeypatch, capsys):
    printed = []

    def measure(name, model, attention, device, repeats):
        printed.append(len(capsys.readouterr().out.splitlines()))
        return steps.StepRow(name, attention, 1.0, [1.06 if (name, attention) == ("gemma-2-2b", "attnhub") else 1.0])

    monkeypatch.setattr(steps, "_measure", measure)
    assert main(["steps", "--device", "cpu", "gemma-2-2b", "gpt-oss-20b"]) == 1
    assert printed == [0, 0, 4, 0]


def test_gradients_are_compared_with_every_expert_and_steps_are_timed_with_the_models_own_routing():
    trainer, chosen = steps.Trainer(MODELS["gpt-oss-20b"].tiny(), "attnhub", "cpu"), []
    for layer in trainer._network.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].shape[1]))
    trainer.gradients()
    trainer.step()
    assert chosen == [8, 8, 4, 4]


def test_cpu_command_times_both_passes_beside_sdpa(capsys):
    assert main(["cpu", "*.tiny-16", "--repeats", "1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["forward", "train"] * 2
    assert all(float(row[4]) == pytest.approx(float(row[3]) / float(row[2]), abs=0.02) for row in rows)


def test_dropins_command_times_each_function(capsys):
    assert main(["dropins", "--device", "cpu", "--calls", "1"]) == 0
    assert len({line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]}) == 7


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["jax:portable", "jax:xla"])
def test_jax_contenders_pass_the_check_and_are_timed(name):
    inputs = make_inputs(load_cases()["variant.pair-bias"].tiny(), "cpu", train=True)
    with find_contenders([name], "cpu")[0].subject(inputs, "default") as subject:
        assert set(check(inputs, subject.results())) == {"out", "dq", "dk", "dv", "dbias"}
        assert subject.extra_bytes() > 0 and subject.measure(1)[0].median_us > 0


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["fp8.paged-ragged", "decode.mla-16"])
def test_jax_gets_fp8_pools_and_views(name):
    inputs = make_inputs(load_cases()[name].tiny(), "cpu")
    with find_contenders(["jax:portable"], "cpu")[0].subject(inputs, "default") as subject:
        assert check(inputs, subject.results())["out"] < 4e-3
