"""Running one failure again."""

import shlex

from attnhub_conformance.call import Call
from attnhub_conformance.case import Case
from attnhub_conformance.cases import WRITTEN
from attnhub_conformance.drivers import load_driver
from attnhub_conformance.job import Job, conduct, environment
from attnhub_conformance.trial import Trial


def reproduce(what: Call | str, backend: str, framework: str, device: str) -> float:
    """Runs a call, or the whole of a written case, in this process, where a debugger can reach it.

    Raises what goes wrong. Returns the worst error as a share of its bound.
    """
    case = Case("call", (what,)) if isinstance(what, Call) else {each.name: each for each in WRITTEN}.get(what)
    if case is None:
        raise ValueError(f"There is no written case {what!r}. `python -m attnhub_conformance --list` names them.")
    if framework not in case.frameworks:
        raise ValueError(f"framework must be {' or '.join(case.frameworks)} for this case, got {framework!r}.")
    with environment(device):
        trial = Trial(load_driver(framework, device), backend)
        conduct(trial, Job(case, backend, framework, device))
    return trial.worst


def lines_to_reproduce(job: Job, tier: str) -> list[str]:
    if job.case.feature == "random":  # what hypothesis draws changes with its version, so the name is not enough
        arguments = ", ".join(map(repr, (job.case.calls[0], job.backend, job.framework, job.device)))
        return ["from attnhub_conformance import *", f"reproduce({arguments})"]
    place = ["--backend", job.backend, "--framework", job.framework, "--device", job.device, "--tier", tier]
    return [shlex.join(["python", "-m", "attnhub_conformance", *place, "-k", job.case.name])]
