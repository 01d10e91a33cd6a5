"""A set of measurements, which predicts times from the nearest of them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from attnhub.dispatch import distance
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.profile import Profile

NEIGHBOURS = 10


class Guess(NamedTuple):
    microseconds: float
    exact: bool  # it was timed on this very profile, or its twin


class Table:
    """A later measurement of a profile replaces an earlier one's verdicts, candidate by candidate."""

    def __init__(self, measurements: Iterable[Measurement] = ()) -> None:
        self._times: dict[Profile, dict[str, float]] = {}
        self._estimates: dict[Profile, dict[str, float]] = {}
        self._wrong: dict[Hashable, dict[Profile, frozenset[str]]] = {}
        self._points: dict[Hashable, dict[Profile, tuple[float, ...]]] = {}
        self._blends: BoundedCache[dict[str, float]] = BoundedCache(2048)
        for measurement in measurements:
            self.add(measurement)

    def add(self, measurement: Measurement) -> None:
        profile, family = measurement.profile, distance.family(measurement.profile)
        times = self._times.get(profile, {}) | dict(measurement.times)
        self._times[profile] = {label: time for label, time in times.items() if label not in measurement.wrong}
        self._estimates[profile] = self._estimates.get(profile, {}) | dict(measurement.estimates)
        verdicts = self._wrong.get(profile.kernel, {})
        wrong = verdicts.get(profile, frozenset()).difference(measurement.times) | measurement.wrong
        if wrong or profile in verdicts:
            self._wrong[profile.kernel] = verdicts | {profile: wrong}
        place = distance.point(profile.coarse(), measurement.device.cores)
        self._points.setdefault(family, {})[profile] = place
        self._blends = BoundedCache(2048)

    def wrong(self, profile: Profile) -> frozenset[str]:
        """The candidates that gave a wrong answer for this kernel, at any lengths."""
        return frozenset().union(*self._wrong.get(profile.kernel, {}).values()) if self._wrong else frozenset()

    def guess(self, profile: Profile, cores: int, estimates: Mapping[str, float], radius: float) -> dict[str, Guess]:
        """A time for each of these candidates that was measured within `radius`."""
        if not self._times:
            return {}
        for own in (self._times.get(profile, {}), self._times.get(profile.twin, {})):
            if exact := {label: Guess(own[label], True) for label in estimates if label in own}:
                return exact
        key = (profile.coarse(), cores, tuple(estimates), radius)
        blends = self._blends
        found = blends.get(key)
        found = blends.add(key, self._blend(key[0], cores, estimates, radius)) if found is None else found
        return {label: Guess(factor * estimates[label], False) for label, factor in found.items()}

    def _blend(self, profile: Profile, cores: int, offered: Mapping[str, float], radius: float) -> dict[str, float]:
        """What to multiply each candidate's estimate by: the weighted mean over the nearest neighbours that timed it.

        An estimate knows of tile edges and waves, which change too quickly for neighbours to show. Each neighbour is
        first brought to the scale of those before it, so that only its ratios carry over. The mean is arithmetic, so a
        candidate that is sometimes far behind loses to one that is always close.
        """
        here = distance.point(profile, cores)
        points = self._points.get(distance.family(profile), {}).copy()  # Another thread may be tuning.
        gaps = ((math.dist(here, there), other) for other, there in points.items())
        means: dict[str, float] = {}
        weights: dict[str, list[float]] = {label: [] for label in offered}
        for gap, other in heapq.nsmallest(6 * NEIGHBOURS, (pair for pair in gaps if pair[0] <= radius)):
            times, estimates = self._times[other], {**offered, **self._estimates[other]}
            factors = {label: time / estimates[label] for label, time in times.items() if label in offered}
            scale, weight = common_scale(means, factors) or 1.0, (gap * gap + 0.5) ** -2
            for label, factor in factors.items():
                if len(weights[label]) < NEIGHBOURS:
                    weights[label].append(weight)
                    mean = means.get(label, 0.0)
                    means[label] = mean + (factor * scale - mean) * weight / sum(weights[label])
        return means


def common_scale(known: Mapping[str, float], other: Mapping[str, float]) -> float | None:
    """The factor that brings `other` to `known`, judged mostly by the fastest candidates that both have."""
    shared = [label for label in other if label in known]
    if not shared:
        return None
    best = min(known[label] for label in shared)
    weights = {label: (best / known[label]) ** 4 for label in shared}
    logs = sum(weight * math.log(known[label] / other[label]) for label, weight in weights.items())
    return math.exp(logs / sum(weights.values()))
