"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from attnhub.dispatch.choice import Choice, Ranking, rank
from attnhub.dispatch.naming import find
from attnhub.dispatch.offers import rejections
from attnhub.dispatch.registry import registry
from attnhub.dispatch.sparsity import TILE, share_visited
from attnhub.spec.check import for_backward
from attnhub.spec.problem import Pass, Problem

_BASES = {
    ("tuned", True): "tuned on this machine",
    ("tuned", False): "from similar calls tuned on this machine",
    ("shipped", True): "a shipped measurement",
    ("shipped", False): "from shipped measurements of similar calls",
    ("estimate", False): "estimate",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Who would run a call, who cannot, and why. Print it.

    Attributes:
        problem: the call as it was read.
        rankings: for each pass that some backend supports, its candidates, and those left out for wrong answers.
        rejected: every reason against each backend that cannot run both passes.
        copied: the inputs that are copied first, because their strides or alignment do not suit the hardware.
    """

    problem: Problem
    rankings: Mapping[Pass, Ranking]
    rejected: Mapping[str, list[str]]
    copied: tuple[str, ...]

    @property
    def choices(self) -> dict[Pass, Choice]:
        """For each pass that can run, the backend, its configuration, the expected time and its basis."""
        return {which: ranking.choices[0] for which, ranking in self.rankings.items() if ranking.choices}

    @property
    def forward(self) -> str | None:
        return self.choices["forward"].backend.name if "forward" in self.choices else None

    @property
    def backward(self) -> str | None:
        return self.choices["backward"].backend.name if "backward" in self.choices else None

    @functools.cached_property
    def tiles_visited(self) -> float | None:
        """The share of 128 x 128 tiles that the mask does not rule out. None without a mask, or if arrays decide."""
        return share_visited(self.problem)

    def __repr__(self) -> str:
        return self.text()

    def text(self, *, all_candidates: bool = False) -> str:
        p = self.problem
        sizes = " ".join(f"{name}={getattr(p, name)}" for name in ("b", "sq", "sk", "hq", "hk", "d", "d_v"))
        rows = [("call", f"{p.layout} {p.dtype} {sizes}, from {p.framework} on {p.device.name or p.device.platform}")]
        if p.features:
            rows.append(("uses", ", ".join(sorted(p.features))))
        if self.tiles_visited is not None:
            rows.append(("visits", f"{100 * self.tiles_visited:.3g}% of the {TILE} x {TILE} tiles"))
        if self.copied:
            rows.append(("copies", f"{', '.join(self.copied)}: the strides or alignment do not suit the hardware"))
        for which, (choices, wrong) in self.rankings.items():
            for place, choice in enumerate(choices if all_candidates else choices[:1]):
                expected = f"about {choice.microseconds:.0f} us ({_BASES[choice.basis, choice.exact]})"
                rows.append(("" if place else which, f"{choice.label}, {expected}"))
            rows += [("wrong", f"{label}: its {which} pass gave a wrong answer when tuned") for label in wrong]
        rows += [("rejected", f"{name}: {'; '.join(reasons)}") for name, reasons in self.rejected.items()]
        return "\n".join(f"{label:9}{text}" for label, text in rows)


def report(problem: Problem, name: str | None, copied: tuple[str, ...], differentiated: tuple[int, ...] = ()) -> Report:
    asked = list(registry().backends) if name is None else [find(name).name]
    passes = (problem, for_backward(problem, dlse=False, differentiated=differentiated, own_residuals=True))
    forward, backward = against = [rejections(one, name) for one in passes]
    rankings = {
        one.which: rank(one, name)
        for one, reasons in zip(passes, against, strict=True)
        if not all(reasons[backend] for backend in asked)
    }
    rejected = {
        backend: reasons + [f"backward: {reason}" for reason in backward[backend] if reason not in reasons]
        for backend, reasons in forward.items()
        if reasons or backward[backend]
    }
    return Report(problem, rankings, rejected | {name: [why] for name, why in registry().failures.items()}, copied)
