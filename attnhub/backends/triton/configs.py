"""The tile configurations worth timing for a problem, within the device's shared memory.

The tables come from sweeps on an H100. `speed` is a configuration's rate on long walks there, against the best of its
row; on short walks narrow tiles win, as they compute less that is hidden and more blocks share a multiprocessor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from attnhub.backends.triton.reads import Reads, reads_of
from attnhub.backends.triton.schedule import BackwardConfig, Config, is_ragged_decoding, microseconds
from attnhub.backends.triton.static import Width, next_power_of_2
from attnhub.plugin import FP8, ITEM_SIZES, Candidate, Device, Problem, key_ranges


class _Row(NamedTuple):
    width: int  # the most that the padded d + d_v may be
    forward: Sequence[tuple[Config, float]]
    backward: Sequence[tuple[BackwardConfig, float]]


_C, _B = Config, BackwardConfig
_16_BIT = (
    _Row(
        64,
        [(_C(64, 64, 4, 3), 1), (_C(64, 32, 4, 3), 0.83), (_C(64, 32, 4, 3, 64), 0.84)],
        [
            (_B(_C(64, 64, 4, 3), _C(64, 64, 4, 3)), 1),
            (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3)), 0.89),
            (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3, 96)), 0.9),
        ],
    ),
    _Row(
        128,
        [(_C(64, 64, 4, 3), 1), (_C(64, 64, 4, 3, 128), 0.99), (_C(64, 32, 4, 3), 0.83), (_C(64, 16, 4, 4), 0.6)],
        [
            (_B(_C(128, 64, 8, 3), _C(64, 64, 4, 3)), 1),
            (_B(_C(64, 32, 4, 3), _C(64, 64, 4, 3)), 0.94),
            (_B(_C(64, 32, 4, 3, 96), _C(64, 64, 4, 3)), 0.95),
            (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3)), 0.85),
        ],
    ),
    _Row(
        192,
        [(_C(128, 64, 4, 3), 1), (_C(64, 64, 4, 3), 0.93), (_C(64, 32, 4, 3), 0.8)],
        [
            (_B(_C(64, 64, 4, 3), _C(32, 64, 4, 3)), 1),
            (_B(_C(64, 64, 4, 3), _C(64, 64, 4, 3)), 0.9),
            (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3)), 0.97),
        ],
    ),
    _Row(
        256,
        [(_C(128, 128, 8, 3), 1), (_C(64, 64, 4, 3), 0.96), (_C(128, 32, 4, 3, 255), 0.88), (_C(64, 32, 4, 3), 0.87)],
        [
            (_B(_C(128, 64, 8, 3), _C(64, 128, 8, 3)), 1),
            (_B(_C(128, 64, 8, 3), _C(32, 64, 4, 3)), 0.93),
            (_B(_C(64, 32, 4, 4), _C(32, 64, 4, 3)), 0.86),
        ],
    ),
    _Row(
        320,
        [(_C(128, 64, 8, 3), 1), (_C(64, 64, 4, 2), 0.85), (_C(64, 32, 4, 3), 0.74)],
        [(_B(_C(128, 64, 8, 3), _C(32, 64, 4, 3)), 1), (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3)), 0.95)],
    ),
    _Row(
        512,
        [(_C(128, 64, 8, 2), 1), (_C(64, 32, 4, 2), 0.82)],
        [
            (_B(_C(128, 32, 8, 3), _C(32, 128, 8, 3), apart=True), 1),
            (_B(_C(64, 32, 4, 3), _C(32, 64, 4, 3), apart=True), 0.85),
        ],
    ),
    _Row(1152, [(_C(64, 32, 8, 2), 1), (_C(16, 32, 4, 2), 0.5)], []),
)
_32_BIT = (
    _Row(128, [(_C(64, 64, 4, 2), 1)], [(_B(_C(64, 32, 4, 2), _C(32, 64, 4, 2)), 1)]),
    _Row(256, [(_C(128, 32, 8, 2), 1), (_C(64, 32, 4, 2), 0.78)], [(_B(_C(64, 32, 4, 2), _C(32, 64, 4, 2)), 1)]),
    # With 32 rows of their own here, ptxas 12.8 gives up on registers and the kernels take 20 to 45 times as long.
    _Row(512, [(_C(16, 32, 4, 2), 1)], [(_B(_C(16, 32, 4, 2), _C(32, 16, 4, 2)), 1)]),
)
_FEW_ROWS = ((_C(16, 128, 4, 3), 0.5), (_C(16, 64, 4, 3), 0.48))
_FEW_ROWS_OF_FP8 = ((_C(16, 128, 4, 3), 0.5), (_C(16, 64, 2, 3), 0.5))
# (own rows, walked rows, stages), largest first, for a device on which nothing above fits.
_SMALLER = ((64, 32, 2), (32, 32, 2), (32, 16, 2), (16, 16, 2), (16, 16, 1))

# The most that one block can have, in KB. Other NVIDIA GPUs from sm80 on have 99, and AMD's at least 64.
_SHARED_MEMORY = {"sm80": 163, "sm87": 163, "sm90": 227, "sm100": 227, "sm103": 227, "sm110": 227}


def shared_memory(device: Device) -> int:
    return 1024 * _SHARED_MEMORY.get(device.arch, 64 if device.platform == "rocm" else 99)


def candidates(p: Problem) -> list[Candidate]:
    reads, width = reads_of(p), _widths(p)[1]
    row = next(row for row in (_32_BIT if p.dtype == "float32" else _16_BIT) if width <= row.width)
    if reads.sorting == "tokens" and p.dtype != "float32" and 4 <= p.group <= 64:
        row = _one_group(max(next_power_of_2(p.group), 16), width)
    listed: Sequence[tuple[Config | BackwardConfig, float]]
    spare: Sequence[Config | BackwardConfig]
    if p.which == "forward":
        listed, spare = _forward(p, row)
    else:
        listed = row.backward
        spare = [_B(x, _C(x.tile_k, x.tile_q, x.warps, x.stages), apart=width > 320) for x in _smaller(p)]
    suited = [(config, speed) for config, speed in listed if _suits(p, reads, config)]
    suited = suited or [(next((config for config in spare if _suits(p, reads, config)), spare[-1]), 1)]
    return [Candidate(config, microseconds(p, config, speed) * _slowdown(p, reads)) for config, speed in suited]


def _slowdown(p: Problem, reads: Reads) -> float:
    """From a score that loads something for each entry, above all where that cannot be done in vectors."""
    return 1 if not reads.score_bytes else (1.7 if p.slots.bias in reads.vectors else 3.5)


def _forward(p: Problem, row: _Row) -> tuple[list[tuple[Config, float]], list[Config]]:
    """Those to offer, and those to try if none of them fits."""
    few_rows = p.typical_lengths[0] * p.group <= 32 and p.dtype != "float32" and row.width <= 512
    # Packed queries over a cache may hold a long prompt, unless there is only one for each sequence.
    few_rows &= p.layout != "packed" or (p.sq <= p.b if p.pages else p.keys_per_query > 128)
    narrow = _FEW_ROWS_OF_FP8 if p.k.dtype == FP8 else _FEW_ROWS
    listed = [*row.forward, *(narrow if few_rows else ())]
    cut = [(_with_jobs(x, row), speed) for x, speed in listed]
    if p.pages and (p.layout == "packed" or key_ranges(p.mask).rest is None):
        return cut, [_with_jobs(x, row) for x in _smaller(p)]
    return listed + cut[-2:] * is_ragged_decoding(p), _smaller(p)


def _with_jobs(config: Config, row: _Row) -> Config:
    """About twice the blocks that a multiprocessor holds. With just as many, a few jobs left over take a whole wave."""
    jobs = 2 if config.tile_q > 64 or row.width > 512 else 4 if config.tile_q * config.tile_k > 1024 else 6
    return dataclasses.replace(config, jobs=jobs)


def _widths(p: Problem) -> tuple[int, int]:
    """The padded d, and d + d_v."""
    d = Width.of(p.d, p.dtype).padded
    return d, d + Width.of(p.d_v).padded


def bias_config(p: Problem) -> Config:
    """For the kernel of the bias's gradient, which holds one tile of float32 and walks over q, k, v and dout."""
    both, reads = _widths(p)[1], reads_of(p)
    options = [_C(64, 64, 4, 3), _C(64, 64, 4, 2)] * (p.dtype != "float32") + _smaller(p)
    return next((x for x in options if _fits(p, reads, x, 0, (x.tile_q + x.tile_k) * both, 2)), options[-1])


def _one_group(rows: int, width: int) -> _Row:
    """Where each token lists its own keys, a tile is one group of heads, and the walk is bound by the L2 cache."""
    queries = _C(rows, 32, min(rows // 8, 4), 3)
    return _Row(width, [(queries, 1)], [(_B(queries, _C(rows, 64, 4, 5 if rows == 16 else 3), apart=width > 320), 1)])


def _smaller(p: Problem) -> list[Config]:
    wide = _widths(p)[1] * ITEM_SIZES[p.dtype] > 1024
    return [Config(own, other, 4, stages) for own, other, stages in _SMALLER if own == 16 or not wide]


def _suits(p: Problem, reads: Reads, config: Config | BackwardConfig) -> bool:
    d, both = _widths(p)
    if isinstance(config, Config):
        return _fits(p, reads, config, config.tile_q * d, config.tile_k * both)
    dq, dkv = config.dq, config.dkv
    return _fits(p, reads, dq, dq.tile_q * both, dq.tile_k * both) and _fits(
        p, reads, dkv, dkv.tile_k * both, dkv.tile_q * (both + 8)
    )


def _fits(p: Problem, reads: Reads, config: Config, own: int, walked: int, copies: int = 1) -> bool:
    """Given the elements that a block holds throughout, and those that it loads for each step."""
    # The caps were found for kernels with no more than a mask's ranges or a grid, and others would spill.
    plain = p.softcap is None and p.score is None and p.dropout is None and not (p.without_gradients or config.jobs)
    if config.registers and not (p.device.arch == "sm90" and plain and (p.grid or key_ranges(p.mask).rest is None)):
        return False
    if p.device.platform == "rocm" and config.stages > 2:  # Triton's AMD pipeline is built for two.
        return False
    if p.dtype == "float32":  # Operands are kept as two tf32 halves.
        own = 2 * own + (copies - 1) * walked
    entries = config.tile_q * config.tile_k
    needed = own * ITEM_SIZES[p.dtype] + config.stages * (walked * ITEM_SIZES[p.k.dtype] + entries * reads.score_bytes)
    if p.k.dtype == FP8:  # A step's tiles are widened into a buffer of their own.
        needed += 2 * walked
    needed += 8 * config.tile_k * config.stages * (p.pages is not None)
    # A tile of scores passes through shared memory to change its layout, and on sm100 to reach the tensor cores.
    needed += 4 * entries * (reads.changes_layout or p.device.arch.startswith(("sm10", "sm11")))
    return needed + 1024 <= shared_memory(p.device)
