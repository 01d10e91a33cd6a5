"""Times a call's candidates on this machine, and stores what it finds."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Mapping, Sequence

from attnhub.dispatch import store
from attnhub.dispatch.measurement import Measurement, model_of
from attnhub.dispatch.offers import Offer, eligible, offers, rejections
from attnhub.dispatch.prediction import NEAR
from attnhub.dispatch.profile import Profile
from attnhub.dispatch.trial import Rig, Trial, race
from attnhub.dispatch.versions import versions_of
from attnhub.spec.check import for_backward
from attnhub.spec.problem import Problem
from attnhub.spec.record import Array

BUDGET_US = 20_000  # for each candidate

_one_at_a_time = threading.RLock()


def tune(
    problem: Problem,
    arrays: Sequence[Array],
    name: str | None,
    rig: Rig,
    *,
    backward: bool,
    differentiated: tuple[int, ...] = (),
) -> None:
    """The forward pass; with `backward`, also the two passes of training, if some backend runs them."""
    eligible(problem, name)
    passes = [problem]
    if backward:
        training = _training_passes(problem, differentiated)
        if all(_can_run(one, name) for one in training):
            passes = list(dict.fromkeys((problem, *training)))
    for one in () if problem.empty else passes:
        _measure(one, arrays, offers(one, eligible(one, name)), rig)


def on_first_use() -> bool:
    return os.environ.get("ATTNHUB_TUNE") == "1"


def tune_if_new(
    problem: Problem,
    arrays: Sequence[Array],
    name: str | None,
    rig: Rig,
    *,
    training: bool,
    differentiated: tuple[int, ...] = (),
) -> None:
    """The passes that have a choice to make, and that were not yet measured near here."""
    if problem.empty or "deterministic" in problem.features:
        return
    table = store.tuned(problem.device, problem.framework)
    for one in _training_passes(problem, differentiated) if training else [problem]:
        profile, offered = Profile.of(one), offers(one, eligible(one, name))
        estimates = {label: offer.estimate for label, offer in offered.items()}
        known = table.wrong(profile).union(table.guess(profile, one.device.cores, estimates, NEAR))
        if len(offered) > 1 and not known.issuperset(offered):
            _measure(one, arrays, offered, rig)


def result_of(
    problem: Problem, offered: Mapping[str, Offer], times: Mapping[str, float], wrong: frozenset[str]
) -> Measurement:
    versions = versions_of(problem.framework, {offered[label].backend for label in (*times, *wrong)})
    estimates = {label: offer.estimate for label, offer in offered.items()}
    profile = Profile.of(problem)
    return Measurement(model_of(problem.device), problem.framework, versions, profile, times, estimates, wrong)


def _training_passes(problem: Problem, differentiated: tuple[int, ...]) -> list[Problem]:
    forward = dataclasses.replace(problem, features=problem.features | {"lse"})
    return [forward, for_backward(problem, dlse=False, differentiated=differentiated, own_residuals=True)]


def _can_run(problem: Problem, name: str | None) -> bool:
    return any(not reasons for backend, reasons in rejections(problem, name).items() if name in (None, backend))


def _measure(problem: Problem, arrays: Sequence[Array], offered: Mapping[str, Offer], rig: Rig) -> None:
    with _one_at_a_time, rig.isolated():
        trial = Trial(problem, arrays, rig)
        bound = {label: offer.bind(trial.problem) for label, offer in offered.items()}
        judged = [label for label, offer in offered.items() if not offer.backend.approximate and label != "portable"]
        wrong = frozenset(label for label in judged if not trial.is_right(bound[label]))
        times = race({label: trial.timer(bound[label]) for label in offered if label not in wrong}, BUDGET_US)
        store.save(result_of(problem, offered, times, wrong))
    if wrong:
        message = f"attnhub will not choose {', '.join(sorted(wrong))}: its {problem.which} pass gave a wrong answer."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
