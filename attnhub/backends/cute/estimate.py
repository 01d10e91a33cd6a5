"""About how long a configuration takes. The constants are fitted to an H100's timings, and measurements correct it."""

from __future__ import annotations

import math

from attnhub.backends.common.graphs import has_lists, reads_each_entry, row_order_cost
from attnhub.backends.common.jobs import is_decoding, is_ragged
from attnhub.backends.cute.blocks import BackwardConfig, Config
from attnhub.backends.cute.schedule import schedule, static_for
from attnhub.backends.cute.static import Static
from attnhub.backends.cute.strips import in_strips
from attnhub.plugin import Problem, typical


def microseconds(p: Problem, config: Config | BackwardConfig) -> float:
    kernels = [(("out",), config)] if isinstance(config, Config) else config.kernels
    return 3 + sum(_kernel_time(in_strips(p, *kernel), *kernel) for kernel in kernels)


def _kernel_time(p: Problem, makes: tuple[str, ...], config: Config) -> float:
    c = static_for(p, makes, config)
    found = schedule(p, c)
    step = config.rows * config.step * _entry_time(p, c) * (1.2 if config.strip else 1) + 0.1 / config.resident
    item = ((1.2 if c.forward else 2) + 2 * (config.own_stages == 1)) * found.links
    if config.crew:
        step, item = 0.7 * step + 0.5 / (config.crew * config.resident), float(not config.slide)
    starts = item * (1 if config.chained and c.graphs.packed else found.splits)
    spread = found.items * (found.mean_steps * step + starts / config.resident) / p.device.cores
    pace = 1 if config.crew else max(2 / config.groups, 1)
    alone = (found.longest_steps * step * pace + starts) / found.splits
    if config.helpers and not c.graphs.packed:  # Its items are long, and about equal.
        spread *= math.ceil(waves := found.items * found.splits / p.device.cores) / waves
    # Of the pass's least traffic, each of two kernels has three quarters. The float32 dq costs passes of its own.
    memory = p.bytes_moved / 2.3e4 / p.device.cores * (1 if c.forward or c.shares_dq else 0.75)
    memory *= 0.8 if config.crew else 1  # It does not read out.
    memory *= 0.85 if config.broad else 1
    passes = 2 if c.adds_dq else 0.4 * (config.chained and not c.finds_stats)
    around = (2.5 + memory * p.group / (p.group + 1)) * passes
    uneven = 1.25 if is_decoding(p) and is_ragged(p) and not config.jobs else 1
    around += 5 * (found.splits > 1 and not config.slide)
    if c.sums_bias:  # Its float32 sums are zeroed, added to and read back.
        around += 5 + typical(math.prod(p.arrays[p.differentiated[0]].shape)) * 18 / 2.3e4 / p.device.cores
    return 2 + math.cbrt(max(spread, alone) ** 3 + memory**3) * uneven + around


def _entry_time(p: Problem, c: Static) -> float:
    """For one score: that of its matmuls, or else of its softmax, which a third group hides better."""
    width = p.d + p.d_v if c.forward else 2 * p.d + p.d_v * (1 + c.graphs.own_keys) + 1.3 * p.d * c.shares_dq
    plain = max(width * 3.4e-7, 7e-5 if c.forward else 9e-5)
    if c.forward and c.config.groups * c.config.resident > 2:
        plain = max(width * (3.4e-7 if c.natural else 3.05e-7), 5.2e-5)
    if c.widens:  # Two warps do it for the whole tile.
        plain = max(plain, width * 8e-5 / c.config.rows)
    scored = 7e-5 * reads_each_entry(p.score) * (0.5 if c.graphs.bias is not None else 2.5)
    if has_lists(p):
        listed = 1.3e-4 + 2e-4 / c.fold if c.graphs.own_keys else 1e-5 + 3e-5 / c.fold
        return plain + scored + (5e-4 if c.key_block == 1 else listed)
    return (plain + scored + 8e-5 * c.sums_bias) * row_order_cost(p)
