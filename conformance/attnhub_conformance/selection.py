"""Which jobs to run, from the options that the command line and pytest share."""

import argparse
import fnmatch
import importlib.util
from dataclasses import dataclass

from attnhub_conformance.case import FRAMEWORKS, TIERS, Case
from attnhub_conformance.cases import GROUPS, all_cases
from attnhub_conformance.declared import available_backends, why_unavailable
from attnhub_conformance.drivers import load_driver
from attnhub_conformance.drivers.base import Unavailable
from attnhub_conformance.job import Job, environment


@dataclass(frozen=True)
class Selection:
    jobs: list[Job]
    device: str
    tier: str
    named: list[str]  # the backends and frameworks that were asked for by name


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, at most 1000000, got {text}")
    return value


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", metavar="NAME", help="may be repeated; default: every available one")
    add("--framework", action="append", choices=FRAMEWORKS, help="may be repeated; default: every installed one")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--tier", choices=TIERS, help="default: core on a CPU, quick on a GPU")
    add("-k", "--case", action="append", metavar="PATTERN", help="a group, feature, case or glob; may be repeated")
    add("--timeout", type=seconds, default=600.0, metavar="SECONDS", help="for one case; default: 600")


def select(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Selection:
    """Reports a bad choice through `parser.error`."""
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    frameworks = list(dict.fromkeys(options.framework or installed))
    if missing := [name for name in frameworks if name not in installed] if frameworks else ["torch or jax"]:
        parser.error(f"{missing[0]} is not installed")
    available = available_backends()
    backends = list(dict.fromkeys(options.backend or available))
    for name in backends:
        if name not in available:
            parser.error(f"backend {name!r} {why_unavailable(name)}. The available ones are {', '.join(available)}")

    device = options.device or ("cuda" if _has_gpu(frameworks[0]) else "cpu")
    tier = options.tier or ("core" if device == "cpu" else "quick")
    cases = list(all_cases(tier))
    if options.case:
        matches = {p: [case for case in cases if _matches(case, p)] for p in options.case}
        for pattern in (pattern for pattern, found in matches.items() if not found):
            features = ", ".join(sorted({case.feature for case in cases}))
            parser.error(f"no case matches {pattern!r}. The features are {features}; --list names the cases")
        cases = [case for case in cases if any(case in found for found in matches.values())]

    jobs = [
        Job(part, backend, framework, device)
        for framework in frameworks
        for case in cases
        if (part := case.within(tier, framework)) and not (case.gpus and device == "cpu")
        for backend in backends
    ]
    if not jobs:
        parser.error(f"none of the chosen cases runs from {' or '.join(frameworks)} on {device} in the {tier} tier")
    return Selection(jobs, device, tier, [*(options.backend or ()), *(options.framework or ())])


def _matches(case: Case, pattern: str) -> bool:
    return case.feature in GROUPS.get(pattern, (pattern,)) or fnmatch.fnmatchcase(case.name, pattern)


def _has_gpu(framework: str) -> bool:
    try:
        with environment("cuda"):
            load_driver(framework, "cuda")
    except Unavailable:
        return False
    return True
