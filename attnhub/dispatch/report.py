"""What `explain` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from attnhub.dispatch.choice import Choice, choose, rejections
from attnhub.dispatch.naming import find
from attnhub.dispatch.registry import registry
from attnhub.spec.check import for_backward
from attnhub.spec.problem import Pass, Problem


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Who would run a call, who cannot, and why. Print it.

    Attributes:
        problem: the call as it was read.
        choices: for each pass that can run, the backend, its configuration, the expected time and its basis.
        rejected: every reason against each backend that cannot run both passes.
        copied: the inputs that are copied first, because their strides or alignment do not suit the hardware.
    """

    problem: Problem
    choices: Mapping[Pass, Choice]
    rejected: Mapping[str, list[str]]
    copied: tuple[str, ...]

    @property
    def forward(self) -> str | None:
        return self.choices["forward"].backend.name if "forward" in self.choices else None

    @property
    def backward(self) -> str | None:
        return self.choices["backward"].backend.name if "backward" in self.choices else None

    def __repr__(self) -> str:
        p = self.problem
        sizes = " ".join(f"{name}={getattr(p, name)}" for name in ("b", "sq", "sk", "hq", "hk", "d", "d_v"))
        rows = [("call", f"{p.layout} {p.dtype} {sizes}, from {p.framework} on {p.device.name or p.device.platform}")]
        if p.features:
            rows.append(("uses", ", ".join(sorted(p.features))))
        if self.copied:
            rows.append(("copies", f"{', '.join(self.copied)}: the strides or alignment do not suit the hardware"))
        for which, choice in self.choices.items():
            config = "" if choice.config is None else f" {choice.config}"
            rows.append((which, f"{choice.backend.name}{config}, about {choice.microseconds:.0f} us ({choice.basis})"))
        rows += [("rejected", f"{name}: {'; '.join(reasons)}") for name, reasons in self.rejected.items()]
        return "\n".join(f"{label:9}{text}" for label, text in rows)


def report(problem: Problem, name: str | None, copied: tuple[str, ...]) -> Report:
    asked = list(registry().backends) if name is None else [find(name).name]
    passes = (problem, for_backward(problem, dlse=False))
    forward, backward = against = [rejections(one, name) for one in passes]
    choices = {
        one.which: choose(one, name)
        for one, reasons in zip(passes, against, strict=True)
        if not all(reasons[backend] for backend in asked)
    }
    rejected = {
        backend: reasons + [f"backward: {reason}" for reason in backward[backend] if reason not in reasons]
        for backend, reasons in forward.items()
        if reasons or backward[backend]
    }
    return Report(problem, choices, rejected | {name: [why] for name, why in registry().failures.items()}, copied)
