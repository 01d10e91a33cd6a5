"""Each candidate's expected time, from the best evidence there is for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from attnhub.dispatch.profile import Profile
from attnhub.dispatch.table import Guess, Table, common_scale

Basis: TypeAlias = Literal["tuned", "shipped", "estimate"]

NEAR = 1.0  # within this distance, this machine's measurements come before the shipped ones
FAR = 4.5  # beyond it, a measurement says less than an estimate
DOUBT = 0.25  # how far ahead a candidate with no measurements must seem, to be preferred to one that has them


class Prediction(NamedTuple):
    microseconds: float
    basis: Basis
    exact: bool
    cost: float  # the time, marked up by how little is known of it: what is compared


def predict(
    profile: Profile, cores: int, estimates: Mapping[str, float], tuned: Table, shipped: Sequence[Table]
) -> dict[str, Prediction]:
    """For every label of `estimates`. Each source adds the candidates that those before it lack, on their scale."""
    sources: list[tuple[Basis, Table, float]] = [("tuned", tuned, NEAR)]
    sources += [("shipped", table, FAR) for table in shipped]
    found: dict[str, Prediction] = {}
    for basis, table, radius in (*sources, ("tuned", tuned, FAR)):
        guesses = table.guess(profile, cores, estimates, radius)
        # Another call's irregular mask may have hidden any share of the keys, so only the ratios of its times say much.
        foreign = basis == "shipped" and profile.irregular and not any(guess.exact for guess in guesses.values())
        _extend(found, basis, guesses, estimates if foreign else {})
        if len(found) == len(estimates):
            return found
    _extend(found, "estimate", {label: Guess(time, False) for label, time in estimates.items()}, {})
    return found


def _extend(
    found: dict[str, Prediction], basis: Basis, guesses: Mapping[str, Guess], anchors: Mapping[str, float]
) -> None:
    """On the scale of what has been found, or if there is nothing yet, on that of any anchors."""
    if not guesses:
        return
    known = {label: prediction.microseconds for label, prediction in found.items()} or anchors
    scale = common_scale(known, {label: guess.microseconds for label, guess in guesses.items()}) or 1.0
    for label, (time, exact) in guesses.items():
        if label not in found:
            found[label] = Prediction(time * scale, basis, exact, time * scale * (1 + DOUBT * (basis == "estimate")))
