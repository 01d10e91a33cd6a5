"""What a worker does with a contender's call, whichever framework makes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from attnhub_bench.allocations import Unseen, extra_bytes
from attnhub_bench.inputs import Step
from attnhub_bench.timing import Timing, measure


class Subject(Protocol):
    def results(self) -> tuple[Tensor, ...]:
        """What a `Step` returns."""

    def extra_bytes(self) -> int | None:
        """Beyond its inputs and results. None if that cannot be told."""

    def measure(self, repeats: int) -> tuple[Timing, Timing]:
        """Device time and host time."""


@dataclass(frozen=True)
class TorchSubject:
    step: Step
    device: str

    def results(self) -> tuple[Tensor, ...]:
        return self.step()

    def extra_bytes(self) -> int | None:
        try:
            return extra_bytes(self.step, self.device)
        except Unseen:
            return None

    def measure(self, repeats: int) -> tuple[Timing, Timing]:
        return measure(self.step, self.device, repeats)
