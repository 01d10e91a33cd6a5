"""The units of work in a run, and the order in which they start."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from attnhub_bench.cases import Case, Pass
from attnhub_bench.contenders.base import Contender, Refused
from attnhub_bench.floor import floor_us
from attnhub_bench.results import Row, Status


@dataclass(frozen=True)
class Job:
    case: Case
    pass_: Pass
    contender: Contender
    variant: str = ""
    alternative: bool = False  # not its contender's first variant

    def row(self, status: Status, note: str = "", **measured: Any) -> Row:
        return Row(
            case=self.case.name,
            pass_=self.pass_,
            contender=self.contender.name,
            own=self.contender.own,
            variant=self.variant,
            status=status,
            floor_us=floor_us(self.case) if self.pass_ == "forward" else None,
            note=next(iter(note.strip().splitlines()), ""),
            **measured,
        )

    @property
    def urgency(self) -> tuple[bool, bool, float]:
        """Long compiles start early, so that no core idles at the end.

        What a deadline must not cut comes before them: attnhub, and peers that compile nothing. Alternatives come last,
        and those that follow another wait until it has had the time to compile.
        """
        cost = self.contender.compile_cost
        size = (3 if self.pass_ == "train" else 1) * (1 + self.case.d / 128)
        return self.contender.own or not cost, not (self.alternative or self.contender.follows), cost * size


def plan_jobs(cases: Iterable[Case], passes: Sequence[Pass], contenders: Sequence[Contender]) -> dict[Job, Row]:
    """Each job with its row so far, in the table's order: "unfinished", or why its contender refuses it."""
    rows = {}
    for case in cases:
        for pass_, contender in product([pass_ for pass_ in case.passes if pass_ in passes], contenders):
            try:
                contender.require(case)
                for index, variant in enumerate(contender.variants(case)):
                    job = Job(case, pass_, contender, variant, alternative=index > 0)
                    rows[job] = job.row("unfinished")
            except Refused as refusal:
                job = Job(case, pass_, contender)
                rows[job] = job.row(refusal.status, str(refusal))
    return rows
