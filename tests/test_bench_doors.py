"""The benchmark's contenders for attnhub's other interfaces."""

from dataclasses import replace

import pytest
import torch

from attnhub_bench.cases import PASSES, load_cases
from attnhub_bench.contenders import find_contenders
from attnhub_bench.contenders.doors import DOORS
from attnhub_bench.inputs import make_inputs
from attnhub_bench.jobs import plan_jobs
from attnhub_bench.reference import check
from attnhub_bench.report import format_report
from attnhub_bench.results import Results, describe_machine

CASES = [case.tiny() for case in load_cases().values()]
CASES += [replace(CASES[1], name="heads first", storage="bhsd")]
COMPILED = ("variant.packed-sft", "decode.paged-ragged", "heads first")


@pytest.mark.parametrize(
    ("name", "least"),
    [("compile", 3), ("plan", 34), ("transformers", 18), ("sdpa", 20), ("flex", 24), ("flash", 27)],
)
def test_door_computes_every_case_that_it_takes(name, least):
    door, cases = DOORS[f"via:{name}"], [case for case in CASES if name != "compile" or case.name in COMPILED]
    taken = [job.case for job, row in plan_jobs(cases, ["forward"], [door]).items() if row.status == "unfinished"]
    assert len(taken) >= least
    for case in taken:
        inputs = make_inputs(case, "cpu", train=case.train)
        with door.subject(inputs, "default") as subject, torch.compiler.set_stance(force_backend="aot_eager"):
            assert check(inputs, subject.results()), case.name


def test_doors_start_after_the_eager_calls_whose_kernels_they_share():
    jobs = plan_jobs(CASES[:2], PASSES, find_contenders(["doors"], "cpu"))
    names = [job.contender.name for job in sorted(jobs, key=lambda job: job.urgency, reverse=True)]
    assert names[:4] == ["auto"] * 4 and set(names[4:]) == set(DOORS)


def test_report_shows_each_door_against_the_eager_call():
    times = {"auto": (100, 15), "via:plan": (98, 10), "via:compile": (150, 60)}
    rows = [
        job.row("ok", device_us=times[job.contender.name][0], host_us=times[job.contender.name][1])
        for job in plan_jobs(CASES[:1], ["forward"], find_contenders(list(times), "cpu"))
    ]
    lines = [" ".join(line.split()) for line in format_report(Results(describe_machine("cpu"), rows)).splitlines()]
    assert "case pass auto host via:plan via:compile" in lines
    assert "dense.full-8k forward 15.0 0.98x -5.0 1.50x +45.0" in lines
