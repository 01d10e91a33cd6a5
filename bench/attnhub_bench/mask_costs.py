"""What masks cost: written as functions, prepared, compiled, and at a million tokens."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import attnhub
from attnhub import masks
from attnhub_bench.allocations import extra_bytes
from attnhub_bench.cases import PASSES, Case, load_cases
from attnhub_bench.contenders.mods import position_mask
from attnhub_bench.first_call import MakeSpec, first_calls
from attnhub_bench.growth import SLACK, SLACK_BYTES
from attnhub_bench.inputs import Inputs, Step, make_inputs
from attnhub_bench.reference import check
from attnhub_bench.specs import make_spec
from attnhub_bench.tables import render
from attnhub_bench.timing import measure

WINDOW = Case.of("sliding window", sq=1 << 17, hq=8, hk=2, d=128, mask="window", window=1023, train=True)
LONG_TOKENS = {"cuda": (1 << 17, 1 << 20), "cpu": (256, 2048)}
PREPARING_KERNELS = ("attnhub_survey", "attnhub_prepare")
MOST_CUSTOM_RATIO = 1.1
MOST_PREPARING_US = 15
MOST_FIRST_CALL_S = {"cold": 3, "warm": 0.3}
REPEATS = 5


@dataclass(frozen=True)
class Finding:
    what: str
    detail: str
    value: float | None = None  # None if the measurement failed
    most: float | None = None

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "error"
        return "" if self.most is None else "met" if self.value <= self.most else "missed"


def custom_spec(inputs: Inputs) -> attnhub.Spec:
    """A case's spec, with its mask written as a function."""
    keep = position_mask(inputs.case)
    assert keep is not None
    if inputs.segment_ids is None:
        return attnhub.Spec(mask=masks.custom(keep))
    return attnhub.Spec(
        mask=masks.custom(lambda b, h, i, j, ids: keep(b, h, i, j) & (ids[i] == ids[j]), inputs.segment_ids)
    )


@dataclass(frozen=True)
class Meter:
    backend: str
    device: str

    def findings(self) -> list[Finding]:
        """On a CPU the shapes are tiny, and no target applies."""
        workloads = load_cases()
        documents = workloads["masked.documents"]
        rewritten = [
            workloads["dense.llama-8k"],
            replace(WINDOW, sq=1 << 15, sk=1 << 15),
            workloads["masked.prefix-lm"],
        ]
        rewritten = [self._sized(case) for case in (*rewritten, documents)]
        on_gpu = self.device == "cuda"
        with ThreadPoolExecutor(2 * len(rewritten)) as others:
            if on_gpu:  # other processes fill Triton's disk cache meanwhile; this one meets any failure of theirs again
                for make in (make_spec, custom_spec):
                    for case in rewritten:
                        others.submit(first_calls, case, make, self.backend, self.device)
            found = _guarded("first call", partial(self._first_call, self._sized(workloads["masked.dilated"])))
        for case in rewritten:
            found += _guarded(case.name, partial(self._rewritten, case))
        found += _guarded(WINDOW.name, self._long_window)
        if on_gpu:  # last, since the profiler slows later launches
            found += _guarded("preparing documents", partial(self._preparing, documents))
        return found if on_gpu else [replace(finding, most=None) for finding in found]

    def _sized(self, case: Case) -> Case:
        return case if self.device == "cuda" else case.tiny()

    def _step(self, inputs: Inputs, make: MakeSpec = make_spec) -> Step:
        spec = make(inputs)
        return inputs.step(lambda: attnhub.attention(spec, inputs.q, inputs.k, inputs.v, backend=self.backend))

    def _microseconds(self, step: Step) -> float:
        return measure(step, self.device, REPEATS)[0].median_us

    def _first_call(self, case: Case) -> Iterator[Finding]:
        with tempfile.TemporaryDirectory() as cache:
            for state, most in MOST_FIRST_CALL_S.items():
                forward, train = first_calls(case, make_spec, self.backend, self.device, cache)
                yield Finding(f"first call, {state} cache, s", f"then {train:.2f} s to train", forward, most)

    def _rewritten(self, case: Case) -> Iterator[Finding]:
        for pass_ in PASSES:
            inputs = make_inputs(case, self.device, train=pass_ == "train")
            steps = [self._step(inputs, make) for make in (make_spec, custom_spec)]
            check(inputs, steps[1]())
            # Each goes first once, as a GPU's clock falls under load.
            first, second, third, fourth = map(self._microseconds, (*steps, *reversed(steps)))
            built_in, custom = (first + fourth) / 2, (second + third) / 2
            detail = f"{custom:.0f} / {built_in:.0f} us"
            yield Finding(f"custom / built-in, {case.mask}, {pass_}", detail, custom / built_in, MOST_CUSTOM_RATIO)

    def _long_window(self) -> Iterator[Finding]:
        short, long = LONG_TOKENS[self.device]
        for pass_ in PASSES:
            times, sizes = [], []
            for tokens in (short, long):
                case = replace(self._sized(WINDOW), sq=tokens, sk=tokens)
                step = self._step(make_inputs(case, self.device, train=pass_ == "train"))
                times.append(self._microseconds(step))
                sizes.append(extra_bytes(step, self.device))
            what, most = f"window, {long} / {short} tokens, {pass_}", SLACK * long / short
            yield Finding(f"{what}, time", f"{times[1]:.0f} / {times[0]:.0f} us", times[1] / times[0], most)
            detail = f"{sizes[1] / 2**20:.1f} / {sizes[0] / 2**20:.1f} MiB"
            yield Finding(f"{what}, memory", detail, sizes[1] / max(sizes[0], SLACK_BYTES), most)

    def _preparing(self, case: Case) -> Iterator[Finding]:
        for pass_ in PASSES:
            step = self._step(make_inputs(case, self.device, train=pass_ == "train"))
            step()
            torch.cuda.synchronize()
            with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                for _ in range(REPEATS):
                    step()
                torch.cuda.synchronize()
            times = {event.key: event.device_time_total / REPEATS for event in profiled.key_averages()}
            ours = {name: us for name, us in times.items() if name.startswith(PREPARING_KERNELS)}
            if not ours:
                raise LookupError(f"the profiler saw no preparing kernel among {', '.join(times) or 'no events'}")
            detail = ", ".join(f"{name.removeprefix('attnhub_')} {us:.1f}" for name, us in ours.items())
            most = MOST_PREPARING_US if pass_ == "forward" else None
            yield Finding(f"preparing documents, {pass_}, us", detail, sum(ours.values()), most)


def _guarded(what: str, measurement: Callable[[], Iterator[Finding]]) -> list[Finding]:
    found: list[Finding] = []
    try:
        found.extend(measurement())
    except Exception as error:  # one measurement's failure is only its row
        found.append(Finding(what, f"{type(error).__name__}: {error}".splitlines()[0][:200]))
    return found


def format_findings(findings: Sequence[Finding], *, markdown: bool = False) -> str:
    lines = [
        [one.what, one.detail, *("" if x is None else f"{x:.2f}" for x in (one.value, one.most)), one.verdict]
        for one in findings
    ]
    return render(["measurement", "from", "value", "at most", "verdict"], lines, labels=2, markdown=markdown)
