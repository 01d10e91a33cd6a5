"""The command line: `python -m attnhub_bench.dispatch`."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import attnhub
from attnhub.cli.options import positive
from attnhub.dispatch import measurement, shipped
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.registry import BUILT_IN
from attnhub.frameworks.torch_arrays import device_of
from attnhub_bench.cases import UsageError
from attnhub_bench.dispatch import host, lengths, regret, shapes
from attnhub_bench.dispatch.survey import Outcome, survey
from attnhub_bench.dispatch.surveyor import Settings
from attnhub_bench.suite import default_workers

PARTS = ("regret", "host", "lengths")
REGRET_SHARE = 0.8  # of the check's time, when other parts follow


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success; 1 if a target was missed, a candidate failed or time ran out; 2 if the command was wrong."""
    args = _parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Save what there is, as after Ctrl-C.
    try:
        return int(not args.run(args))
    except (UsageError, OSError) as error:
        print(f"{_parser().prog}: {error}", file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)


def _measure(args: argparse.Namespace) -> bool:
    device = _device(args)
    if args.output is None and (device == "cpu" or args.backends is not None):
        raise UsageError("--output is required on a CPU and with --backends: those measurements are not attnhub's own")
    output = args.output or shipped.path_for(device_of(torch.device(device, 0)))
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir():
        output /= shipped.path_for(device_of(torch.device(device, 0))).name
    outcome = _survey(args, shapes.to_ship(args.shapes), args.deadline, output)
    if outcome.measurements:
        print(f"{len(outcome.measurements)} of {outcome.planned} measurements are in {output}")
    return _complete(outcome)


def _check(args: argparse.Namespace) -> bool:
    device, deadline = _device(args), time.monotonic() + args.deadline
    tiny, results, met = device == "cpu", dict[str, Any](), []
    against = args.against and _read(args.against)
    args.output.mkdir(parents=True, exist_ok=True)

    def save(part: str, rows: object, text: str) -> None:
        results[part] = rows
        (args.output / "check.json").write_text(json.dumps(results, indent=1))
        print(text, end="\n\n", flush=True)

    if tiny:
        print("Tiny shapes on a CPU: this tests the command, and says nothing about the targets.\n")
    if "regret" in args.parts:
        seconds = args.deadline * (REGRET_SHARE if len(args.parts) > 1 else 1)
        outcome = _survey(args, shapes.unmeasured(args.shapes, args.seed), seconds, args.output / "times.jsonl")
        found = _regrets(outcome.measurements, against)
        met += [_complete(outcome), tiny or regret.meets_target(found)]
        save("regret", [one.behind for one in found], regret.format_regrets(found))
    if "host" in args.parts:
        rows = list(host.host_rows(device, [None] if tiny else ["triton", None], tiny=tiny))
        met.append(tiny or all(map(host.within_target, rows)))
        save("host", [row._asdict() for row in rows], host.format_host(rows))
    if "lengths" in args.parts:
        for model in (host.DECODE, host.TRAIN):
            count, longest = (40, 96) if tiny else (1000, 4096)
            stream = lengths.stream(model.tiny() if tiny else model, device, count, longest, deadline)
            met.append(stream.calls == count and (tiny or stream.met))
            save(f"lengths.{model.name}", stream._asdict(), str(stream))
    return all(met)


def _score(args: argparse.Namespace) -> bool:
    found = _regrets(_read(args.times), args.against and _read(args.against))
    print(regret.format_regrets(found))
    return regret.meets_target(found)


def _regrets(timed: Sequence[Measurement], against: list[Measurement] | None) -> list[regret.Regret]:
    if not timed:
        return []
    return regret.regrets(timed, [against] if against else shipped.measurements_for(timed[0].device))


def _read(path: Path) -> list[Measurement]:
    if found := measurement.read(path).measurements:
        return found
    raise UsageError(f"{path} holds no measurements")


def _survey(args: argparse.Namespace, families: list[shapes.Family], seconds: float, output: Path) -> Outcome:
    device, backends = _device(args), args.backends or BUILT_IN
    if unknown := [name for name in backends if name not in attnhub.backends()]:
        raise UsageError(f"no backend is named {unknown[0]!r}. Choose from {', '.join(attnhub.backends())}")
    if device == "cpu":
        families = [[case.tiny() for case in family] for family in families]
    return survey(families, Settings(device, tuple(backends)), args.workers or default_workers(device), seconds, output)


def _complete(outcome: Outcome) -> bool:
    for failure in outcome.failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return not outcome.failures and len(outcome.measurements) == outcome.planned


def _device(args: argparse.Namespace) -> str:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch finds no CUDA GPU. --device cpu tests the command on tiny shapes")
    return str(args.device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m attnhub_bench.dispatch", description="Measure for the dispatcher.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    measure = commands.add_parser("measure", help="take the measurements that attnhub ships for this GPU")
    check = commands.add_parser("check", help="check the dispatcher's targets")
    score = commands.add_parser("score", help="score the choice against saved times, without a GPU")
    for command, run in ((measure, _measure), (check, _check), (score, _score)):
        command.set_defaults(run=run)
    count, seconds = positive(int), positive(float)

    measure.add_argument("--output", type=Path, metavar="PATH", help="a file or a folder (default: inside attnhub)")
    measure.add_argument("--shapes", type=count, default=30, help="drawn for each kernel structure (default: 30)")
    check.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for times.jsonl and check.json")
    check.add_argument("--shapes", type=count, default=30, help="(default: 30)")
    check.add_argument("--seed", type=int, default=0)
    check.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    score.add_argument("times", type=Path, metavar="FILE", help="a check's times.jsonl, or any measurements")
    for command, limit in ((measure, 150.0), (check, 90.0)):
        command.add_argument("--deadline", type=seconds, default=limit, metavar="SECONDS", help=f"(default: {limit:g})")
        command.add_argument("--workers", type=count, help="processes (default: as many as cores and GPU memory allow)")
        command.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
        command.add_argument("--backends", nargs="+", metavar="NAME", help="(default: the built-in ones)")
    for command in (check, score):
        command.add_argument("--against", type=Path, metavar="FILE", help="in place of the shipped measurements")
    return parser
