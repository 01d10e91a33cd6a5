"""The suite's own parts: cases, comparison, selection, scheduling and reports."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

import attnhub_conformance
from attnhub_conformance import Call, Nonconformance, main, reproduce
from attnhub_conformance.case import Case
from attnhub_conformance.cases import WRITTEN, all_cases
from attnhub_conformance.compare import worst_error
from attnhub_conformance.dtypes import Stored
from attnhub_conformance.job import Job, Outcome
from attnhub_conformance.pool import Schedule
from attnhub_conformance.reference import Expected
from attnhub_conformance.report import as_json, as_markdown, as_text
from attnhub_conformance.reproduction import lines_to_reproduce
from attnhub_conformance.results import Results
from attnhub_conformance.selection import Selection
from attnhub_conformance.worker import Worker


def test_cases_have_names_of_their_own_and_a_call_each():
    assert len({case.name for case in WRITTEN}) == len(WRITTEN)
    assert all(case.calls for case in WRITTEN)


def test_quick_tier_compiles_a_bounded_number_of_structures():
    parts = filter(None, (case.within("quick", "torch") for case in all_cases("quick")))
    assert len({call.structure() for case in parts for call in case.calls}) <= 145


def test_random_cases_repeat_and_are_rebuilt_by_the_lines_that_reproduce_them():
    drawn = [case for case in all_cases("quick") if case.feature == "random"]
    assert len({case.calls for case in drawn}) == 8
    assert [*drawn[:3], drawn[6]] == [case for case in all_cases("core") if case.feature == "random"]
    for case in drawn:
        _, line = lines_to_reproduce(Job(case, "it's", "torch", "cpu"), "quick")
        names = vars(attnhub_conformance) | {"reproduce": lambda *arguments: arguments}
        assert eval(line, names) == (case.calls[0], "it's", "torch", "cpu")


def test_reproduce_runs_a_call_or_a_named_case_here():
    pytest.importorskip("torch")
    assert 0 < reproduce(Call(3, 5), "portable", "torch", "cpu") < 1
    assert 0 < reproduce("prefix.picture", "portable", "torch", "cpu") < 1
    with pytest.raises(ValueError, match="no written case 'prefix'"):
        reproduce("prefix", "portable", "torch", "cpu")


@pytest.mark.parametrize(
    ("got", "expected", "bound", "share"),
    [
        (1.25, 1, 0.5, 0.5),
        (-math.inf, -math.inf, 0.1, 0),
        (math.nan, math.nan, 0, 0),
        (math.nan, 1, math.inf, 0),
        (1.75, 1, 0.5, None),
        (math.nan, 1, 0.5, None),
        (1, math.nan, 0, None),
        (1e-300, 0, 0, None),
        (-1e38, -math.inf, 0.1, None),
        (math.inf, -math.inf, 0.1, None),
    ],
)
def test_error_is_a_share_of_the_bound(got, expected, bound, share):
    arguments = Stored(np.float64([got]), "float32"), Expected(np.float64([expected]), np.float64([bound]), "float32")
    if share is None:
        with pytest.raises(Nonconformance, match=r"out\[0\] is"):
            worst_error("out", *arguments)
    else:
        assert worst_error("out", *arguments) == share


@pytest.mark.parametrize("got", [Stored(np.zeros(2), "float16"), Stored(np.zeros((1, 2)), "float32")])
def test_wrong_dtype_or_shape_fails(got):
    with pytest.raises(Nonconformance, match=r"not float32\[2\]"):
        worst_error("lse", got, Expected(np.zeros(2), np.ones(2), "float32"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--backend", "nowhere"], "backend 'nowhere' is unknown"),
        (["-k", "casual"], "no case matches 'casual'"),
        (["-k", "runtime.side_stream"], "none of the chosen cases runs"),
        (["--jobs", "0"], "at least 1"),
        (["--deadline", "nan"], "positive number"),
        (["--json", "no/such/folder.json"], "a folder that exists"),
    ],
)
def test_bad_option_is_named(options, words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--device", "cpu", *options])
    assert stop.value.code == 2
    assert words in capsys.readouterr().err


def test_list_names_the_chosen_cases(capsys):
    assert main(["--device", "cpu", "--list", "-k", "chunks", "-k", "c*sal.pict*"]) == 0
    assert capsys.readouterr().out.split() == ["causal.picture", "chunks.picture", "chunks.sizes"]


def test_a_group_selects_its_features(capsys):
    assert main(["--device", "cpu", "--list", "-k", "flexible"]) == 0
    features = {name.partition(".")[0] for name in capsys.readouterr().out.split()}
    assert {"custom_mask", "custom_score", "selected", "bias", "dropout"} <= features
    assert "causal" not in features


@pytest.mark.parametrize(("framework", "absent"), [("torch", "jax"), ("jax", "torch")])
def test_one_framework_is_enough(framework, absent):
    pytest.importorskip(framework)
    code = (
        "import sys; sys.modules['hypothesis'] = None; import attnhub_conformance as suite;"
        f"suite.main(['--framework={framework}', '--list', '-k', 'prefix.p*']);"
        f"print(suite.reproduce('prefix.picture', 'portable', '{framework}', 'cpu') < 1, '{absent}' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "True False"


def test_schedule_keeps_a_structure_on_one_worker_and_hands_out_every_job_once():
    cases = [Case(f"x.{d}_{s}", (Call(s, s, d=d),)) for s in (1, 2, 3) for d in (16, 32)]
    jobs = [Job(case, "b", framework, "cpu") for framework in ("torch", "jax") for case in cases]
    schedule, given = Schedule(jobs), {Worker(1): [], Worker(1): []}
    for _ in range(6):
        for worker, own in given.items():
            worker.job = schedule.next_for(worker)
            own.append(worker.job)
    assert schedule.left() == []
    assert {job for own in given.values() for job in own} == set(jobs)
    for own in given.values():
        assert [job.framework for job in own] == ["torch"] * 3 + ["jax"] * 3
        assert len({job.case.calls[0].d for job in own[:3]}) == 1


def results(*outcomes, backend="b", named=()):
    jobs = [Job(Case(f"x.case_{n}", (Call(1, 1),)), backend, "torch", "cpu") for n in range(len(outcomes))]
    return Results(Selection(jobs, "cpu", "core", list(named)), list(zip(jobs, outcomes, strict=True)), 1.0)


PASSED = Outcome("passed", checked=("out", "dq"), worst=0.25)


@pytest.mark.parametrize(
    ("outcomes", "named", "cell", "conforms"),
    [
        ([PASSED, Outcome("refused"), Outcome("skipped", "needs 2 GPUs")], ["b"], "1/2 0.25", True),
        ([Outcome("passed", checked=("out",))], [], "1/1 0.00 fwd", True),
        ([Outcome("refused")], [], "-", False),
        ([PASSED], ["jax"], "1/1 0.25", False),
        ([PASSED, Outcome("crashed")], [], "FAIL 1/2", False),
        ([PASSED, Outcome("unfinished")], [], "1/1 0.25 ?1", False),
    ],
)
def test_only_a_whole_run_with_something_checked_conforms(outcomes, named, cell, conforms):
    run = results(*outcomes, named=named)
    assert str(run.matrix()["x"]["b/torch"]) == cell
    assert run.conforms == json.loads(as_json(run))["conforms"] == conforms


def test_summary_stays_short_and_groups_failures_that_read_alike():
    alike = [Outcome("failed", f"out[{n}, 0] is {n}.5, not 0 +- 1e-03; also dq") for n in range(50)]
    unlike = [Outcome("failed", "x" * n + " long" * 500, call="Call()" * 200) for n in range(100)]
    text = as_text(results(*alike, *unlike))
    assert len(text) < 12_000
    assert "49 more like it" in text
    assert "more kinds of failure" in text


def test_a_backends_name_and_messages_stay_text():
    run = results(Outcome("failed", "\x1b[2J\n```\n<img src=x>"), backend="a|<b> $(c)")
    markdown = as_markdown(run)
    assert r"| feature | a\|\<b\> $(c)/torch |" in markdown
    assert "\n      ?[2J ``` <img src=x>\n" in markdown
    assert "--backend 'a|<b> $(c)'" in as_text(run)
    assert "\x1b" not in as_text(run)
