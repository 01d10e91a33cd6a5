"""What a call costs the host: repeated, with autograd, and with a new length."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnhub
from attnhub import Spec
from attnhub_bench.cases import Case
from attnhub_bench.inputs import make_inputs
from attnhub_bench.specs import make_spec
from attnhub_bench.tables import render
from attnhub_bench.timing import host_time

# Both share their kernels with shipped measurements, so a machine that has just taken those compiles little.
DECODE = Case.of("decode", b=2, sq=1, sk=512, hq=32, hk=8, d=128)
TRAIN = Case.of("train", b=1, sq=256, hq=32, hk=8, d=128, mask="causal", train=True)
KINDS = {  # each with its target in microseconds
    "repeated": (replace(TRAIN, train=False), 15),
    "repeated decode": (DECODE, 15),
    "planned": (replace(TRAIN, train=False), 10),
    "with autograd": (TRAIN, 25),
    "new length": (DECODE, 25),
    "new length and strides": (DECODE, 25),
    "new q_offset": (replace(DECODE, mask="causal"), 25),
}
BURSTS, BURST = 9, 40  # A burst is too short to fill the launch queue, which would make the host wait.

Call = Callable[[], object]


class HostRow(NamedTuple):
    kind: str
    contender: str
    runs: str  # the backend that ran
    microseconds: float


def host_rows(device: str, backends: Sequence[str | None], *, tiny: bool) -> Iterator[HostRow]:
    """`backends` holds names, and None for attnhub's own choice."""
    for kind, (full, _) in KINDS.items():
        case = full.tiny() if tiny else full
        inputs = make_inputs(case, device, train=case.train)
        calls = _calls(kind, make_spec(inputs), inputs.q, inputs.k, inputs.v)
        for backend in backends:
            attend = attnhub.plan(*calls[0], backend=backend) if kind == "planned" else attnhub.attention
            timed = [functools.partial(attend, *call, backend=backend) for call in calls]
            microseconds = _median_us(timed, device)
            runs = attnhub.explain(*calls[-1], return_lse=case.train, backend=backend).forward
            yield HostRow(kind, backend or "auto", str(runs), microseconds)
        if kind in ("planned", "new q_offset"):  # SDPA has neither.
            continue
        sdpa = functools.partial(scaled_dot_product_attention, is_causal=case.causal, enable_gqa=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a plan for each length
            timed = [functools.partial(sdpa, *(x.transpose(1, 2) for x in call[1:])) for call in calls]
            yield HostRow(kind, "torch SDPA", "flash", _median_us(timed, device))


def _calls(kind: str, spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Spec, Tensor, Tensor, Tensor]]:
    """As in decoding, each length comes once. The median hides the few that compile or are bound anew."""
    lengths = range(k.shape[1] // 2, k.shape[1])
    if kind == "new length":
        return [(spec, q, k[:, :n], v[:, :n]) for n in lengths]
    if kind == "new length and strides":
        return [(spec, q, k[:, :n].contiguous(), v[:, :n].contiguous()) for n in lengths]
    if kind == "new q_offset":
        return [(spec.replace(align=None, q_offset=n), q, k, v) for n in lengths]
    return [(spec, q, k, v)]


def _median_us(calls: Sequence[Call], device: str) -> float:
    samples = []
    for call in [*calls] * BURSTS if len(calls) == 1 else calls:
        samples.append(host_time(call, BURST).median_us if len(calls) == 1 else _once_us(call))
        if device == "cuda":
            torch.cuda.synchronize()
    return statistics.median(samples)


def _once_us(call: Call) -> float:
    began = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - began) / 1e3


def within_target(row: HostRow) -> bool:
    return row.contender == "torch SDPA" or row.microseconds <= KINDS[row.kind][1]


def format_host(rows: Sequence[HostRow]) -> str:
    def verdict(row: HostRow) -> str:
        return (
            ""
            if row.contender == "torch SDPA"
            else f"{KINDS[row.kind][1]}: {'met' if within_target(row) else 'MISSED'}"
        )

    lines = [[*row[:3], f"{row.microseconds:.1f}", verdict(row)] for row in rows]
    return render(["forward call", "through", "runs", "host us", "target"], lines, labels=3)
