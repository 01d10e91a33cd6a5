"""The command line."""

from __future__ import annotations

import argparse
import math
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import attnhub
from attnhub.cli.options import positive
from attnhub_bench import growth, mask_costs, on_cpu, steps, training
from attnhub_bench.cases import PASSES, UsageError, load_cases, matching
from attnhub_bench.contenders import OWN_DEFAULT, find_contenders
from attnhub_bench.contenders.doors import DOORS
from attnhub_bench.contenders.own import AUTO, own_names
from attnhub_bench.drawn import draw_cases
from attnhub_bench.jobs import plan_jobs
from attnhub_bench.models import MODELS
from attnhub_bench.plot import save_plot
from attnhub_bench.report import METRICS, format_report
from attnhub_bench.results import FAILURES, Results
from attnhub_bench.suite import default_workers, run_suite
from attnhub_bench.worker import Settings


def dispatch(argv: Sequence[str] | None) -> int:
    """0 on success, 1 if attnhub failed a check, 2 if the command was wrong."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in (*COMMANDS, "-h", "--help"):
        words.insert(0, "run")
    try:
        args = _parser().parse_args(words)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return COMMANDS[args.command](args)
    except (UsageError, attnhub.UnsupportedError) as error:
        print(f"attnhub bench: {error}", file=sys.stderr)
        return 2


def _run(args: argparse.Namespace) -> int:
    device = _device(args)
    if args.seed is not None and not args.draw:
        raise UsageError("--seed needs --draw")
    named = matching(draw_cases(args.draw, args.seed or 0) if args.draw else load_cases(), args.cases)
    cases = [case.tiny() if _tiny(args, device) else case for case in named.values()]
    planned = plan_jobs(cases, [args.pass_] if args.pass_ else PASSES, find_contenders(args.contenders, device))
    if not planned:
        raise UsageError(f"none of these cases has a {args.pass_} pass")
    if args.json:
        _check_output("--json", args.json)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # report what there is, as after Ctrl-C
    try:
        results = run_suite(
            planned,
            Settings(device, args.repeats),
            workers=args.workers or default_workers(device),
            timeout_s=args.timeout,
            deadline_s=args.deadline,
            output=args.json,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    if _tiny(args, device):
        print("Tiny shapes: these times test the harness and say nothing about the cases.\n")
    print(format_report(results, markdown=args.markdown))
    return int(any(row.own and row.status in FAILURES for row in results.rows))


def _report(args: argparse.Namespace) -> int:
    if args.plot:
        _check_output("--plot", args.plot)
        if args.plot.suffix not in (".svg", ".png"):
            raise UsageError(f"--plot {args.plot} must end in .svg or .png")
        if args.metric != "device":
            raise UsageError(f"--plot draws device times, and cannot go with --metric {args.metric}")
    results = Results.load(args.json)
    if args.plot:
        save_plot(results, args.plot)
    print(format_report(results, args.metric, markdown=args.markdown))
    return 0


def _memory(args: argparse.Namespace) -> int:
    device = _device(args)
    short, long = args.tokens or growth.TOKENS[device]
    if short >= long:
        raise UsageError(f"--tokens takes the shorter length first, and got {short} {long}")
    contenders = find_contenders(args.contenders or [OWN_DEFAULT[device]], device)
    rows = list(growth.measure_growth(contenders, device, (short, long)))
    print(growth.format_growth(rows, markdown=args.markdown))
    return int(any(row.verdict in ("superlinear", "unseen") for row in rows))


def _masks(args: argparse.Namespace) -> int:
    device = _device(args)
    findings = mask_costs.Meter(_backend(args, device, list(attnhub.backends())), device).findings()
    print(mask_costs.format_findings(findings, markdown=args.markdown))
    return int(any(finding.verdict in ("missed", "error") for finding in findings))


def _train(args: argparse.Namespace) -> int:
    device = _device(args)
    backend = _backend(args, device, own_names())
    shape = training.TINY if _tiny(args, device) else training.GPT2
    curves = training.compare_training(shape, device, None if backend == AUTO else backend, args.steps)
    print(f"{backend} on {device}: {shape.layers} layers, width {shape.width}, {shape.batch} x {shape.tokens} tokens\n")
    print(training.format_curves(curves, markdown=args.markdown))
    return int(not curves.passed)


def _steps(args: argparse.Namespace) -> int:
    device = _device(args)
    if unknown := set(args.models).difference(MODELS):
        raise UsageError(f"no model is named {min(unknown)!r}. Choose from {', '.join(MODELS)}")
    agreed: list[bool] = []
    for name in args.models or MODELS:
        rows = list(steps.measure_steps(name, device, args.repeats, tiny=_tiny(args, device)))
        print(steps.format_steps(rows, header=not agreed, markdown=args.markdown), flush=True)
        agreed.append(steps.agree(rows))
    return int(not all(agreed))


def _dropins(args: argparse.Namespace) -> int:
    from attnhub_bench import dropins  # FlexAttention's module loads Dynamo, which the other commands do without.

    print(dropins.format_added(list(dropins.measure_added(_device(args), args.calls)), markdown=args.markdown))
    return 0


def _cpu(args: argparse.Namespace) -> int:
    cases = list(matching(on_cpu.CASES, args.cases).values())
    print(on_cpu.format_races(list(on_cpu.measure_races(cases, args.repeats)), markdown=args.markdown))
    return 0


COMMANDS: dict[str, Callable[[argparse.Namespace], int]] = {
    "run": _run,
    "report": _report,
    "memory": _memory,
    "masks": _masks,
    "train": _train,
    "steps": _steps,
    "dropins": _dropins,
    "cpu": _cpu,
}


def _check_output(option: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"{option} {path} must name a file in an existing folder")


def _backend(args: argparse.Namespace, device: str, names: Sequence[str]) -> str:
    backend: str = args.backend or OWN_DEFAULT[device]
    if backend not in names:
        raise UsageError(f"no backend is named {backend!r}. Choose from {', '.join(names)}")
    return backend


def _device(args: argparse.Namespace) -> str:
    if args.device == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if args.device == "cuda":
        raise UsageError("--device cuda was given, and torch finds no CUDA GPU")
    return "cpu"


def _tiny(args: argparse.Namespace, device: str) -> bool:
    return bool(args.size == "tiny" if args.size else device == "cpu")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnhub bench", description="Benchmark attnhub. The default command is run.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="check and time the cases, beside other libraries")
    report = commands.add_parser("report", help="print a saved run's table")
    memory = commands.add_parser("memory", help="show how extra memory grows with length")
    masks = commands.add_parser("masks", help="hold what masks cost to its targets")
    train = commands.add_parser("train", help="train a GPT-2-shaped model, beside eager attention")
    whole = commands.add_parser("steps", help="time models' training steps, beside their stock attentions")
    dropins = commands.add_parser("dropins", help="time what each drop-in function adds to a call")
    cpu = commands.add_parser("cpu", help="time calls of a CPU's size, beside torch's SDPA")
    count, seconds = positive(int), positive(float)

    run.add_argument("cases", nargs="*", metavar="GLOB", help="case names, such as 'short.*' (default: all)")
    run.add_argument("--draw", type=count, metavar="COUNT", help="run so many random calls in place of the workloads")
    run.add_argument("--seed", type=int, help="of --draw (default: 0)")
    run.add_argument("--pass", dest="pass_", choices=PASSES, help="only this pass")
    run.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they arrive")
    run.add_argument("--deadline", type=seconds, default=math.inf, metavar="SECONDS", help="then report what is done")
    run.add_argument("--timeout", type=seconds, default=180.0, metavar="SECONDS", help="for one job (default: 180)")
    run.add_argument("--workers", type=count, help="processes (default: as many as cores and GPU memory allow)")
    run.add_argument("--repeats", type=count, default=10, help="timed calls of each job (default: 10)")
    report.add_argument("json", type=Path, metavar="FILE")
    report.add_argument("--metric", choices=METRICS, default="device")
    report.add_argument("--plot", type=Path, metavar="FILE", help="also draw the ratios, as .svg or .png")
    memory.add_argument("--tokens", type=count, nargs=2, metavar=("SHORT", "LONG"), help="the two lengths")
    masks.add_argument("--backend", help="an attnhub backend (default: triton on a GPU, else portable)")
    train.add_argument("--backend", help="an attnhub backend, or auto (default: triton on a GPU, else portable)")
    train.add_argument("--steps", type=count, default=20, help="(default: 20)")
    whole.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: all)")
    whole.add_argument("--repeats", type=count, default=10, help="timed steps (default: 10)")
    dropins.add_argument("--calls", type=count, default=200, help="in each timed loop (default: 200)")
    cpu.add_argument("cases", nargs="*", metavar="GLOB", help="case names, such as 'bfloat16.*' (default: all)")
    cpu.add_argument("--repeats", type=count, default=7, help="turns that each contender takes (default: 7)")
    for command in (run, memory):
        command.add_argument(
            "-c",
            "--contenders",
            type=lambda text: text.split(","),
            default=[],
            metavar="A,B",
            help="attnhub's backends, auto (its choice), own (its choice among its own kernels), cudnn, fa2, fa4, "
            "flex, memeff or sdpa. From JAX: jax:BACKEND, jax:auto, jax:cudnn, jax:mha, jax:mosaic, jax:xla, or jax "
            f"for the usual ones. attnhub's other interfaces: {', '.join(DOORS)}, or doors for auto and all of those",
        )
    for command in (run, train, whole):
        command.add_argument("--size", choices=("full", "tiny"), help="(default: full on a GPU, tiny on a CPU)")
    for command in (run, memory, masks, train, whole, dropins):
        command.add_argument("--device", choices=("cuda", "cpu"), help="(default: cuda if there is one)")
    for command in (run, report, memory, masks, train, whole, dropins, cpu):
        command.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser
