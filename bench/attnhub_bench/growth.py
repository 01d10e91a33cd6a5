"""How attnhub's extra memory grows between two lengths."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from attnhub_bench.allocations import Unseen, extra_bytes
from attnhub_bench.cases import PASSES, Case, Pass
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused
from attnhub_bench.inputs import make_inputs
from attnhub_bench.tables import render

TOKENS = {"cuda": (8192, 81920), "cpu": (2048, 20480)}
SHAPES: dict[str, dict[str, Any]] = {
    "cuda": {"hq": 8, "hk": 2, "d": 128},
    "cpu": {"hq": 2, "hk": 1, "d": 32, "dtype": "float32"},
}
SPECS: dict[str, dict[str, Any]] = {
    "causal": {"mask": "causal"},
    "sliding window": {"mask": "window", "window": 255},
    "segments": {"mask": "documents", "lengths": (400, 1.0)},
    "packed": {"mask": "causal", "packed": True, "lengths": (400, 1.0)},
}
SLACK = 1.25
SLACK_BYTES = 1 << 20  # an allocator's rounding


@dataclass(frozen=True)
class Growth:
    backend: str
    spec: str
    pass_: Pass
    tokens: tuple[int, int]
    extra_bytes: list[int] = field(default_factory=list)  # at each length
    absence: str = "unsupported"  # why there are none

    @property
    def verdict(self) -> str:
        if not self.extra_bytes:
            return self.absence
        small, large = self.extra_bytes
        return "linear" if large <= small * self.tokens[1] / self.tokens[0] * SLACK + SLACK_BYTES else "superlinear"


def measure_growth(contenders: Sequence[Contender], device: str, tokens: tuple[int, int]) -> Iterator[Growth]:
    for contender, spec, pass_ in product(contenders, SPECS, PASSES):
        growth = partial(Growth, contender.name, spec, pass_, tokens)
        try:
            yield growth([_measure(contender, spec, pass_, device, length) for length in tokens])
        except Refused:
            yield growth()
        except Unseen:
            yield growth(absence="unseen")


def _measure(contender: Contender, spec: str, pass_: Pass, device: str, length: int) -> int:
    case = Case.of(spec, sq=length, **SHAPES[device], **SPECS[spec])
    contender.require(case)
    inputs = make_inputs(case, device, train=pass_ == "train")
    with contender.prepare(inputs, DEFAULT_VARIANT) as attend:
        step = inputs.step(attend)
        if device == "cuda":  # compiling and libraries' one-off workspaces are not the call's memory
            step()
        return extra_bytes(step, device)


def format_growth(rows: Sequence[Growth], *, markdown: bool = False) -> str:
    lines = []
    for row in rows:
        numbers = ["", "", ""]
        if row.extra_bytes:
            small, large = row.extra_bytes
            numbers = [f"{small / 2**20:.2f}", f"{large / 2**20:.2f}", f"{large / small:.1f}x" if small else ""]
        lines.append([row.backend, row.spec, row.pass_, *numbers, row.verdict])
    header = ["backend", "spec", "pass", *(f"MiB at {length}" for length in rows[0].tokens), "growth", "verdict"]
    return render(header, lines, labels=3, markdown=markdown)
