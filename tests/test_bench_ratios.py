"""What the benchmark makes of the best peer's time over attnhub's: the headline, the slow cases and the plot."""

import sys
from xml.etree import ElementTree

import pytest

from attnhub_bench import main, plot
from attnhub_bench.cases import load_cases
from attnhub_bench.report import format_report
from attnhub_bench.results import Results, Row, describe_machine


def timed(case, pass_="forward", **times):
    return [
        Row(
            case=case,
            pass_=pass_,
            contender=name,
            own=name in ("own", "triton"),
            variant="default",
            status="ok" if times.get(name) else "wrong" if name in times else "unsupported",
            device_us=times.get(name),
        )
        for name in ("triton", "own", "fa2", "fa4", "flex")
    ]


def run_of(*groups):
    return Results(describe_machine("cpu"), [row for rows in groups for row in rows])


def test_headline_covers_its_cases_and_only_passes_that_have_them_all():
    first, *rest = (name for name, case in load_cases().items() if case.headline)
    others = [timed(name, pass_, own=10, fa2=10) for name in rest for pass_ in ("forward", "train")]
    others += [timed("dense.full-8k", own=10, fa2=1), timed(first, "train", own=None, fa2=10)]
    lines = format_report(run_of(*others, timed(first, triton=1, own=1, fa2=2**13, flex=2**14))).splitlines()
    assert "Geometric mean of best/own over the 13 headline cases: 2.00 forward." in lines
    assert "headline" not in format_report(run_of(*others))


def test_last_line_of_a_drawn_run_names_what_is_slow_or_failed():
    fine = [timed("drawn.0", own=10, fa2=9), timed("drawn.1", own=10), timed("drawn.2", own=None)]
    slow = [timed("drawn.3", own=10, fa2=8), timed("drawn.4", "train", own=10, fa2=20, flex=5)]
    assert format_report(run_of(*fine)).endswith("own is under 0.9x the best peer on 0 of 1 lines compared.")
    last = format_report(run_of(*fine, *slow, timed("drawn.5", own=None, fa2=1))).splitlines()[-1]
    assert last.endswith("3 of 4 lines compared: drawn.5 forward (wrong), drawn.4 train (0.50), drawn.3 forward (0.80)")


def test_plot_shows_wins_and_losses_in_the_same_bytes_each_time(tmp_path):
    pytest.importorskip("matplotlib")
    run = run_of(
        timed("a.wins", triton=1, own=10, fa2=40, flex=25, fa4=None),
        timed("a.loses", "train", own=10, fa2=6),
        timed("a.alone", own=10, fa4=None),
    )
    run.save(tmp_path / "run.json")
    paths = [tmp_path / name for name in ("one.svg", "two.svg")]
    for path in paths:
        assert main(["report", str(tmp_path / "run.json"), "--plot", str(path)]) == 0
    assert paths[0].read_bytes() == paths[1].read_bytes()
    styles = {text.text: text.get("style") for text in ElementTree.parse(paths[0]).iterfind(".//{*}text")}
    assert {text for text in styles if text.startswith("a.")} == {"a.wins", "a.loses"}
    assert plot.WIN in styles["2.50"] and plot.LOSS in styles["0.60"]


@pytest.mark.parametrize(("peer_us", "cause"), [(5, "pip install 'attnhub[plot]'"), (None, "nothing to plot")])
def test_plot_that_cannot_be_drawn_says_why(peer_us, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run_of(timed("a.b", own=10, fa2=peer_us)).save(tmp_path / "run.json")
    assert main(["report", str(tmp_path / "run.json"), "--plot", str(tmp_path / "speed.svg")]) == 2
    assert cause in capsys.readouterr().err
