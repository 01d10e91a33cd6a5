"""The configurations worth timing for a problem. They come from sweeps on an H100.

Each ladder runs from large tiles to small, and offers the first of its rungs that fits shared memory and the registers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from attnhub.backends.common.jobs import is_decoding
from attnhub.backends.cute.blocks import STRIP, BackwardConfig, Config
from attnhub.backends.cute.dilation import by_remainder
from attnhub.backends.cute.estimate import microseconds
from attnhub.backends.cute.schedule import fold_of, lead_of, static_for
from attnhub.backends.cute.static import Static, panel_for
from attnhub.backends.cute.strips import has_strips, strips_of
from attnhub.plugin import FP8, Candidate, Problem

SHARED_BYTES = 228 * 1024  # of a multiprocessor. The driver takes 1 KB for each block.
_MOST_CHAINED_ROWS = 512  # With 1024, the blocks' unfinished dq no longer stays in L2.
_MOST_NUMBERED_ROWS = 64 << 17  # A step's flags have 17 bits for its place in a chain. See `steps.NUMBER`.

_C = Config
_N = functools.partial(Config, serial=True)
_FORWARD = (
    [
        _N(128, 128, 3, 4),
        _C(128, 128, 2, 3, turns=True),
        _C(128, 128, 2, 2, turns=True),
        _C(128, 96, 2, 2, turns=True),
        _C(128, 80, 1, 2, turns=True),  # At d = 256, q takes 64 KB and two stages of k and v take 160.
        _C(128, 64, 1, 2, turns=True),
        _C(128, 48, 1, 2, turns=True),
    ],
    [_N(192, step, 2, 3, producer=32, turns=True) for step in (128, 96, 80, 48)],
    # Short walks want a step that covers them with little to spare, and more items in flight.
    [_C(128, 80, 4, 4), _C(128, 64, 2, 4, turns=True)],
    [_C(64, 112, 3, 2, resident=2)],
    [_N(64, 96, 2, 2, resident=3, producer=24)],
    [
        _N(64, 64, 4, 4, resident=3, producer=32),
        _N(64, 64, 2, 3, resident=3, producer=32),
        _C(64, 64, 2, 2, resident=2),
        _C(64, 48, 2, 2, resident=2),
    ],
)
_ONE_TILE = [_N(256, 64, 2, 3, producer=24)]
_ONE_STEP = ((128, [_C(128, 144, 4, 4)]), (144, [_N(128, 208, 3, 3)]))  # for tiles that see more keys than that
_JOBS = (
    [
        _C(128, 128, 2, 2, jobs=3, turns=True),
        _C(128, 96, 1, 2, jobs=3, turns=True),
        _C(128, 64, 1, 2, jobs=3, turns=True),
    ],
    [_C(64, 64, 2, 2, resident=2, producer=56, jobs=1), _C(64, 32, 2, 2, resident=2, producer=56, jobs=1)],
    [_C(64, 64, 2, 2, resident=2, producer=56, jobs=3)],
)
_FP8 = (
    [_N(128, step, 2, 3, turns=True) for step in (128, 96, 64, 32)],
    [_N(192, 128, 2, 3, producer=32, turns=True)],
)
_FP8_CACHE = (
    [_C(128, step, 1, 2, turns=True) for step in (128, 96, 64, 48, 32)],
    [_N(192, step, 1, 3, producer=32, turns=True) for step in (128, 80)],
)
_DQ = [
    _C(128, 128, 2, 4),
    _C(128, 96, 2, 2, turns=True),
    _C(128, 96, 1, 2, turns=True),
    _C(128, 64, 1, 3),
    _C(128, 48, 1, 2),
    _C(128, 32, 1, 2),
]
_DKV = [
    _C(128, 128, 2, 4),
    _C(128, 96, 2, 3),
    _C(128, 80, 2, 2, producer=24, turns=True),
    _C(128, 64, 2, 3),
    _C(128, 48, 1, 4, producer=24, turns=True),
    _C(64, 64, 1, 2, paired=True),
    _C(64, 48, 1, 2, paired=True),
]
_SMALL = [_C(64, 64, 2, 2, resident=3, producer=24), _C(64, 64, 2, 3, resident=2)]
_ADDING_DQ = [
    _C(128, 128, 2, 2, producer=24, turns=True),
    _C(128, 80, 1, 2, producer=24, turns=True),
    _C(128, 64, 1, 3, producer=24, turns=True),
]
_WHOLE = [_C(64, 64, 2, 2, resident=3, producer=24, whole=True), _C(64, 64, 2, 2, resident=2, whole=True)]
_WIDE_WHOLE = [_C(128, 64, 1, 3, producer=24, whole=True)]
_H = functools.partial(Config, 128, producer=24)
_CHAINS = (
    [_H(64, 2, stages, helpers=(88,)) for stages in (4, 3, 2)],
    [_H(64, 2, stages, helpers=(64, 56)) for stages in (4, 3, 2)],
)
# These take their steps from the strip.
_STRIP_FORWARD = (
    [_N(64, 0, 2, 2, resident=3, producer=32), _N(64, 0, 2, 2, resident=2)],
    [_N(128, 0, 2, 3), _N(128, 0, 1, 2)],
)
_STRIP_BACKWARD = (
    [_C(64, 0, 2, 3, resident=2), _C(64, 0, 1, 2, resident=2)],
    [_C(128, 0, 2, 3), _C(128, 0, 1, 3)],
)
_STRIP_WIDTHS = (12, 16, 20, 24, 32, 40, 48, 56)
# And these their keys and their helper's registers from the call.
_W = functools.partial(Config, 0, 64, producer=24, whole=True)
_CREWS = [
    *(_W(stages, stages, crew=1, resident=2) for stages in (3, 2)),
    *(_W(2, stages, crew=2, serial=serial) for serial in (False, True) for stages in (6, 4)),
    *(_W(2, stages, crew=1) for stages in (4, 3, 2)),
]
_CREW_KEYS = (64, 80, 112, 144, 176, 208)


def candidates(p: Problem) -> list[Candidate]:
    p = by_remainder(p)
    offer = _forward if p.which == "forward" else _backward
    wasteful = panel_for(p.d, p.d_v) < 64 < min(p.d, p.d_v) and p.k.dtype != FP8
    found = (config for broad in (False, True)[: 1 + wasteful] for config in offer(p, broad))
    return [Candidate(config, microseconds(p, config)) for config in dict.fromkeys(found)]


def _forward(p: Problem, broad: bool) -> list[Config]:
    plain: Sequence[Sequence[Config]] = _FORWARD if p.k.dtype != FP8 else _FP8 if p.dtype == FP8 else _FP8_CACHE
    cut = _JOBS if p.k.dtype != FP8 else [[replace(x, jobs=3) for x in ladder] for ladder in plain]
    ladders = [*(cut if p.pages else (*plain, *cut) if is_decoding(p) else plain)]
    if p.k.dtype != FP8 and p.layout != "packed" and not p.pages:
        left, right = p.window or (None, None)
        seen = p.sk if left is None or right is None else left + right + 128 // fold_of(p)
        ladders += [ladder for least, ladder in _ONE_STEP if least < seen <= ladder[0].step]
        ladders += [_ONE_TILE] * (192 < p.sq * p.group <= 512)
    ladders += [_over_strips(p, ladder) for ladder in _STRIP_FORWARD]
    long, *short = (_first(p, broad, ("out",), ladder) for ladder in ladders)
    return [long or ladders[0][-1], *filter(None, short)]


def _backward(p: Problem, broad: bool) -> list[BackwardConfig]:
    first = functools.partial(_first, p, broad)
    found = [BackwardConfig(first(("dq",), _DQ) or _DQ[-1], first(("dk", "dv"), _DKV) or _DKV[-1])]
    for ladder in (_SMALL, *(_over_strips(p, x) for x in _STRIP_BACKWARD)):
        if (dq := first(("dq",), ladder)) and (dkv := first(("dk", "dv"), ladder)):
            found.append(BackwardConfig(dq, dkv))
    if p.differentiated:
        return found
    alone = [] if "deterministic" in p.features else [_ADDING_DQ]
    if p.layout == "packed":  # A long sequence takes each chain that it meets over all of its keys.
        shared = p.sequences.q_start is p.sequences.kv_start
        alone += _CHAINS[1:] if shared and p.sq == p.sk and p.sq * p.group <= 96 * p.b else ()
    else:
        alone += [_WHOLE] * (p.sk <= 64 and not p.own_residuals)  # A crew is faster.
        alone += [_WIDE_WHOLE] * (p.sk <= 128 and max(p.d, p.d_v) > 64)
        numbered = (p.sq + 63) * p.group <= _MOST_NUMBERED_ROWS
        alone += _CHAINS if (p.sk <= 128 and numbered) or p.sq * p.group <= _MOST_CHAINED_ROWS else ()
        alone += [_crews(p)] * p.own_residuals
    return found + [BackwardConfig(None, x) for ladder in alone if (x := first(("dq", "dk", "dv"), ladder))]


def _over_strips(p: Problem, ladder: Sequence[Config]) -> list[Config]:
    """With steps of whole rows."""
    if not has_strips(p):
        return []
    widths = [x for x in _STRIP_WIDTHS if x >= STRIP + 2 * strips_of(p).radius]
    steps = [(width, step) for width in widths[:2] for step in (96, 80, 112, 64, 48) if step % width == 0]
    return [replace(x, strip=width, step=step) for x in ladder for width, step in steps]


def _crews(p: Problem) -> list[Config]:
    """Their tile has all the keys, or else all that a few queries see through a window."""
    seen, slide, (left, right) = p.sk, 0, p.window or (None, None)
    level = p.sq == p.sk and p.features.isdisjoint({"align_end", "offsets"})
    if seen > _CREW_KEYS[-1] and left is not None and right is not None and level:
        slide = max(64 // fold_of(p), 16)
        seen = lead_of(p) + slide + right
    keys = next((x for x in _CREW_KEYS if seen <= x), 0)
    sums = keys // 2 * (-(-p.d // 64) + -(-p.d_v // 64))
    return [replace(x, rows=keys, slide=slide, helpers=(sums + 32,)) for x in _CREWS if 0 < sums <= 208]


def _first(p: Problem, broad: bool, makes: tuple[str, ...], ladder: Sequence[Config]) -> Config | None:
    rungs = (replace(config, broad=broad) for config in ladder)
    return next((config for config in rungs if _fits(static_for(p, makes, config))), None)


def _fits(c: Static) -> bool:
    config = c.config
    if c.shares_dq and (c.d > (128 if config.crew else 64 * config.groups) or c.dq_strip.rows % 16):
        return False
    if config.chained and c.d // 2 + 28 > config.helpers[0]:
        return False
    if config.crew and config.serial and c.graphs.kept is not None:
        return False
    if max(c.d_v, c.columns) // 2 + 30 > config.registers_at_launch:  # ptxas fits any one matmul into those.
        return False
    return (c.shared_bytes + 1024) * config.resident <= SHARED_BYTES and c.registers <= config.consumer_registers
