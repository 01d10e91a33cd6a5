"""A set of measurements, which predicts times from the nearest of them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from attnhub.dispatch import distance
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.profile import Profile

NEIGHBOURS = 6


class Guess(NamedTuple):
    microseconds: float
    support: float  # the share of the neighbours' weight that timed this candidate
    exact: bool  # it was timed on this very profile


class Table:
    """A later measurement of a profile replaces an earlier one's verdicts, candidate by candidate."""

    def __init__(self, measurements: Iterable[Measurement] = ()) -> None:
        self._times: dict[Profile, dict[str, float]] = {}
        self._wrong: dict[Hashable, dict[Profile, frozenset[str]]] = {}
        self._points: dict[Hashable, dict[Profile, tuple[float, ...]]] = {}
        self._blends: BoundedCache[dict[str, Guess]] = BoundedCache(2048)
        for measurement in measurements:
            self.add(measurement)

    def add(self, measurement: Measurement) -> None:
        profile, family = measurement.profile, distance.family(measurement.profile)
        times = self._times.get(profile, {}) | dict(measurement.times)
        self._times[profile] = {label: time for label, time in times.items() if label not in measurement.wrong}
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

    def guess(self, profile: Profile, cores: int, labels: Collection[str], radius: float) -> dict[str, Guess]:
        """A time for each of these candidates that was measured within `radius`."""
        if not self._times:
            return {}
        own = self._times.get(profile, {})
        if exact := {label: Guess(own[label], 1.0, True) for label in labels if label in own}:
            return exact
        key = (profile.coarse(), cores, tuple(labels), radius)
        blends = self._blends
        found = blends.get(key)
        return blends.add(key, self._blend(*key)) if found is None else found

    def _blend(self, profile: Profile, cores: int, labels: tuple[str, ...], radius: float) -> dict[str, Guess]:
        """The neighbours' weighted mean, each first brought to the scale of those before it.

        Only a neighbour's ratios carry over. The mean is arithmetic, so a candidate that is sometimes far behind loses
        to one that is always close.
        """
        here, offered = distance.point(profile, cores), set(labels)
        points = self._points.get(distance.family(profile), {}).copy()  # Another thread may be tuning.
        gaps = ((math.dist(here, there), other) for other, there in points.items())
        near = [(gap, other) for gap, other in gaps if gap <= radius and not offered.isdisjoint(self._times[other])]
        means: dict[str, float] = {}
        weights = dict.fromkeys(labels, 0.0)
        total = 0.0
        for gap, other in heapq.nsmallest(NEIGHBOURS, near):
            weight = (gap * gap + 0.1) ** -2
            times = {label: time for label, time in self._times[other].items() if label in offered}
            scale = common_scale(means, times) or distance.work(profile) / distance.work(other)
            total += weight
            for label, time in times.items():
                weights[label] += weight
                mean = means.get(label, 0.0)
                means[label] = mean + (time * scale - mean) * weight / weights[label]
        return {label: Guess(mean, weights[label] / total, False) for label, mean in means.items()}


def common_scale(known: Mapping[str, float], other: Mapping[str, float]) -> float | None:
    """The factor that brings `other` to `known`, judged mostly by the fastest candidates that both have."""
    shared = [label for label in other if label in known]
    if not shared:
        return None
    best = min(known[label] for label in shared)
    weights = {label: (best / known[label]) ** 4 for label in shared}
    logs = sum(weight * math.log(known[label] / other[label]) for label, weight in weights.items())
    return math.exp(logs / sum(weights.values()))
