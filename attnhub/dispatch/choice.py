"""Picks the backend and configuration for one pass."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from attnhub.dispatch import history, store
from attnhub.dispatch.backend import Backend
from attnhub.dispatch.measurement import model_of
from attnhub.dispatch.naming import find
from attnhub.dispatch.offers import eligible, label_of, offers
from attnhub.dispatch.prediction import Basis, predict
from attnhub.dispatch.profile import Profile
from attnhub.dispatch.shipped import shipped
from attnhub.dispatch.table import Table
from attnhub.errors import UnsupportedError
from attnhub.spec.problem import Problem

_NOTHING = Table()


class Choice(NamedTuple):
    backend: Backend
    config: Hashable
    microseconds: float
    basis: Basis  # where that time comes from
    exact: bool = False  # this very call was timed, and not just calls like it

    @property
    def label(self) -> str:
        return label_of(self.backend, self.config)


class Ranking(NamedTuple):
    choices: list[Choice]  # the best first
    wrong: list[str]  # left out, for the wrong answers that they gave when tuned


def rank(problem: Problem, name: str | None) -> Ranking:
    able = eligible(problem, name)
    if problem.empty:  # There is no product to take, so no kernel need cope with it.
        return Ranking([Choice(*offer, "estimate") for offer in offers(problem, [find("portable")]).values()], [])
    offered, profile = offers(problem, able), Profile.of(problem)
    tuned = store.tuned(problem.device, problem.framework)
    wrong = tuned.wrong(profile).intersection(offered)
    predictions = predict(
        profile,
        problem.device.cores,
        {label: offer.estimate for label, offer in offered.items() if label not in wrong},
        _NOTHING if "deterministic" in problem.features else tuned,
        shipped(model_of(problem.device)),
    )
    handicap = history.handicap(problem)

    def cost(label: str) -> float:
        prediction = predictions[label]
        asked_for = prediction.exact and prediction.basis == "tuned"
        return prediction.cost if asked_for else handicap(label, offered[label], prediction.cost)

    def choice(label: str) -> Choice:
        return Choice(offered[label].backend, offered[label].config, *predictions[label][:3])

    return Ranking([choice(label) for label in sorted(predictions, key=cost)], sorted(wrong))


def choose(problem: Problem, name: str | None) -> Choice:
    choices, wrong = rank(problem, name)
    if choices:
        return choices[0]
    if not wrong:
        raise UnsupportedError(f"Backend {name!r} declares this call's {problem.which} pass, but offers no candidate.")
    raise UnsupportedError(
        f"Every candidate for this call's {problem.which} pass gave a wrong answer when tuned: {', '.join(wrong)}. "
        "Once that is mended, tune the same call again, or run `attnhub cache --clear-tuning`."
    )
