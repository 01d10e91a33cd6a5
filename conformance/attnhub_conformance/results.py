"""A run's outcomes, arranged for reading: the matrix, the groups of failures and the verdict."""

import collections
import re
from dataclasses import dataclass
from typing import NamedTuple

from attnhub_conformance.cases import CAN_DRAW
from attnhub_conformance.job import Job, Outcome
from attnhub_conformance.selection import Selection

Result = tuple[Job, Outcome]

LEGEND = (
    "Cases passed / cases run, and the worst error as a share of its bound. The rest were rightly refused, as were all "
    "under '-'. 'fwd': no gradients."
)


class Cell(NamedTuple):
    counts: collections.Counter[str]
    worst: float
    forward_only: bool

    def __str__(self) -> str:
        wrong, passed = self.counts["failed"] + self.counts["crashed"], self.counts["passed"]
        total = wrong + passed + self.counts["refused"]
        if wrong:
            text = f"FAIL {wrong}/{total}"
        else:
            text = f"{passed}/{total} {self.worst:.2f}{' fwd' * self.forward_only}" if passed else "-" * bool(total)
        return f"{text} ?{self.counts['unfinished']}".strip() if self.counts["unfinished"] else text


@dataclass(frozen=True)
class Results:
    selection: Selection
    outcomes: list[Result]  # in the order of the selection's jobs
    seconds: float

    @property
    def columns(self) -> list[str]:
        return sorted({job.column for job, _ in self.outcomes})

    def matrix(self) -> dict[str, dict[str, Cell]]:
        """A row for each feature, with a cell for each column."""
        cells = collections.defaultdict(list)
        for job, outcome in self.outcomes:
            cells[job.case.feature, job.column].append(outcome)
        features = sorted({feature for feature, _ in cells})
        return {feature: {column: _cell(cells[feature, column]) for column in self.columns} for feature in features}

    def failures(self) -> list[list[Result]]:
        """Failures that read alike but for their numbers, largest group first, each led by its shortest call."""
        groups = collections.defaultdict(list)
        for job, outcome in self.outcomes:
            if outcome.wrong:
                gist = re.sub(r"\[.*?\]|-?\d[\d.e+-]*", "", outcome.message.partition(";")[0])[:120]
                groups[job.backend, gist].append((job, outcome))
        ordered = sorted(groups.values(), key=len, reverse=True)
        return [sorted(group, key=lambda result: len(result[1].call)) for group in ordered]

    def idle(self) -> list[str]:
        """What was asked for by name but ran no case, which is not to be mistaken for conforming."""
        tried = [job for job, outcome in self.outcomes if outcome.status == "passed" or outcome.wrong]
        ran = {job.backend for job in tried} | {job.framework for job in tried}
        return [name for name in dict.fromkeys(self.selection.named) if name not in ran]

    @property
    def conforms(self) -> bool:
        statuses = {outcome.status for _, outcome in self.outcomes}
        return "passed" in statuses and statuses <= {"passed", "refused", "skipped"} and not self.idle()

    def notes(self) -> list[str]:
        """What was not tested, and why."""
        reasons = collections.defaultdict(list)
        for job, outcome in self.outcomes:
            if outcome.status in ("skipped", "unfinished"):
                reasons[f"{outcome.status}: {outcome.message}"].append(f"{job.column} {job.case.name}")
        notes = [
            f"{len(names)} {why} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})" for why, names in reasons.items()
        ]
        notes += [f"{name} ran no case" for name in self.idle()]
        return notes if CAN_DRAW else [*notes, "no random specs: they need hypothesis"]

    def verdict(self) -> str:
        counts = collections.Counter(outcome.status for _, outcome in self.outcomes)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        place = f"{self.selection.tier} tier on {self.selection.device}"
        return f"{'PASS' if self.conforms else 'FAIL'}: {tally}; {place}, {self.seconds:.0f} s"


def _cell(outcomes: list[Outcome]) -> Cell:
    checked = {name for outcome in outcomes for name in outcome.checked}
    worst = max((outcome.worst for outcome in outcomes), default=0.0)
    counts = collections.Counter[str](outcome.status for outcome in outcomes)
    return Cell(counts, worst, "out" in checked and "dq" not in checked)
