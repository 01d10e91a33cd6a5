"""What the harness asks of a contender."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from attnhub_bench.cases import Case
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.results import Status
from attnhub_bench.subject import Subject, TorchSubject

DEFAULT_VARIANT = "default"


class Refused(Exception):
    """The contender does not offer this case, which is no failure."""

    def __init__(self, reason: str, status: Status = "unsupported") -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Contender(ABC):
    """One way to compute attention. Instances travel to workers, so they hold no tensors."""

    name: str
    own: ClassVar[bool] = False
    needs_gpu: ClassVar[bool] = False
    compile_cost: ClassVar[float] = 0  # relative to other contenders; it only orders the work
    follows: ClassVar[bool] = False  # it finds on disk the kernels that another contender compiles

    def require(self, case: Case) -> None:  # noqa: B027
        """Raises `Refused` if it cannot express the case."""

    def variants(self, case: Case) -> tuple[str, ...]:
        """The settings to try on a case that it takes, the likeliest first. The fastest counts."""
        return (DEFAULT_VARIANT,)

    @abstractmethod
    def prepare(self, inputs: Inputs, variant: str) -> AbstractContextManager[Attend]:
        """Do all that is not timed, and provide the call that is. May raise `Refused`."""

    @contextmanager
    def subject(self, inputs: Inputs, variant: str) -> Iterator[Subject]:
        """That call with its backward pass, if the inputs are for training."""
        with self.prepare(inputs, variant) as attend:
            yield TorchSubject(inputs.step(attend), inputs.q.device.type)

    def ran(self, inputs: Inputs) -> str:
        """Within `subject`, what it chose to run, if it had a choice."""
        return ""


def refuse_features(case: Case, *features: str) -> None:
    """Raise `Refused` if the case uses one of these fields or masks."""
    used = [feature for feature in features if case.mask == feature or getattr(case, feature, False)]
    if used:
        raise Refused(f"does not take {', '.join(used)}")
