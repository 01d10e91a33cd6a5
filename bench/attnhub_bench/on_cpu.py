"""attnhub beside torch's SDPA on a CPU, at sizes that suit one."""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from attnhub_bench.cases import Case
from attnhub_bench.contenders.base import DEFAULT_VARIANT
from attnhub_bench.contenders.own import AUTO, Attnhub
from attnhub_bench.contenders.sdpa import Sdpa
from attnhub_bench.inputs import Step, make_inputs
from attnhub_bench.reference import check
from attnhub_bench.tables import render

LOOP_S = 0.02  # A quicker call is repeated for about this long.
_SHAPES = (
    Case.of("full-1k", sq=1024, hq=8, d=64, train=True),
    Case.of("causal-2k", sq=2048, hq=8, hk=2, d=128, mask="causal", train=True),
    Case.of("vit-197", b=4, sq=197, hq=12, d=64, train=True),
    Case.of("bias-512", sq=512, hq=8, d=64, bias=True),
    Case.of("decode-4k", sq=1, sk=4096, hq=32, hk=8, d=128),
    Case.of("tiny-16", sq=16, hq=4, d=32, mask="causal", train=True),
    Case.of("window-8k", sq=8192, hq=4, d=64, mask="window", window=511, train=True),
    Case.of("documents-8k", sq=8192, hq=4, d=64, mask="documents", lengths=[400, 1.0], train=True),
)
CASES = {
    f"{dtype}.{case.name}": replace(case, name=f"{dtype}.{case.name}", dtype=dtype)
    for dtype in ("float32", "bfloat16")
    for case in _SHAPES
}


class Race(NamedTuple):
    case: Case
    pass_: str
    own_us: float
    sdpa_us: float

    @property
    def target(self) -> float:
        """Of SDPA's time over attnhub's. SDPA needs a dense mask for a window or documents."""
        return 5.0 if self.case.mask in ("window", "documents") else 0.95


def measure_races(cases: Sequence[Case], repeats: int) -> Iterator[Race]:
    for case in cases:
        for pass_ in case.passes:
            inputs = make_inputs(case, "cpu", train=pass_ == "train")
            with (
                Attnhub(AUTO).prepare(inputs, DEFAULT_VARIANT) as own,
                Sdpa("sdpa").prepare(inputs, DEFAULT_VARIANT) as sdpa,
            ):
                check(inputs, inputs.step(own)())
                yield Race(case, pass_, *_quickest([inputs.step(own), inputs.step(sdpa)], repeats))


def _quickest(steps: Sequence[Step], repeats: int) -> list[float]:
    """Microseconds of CPU time. The steps take turns, so that other processes disturb them alike."""
    timers = [timeit.Timer(step, timer=time.process_time) for step in steps]
    number = math.ceil(LOOP_S / max(1e-5, *(min(timer.repeat(2, 1)) for timer in timers)))
    turns = [[timer.timeit(number) / number * 1e6 for timer in timers] for _ in range(repeats)]
    return [min(times) for times in zip(*turns, strict=True)]


def format_races(races: Sequence[Race], *, markdown: bool = False) -> str:
    lines = []
    for race in races:
        ratio = race.sdpa_us / race.own_us
        times = f"{race.own_us:.1f}", f"{race.sdpa_us:.1f}", f"{ratio:.2f}"
        lines.append(
            [race.case.name, race.pass_, *times, f"{race.target:g} {'met' if ratio >= race.target else 'missed'}"]
        )
    return render(
        ["case", "pass", "attnhub us", "sdpa us", "sdpa/attnhub", "target"], lines, labels=2, markdown=markdown
    )
