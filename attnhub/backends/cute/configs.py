"""The configurations worth timing for a problem. They come from sweeps on an H100.

Each ladder runs from large tiles to small, and offers the first of its rungs that fits shared memory and the registers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from attnhub.backends.common.graphs import reads_each_entry
from attnhub.backends.common.jobs import is_decoding
from attnhub.backends.cute.dilation import by_remainder
from attnhub.backends.cute.schedule import BackwardConfig, microseconds, static_for
from attnhub.backends.cute.static import Config, Static, panel_for
from attnhub.plugin import FP8, Candidate, Problem, expr

SHARED_BYTES = 228 * 1024  # of a multiprocessor. The driver takes 1 KB for each block.


def _config(
    rows: int,
    step: int,
    own_stages: int,
    stages: int,
    *,
    resident: int = 1,
    producer: int = 40,
    jobs: int = 0,
    **flags: bool,
) -> Config:
    groups = 2 if flags.get("paired") else rows // 64
    return Config(groups, step, stages, own_stages, resident, producer, jobs=jobs, **{"turns": False} | flags)


_C = _config
_FORWARD = (
    [
        _C(128, 128, 3, 4, turns=True),
        _C(128, 128, 2, 3, turns=True),
        _C(128, 128, 2, 2, turns=True),
        _C(128, 96, 2, 2, turns=True),
        _C(128, 80, 1, 2, turns=True),  # At d = 256, q takes 64 KB and two stages of k and v take 160.
        _C(128, 64, 1, 2, turns=True),
    ],
    # Short walks want a step that covers them with little to spare, and more items in flight.
    [_C(128, 144, 4, 4)],
    [_C(128, 112, 4, 4)],
    [_C(128, 80, 4, 4), _C(128, 64, 2, 4, turns=True)],
    [_C(64, 112, 3, 2, resident=2)],
    [
        _C(64, 64, 4, 4, resident=3, producer=32),
        _C(64, 64, 2, 3, resident=3, producer=32),
        _C(64, 64, 2, 2, resident=2),
    ],
)
_JOBS = (
    [
        _C(128, 128, 2, 2, jobs=2, turns=True),
        _C(128, 96, 1, 2, jobs=2, turns=True),
        _C(128, 64, 1, 2, jobs=2, turns=True),
    ],
    [_C(64, 64, 2, 2, resident=2, producer=56, jobs=1), _C(64, 32, 2, 2, resident=2, producer=56, jobs=1)],
    [_C(64, 64, 2, 2, resident=2, producer=56, jobs=3)],
)
_FP8 = [_C(128, step, 2, 3) for step in (128, 96, 64, 32)]
_DQ = [
    _C(128, 128, 2, 4),
    _C(128, 96, 2, 2, turns=True),
    _C(128, 96, 1, 2, turns=True),
    _C(128, 64, 1, 3),
    _C(128, 48, 1, 2),
]
_DKV = [
    _C(128, 128, 2, 4),
    _C(128, 96, 2, 3),
    _C(128, 80, 2, 2, producer=24, turns=True),
    _C(128, 64, 2, 3),
    _C(128, 48, 1, 4, producer=24, turns=True),
    _C(64, 64, 1, 2, paired=True),
]
_SMALL = ([_C(64, 112, 2, 2, resident=2)], [_C(64, 64, 2, 2, resident=3, producer=24), _C(64, 64, 2, 3, resident=2)])
_ADDING_DQ = [
    _C(128, 128, 2, 2, producer=24, turns=True),
    _C(128, 80, 1, 2, producer=24, turns=True),
    _C(128, 64, 1, 3, producer=24, turns=True),
]
_WHOLE = (
    [_C(64, 64, 2, 2, resident=3, producer=24, whole=True), _C(64, 64, 2, 2, resident=2, whole=True)],
    [_C(128, 64, 2, 4, whole=True), _C(128, 64, 1, 3, producer=24, whole=True)],
)


def candidates(p: Problem) -> list[Candidate]:
    p = by_remainder(p)
    offer = _forward if p.which == "forward" else _backward
    wasteful = panel_for(p.d, p.d_v) < 64 < min(p.d, p.d_v) and p.dtype != FP8
    found = (config for broad in (False, True)[: 1 + wasteful] for config in offer(p, broad))
    return [Candidate(config, microseconds(p, config)) for config in dict.fromkeys(found)]


def _forward(p: Problem, broad: bool) -> list[Config]:
    plain, cut = ([_FP8], [[replace(x, jobs=2) for x in _FP8]]) if p.dtype == FP8 else (_FORWARD, _JOBS)
    ladders = cut if p.pages else (*plain, *cut) if is_decoding(p) else plain
    long, *short = (_first(p, broad, ("out",), ladder) for ladder in ladders)
    return [long or ladders[0][-1], *filter(None, short)]


def _backward(p: Problem, broad: bool) -> list[BackwardConfig]:
    first = functools.partial(_first, p, broad)
    found = [BackwardConfig(first(("dq",), _DQ) or _DQ[-1], first(("dk", "dv"), _DKV) or _DKV[-1])]
    for ladder in _SMALL:
        if (dq := first(("dq",), ladder)) and (dkv := first(("dk", "dv"), ladder)):
            found.append(BackwardConfig(dq, dkv))
    alone = [] if "deterministic" in p.features else [_ADDING_DQ]
    alone += [ladder for ladder in _WHOLE if p.layout != "packed" and p.sk <= ladder[0].rows]
    return found + [BackwardConfig(None, x) for ladder in alone if (x := first(("dq", "dk", "dv"), ladder))]


def _first(p: Problem, broad: bool, makes: tuple[str, ...], ladder: Sequence[Config]) -> Config | None:
    rungs = (replace(config, broad=broad) for config in ladder)
    return next((config for config in rungs if _fits(static_for(p, makes, config))), None)


def _fits(c: Static) -> bool:
    config = c.config
    if c.shares_dq and (c.d > 64 * config.groups or c.dq_strip.rows % 16):
        return False
    if max(c.d_v, config.step) // 2 + 30 > config.registers_at_launch:  # ptxas fits any one matmul into those.
        return False
    return (c.shared_bytes + 1024) * config.resident <= SHARED_BYTES and _registers(c) <= config.consumer_registers


def _registers(c: Static) -> int:
    """That a consumer needs. With too few, ptxas spills, or waits for each matmul in turn and loses a third or more."""
    step, graphs = c.config.step, c.graphs
    sloped = not c.forward and (c.shape == "softcap" or graphs.slope is not expr.ONE)
    extra = step // 2 * (sloped + (graphs.kept is not None or reads_each_entry(graphs.score)))
    if c.fp8:
        return c.d_v + 5 * step // 8 + 24 + extra
    if c.forward:
        return c.d_v // 2 + step + 24 + extra
    return (c.d + c.d_v if graphs.own_keys else max(c.d, c.d_v)) // 2 + step + (32 if graphs.own_keys else 30) + extra
