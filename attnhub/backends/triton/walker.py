"""Lays out one kernel's work: its tiles, their order, how walks are split, and the kernels that prepare them."""

from __future__ import annotations

from typing import Any

from attnhub.backends.triton.configs import Config
from attnhub.backends.triton.hooks import hooks_for
from attnhub.backends.triton.kernels import prepare
from attnhub.backends.triton.kernels.walk import LIST_SIZE, RUN_FIELDS, Divisor, Extent, Rows, Tables, TileOrder
from attnhub.backends.triton.operands import Operands
from attnhub.backends.triton.static import Side, Static, Walk, Width
from attnhub.frameworks.triton import Buffer, Launch
from attnhub.plugin import ITEM_SIZES, Problem, UnsupportedError

_MAX_ROWS = 2**31 - 2**10  # Rows and blocks are counted in 32 bits.
_L2_SHARE = 16 << 20  # A third of an H100's; 4 MiB timed the same there.


class Walker:
    """For a kernel whose blocks own tiles of queries, or of keys, and walk over the other side's."""

    def __init__(self, x: Operands, config: Config, *, own_keys: bool, may_split: bool = True) -> None:
        p = x.problem
        if x.slots * max(p.sq * p.hq, p.sk * p.hk) > _MAX_ROWS:
            raise UnsupportedError("Backend 'triton' takes at most 2^31 (token, head) pairs a call. Split the batch.")
        self._x, self._config = x, config
        sweep = max(config.warps * 32 * 16 // (Width.of(max(p.d, p.d_v)).parts[0] * ITEM_SIZES[p.dtype]), 1)
        queries = (Side(config.tile_q, p.group, sweep), p.sq, p.slots.lengths)
        keys = (Side(config.tile_k, 1, sweep), p.sk, p.slots.kv_lengths)
        (own, own_tokens, _), (other, other_tokens, other_lengths) = (keys, queries) if own_keys else (queries, keys)
        self.own = Extent(own_tokens, -(-own_tokens * own.fold // own.tile))
        self._other = Extent(other_tokens, -(-other_tokens * other.fold // other.tile))
        hooks = hooks_for(p.sequences, p.mask, own_keys)
        self._walk = Walk(hooks, own, other, x.packed, "lengths" in p.features, x.packed and other_lengths is not None)
        self.preparation, self._tables = self._prepare()

        mean_walk, longest_walk = _walks(p, own, own_keys)
        self._pairs = x.slots * p.hk
        self._together = _together(p, self._pairs, longest_walk)
        tiles, cores = self._pairs * self.own.tiles, 8 if p.device.platform == "cpu" else p.device.cores
        self.splits = 1
        if may_split and tiles < 2 * cores:
            # Decoding is bound by memory, which one block on each core saturates. Other work needs eight warps.
            at_once = cores if own.tile < 64 else cores * max(8 // config.warps, 1)
            self.splits = _splits(tiles, mean_walk / other.tile, longest_walk / other.tile, at_once)

    def launch(self, kernel: Any, *arrays: Any) -> Launch:
        x, p, config = self._x, self._x.problem, self._config
        kind, score = x.score()
        precision = "ieee" if p.dtype != "float32" or p.device.platform != "cuda" else "tf32" if p.tf32 else "tf32x3"
        static = Static(self._walk, Width.of(p.d), Width.of(p.d_v), kind, precision, self.splits > 1)
        order = TileOrder(x.slots, *map(divisor, (p.hk, self.own.tiles, self._together, self.splits)))
        args = (*arrays, score, x.data, self._tables, self.own, order)
        programs = self._pairs * self.own.tiles * self.splits
        return Launch(kernel, programs, args, static, config.warps, config.stages, config.registers)

    def _prepare(self) -> tuple[list[Launch], Tables]:
        x, walk, own, other = self._x, self._walk, self.own, self._other
        if not walk.prepared:
            return [], Tables(None, None, None, None, None)
        list_size = min(other.tiles + 1, LIST_SIZE.value)
        tables = Tables(
            runs=Buffer((x.slots, own.tiles, RUN_FIELDS.value), "int32"),
            steps=Buffer((x.slots, own.tiles, list_size), "int32") if walk.listed else None,
            list_size=list_size if walk.listed else None,
            rows=Buffer((len(Rows._fields), own.tokens), "int32") if walk.packed else None,
            other_valid=Buffer((other.tokens,), "int32") if walk.gaps else None,
        )
        wide = any(array.dtype == "int64" for array in x.arrays)  # Without one, JAX may have no 64-bit types.
        extremes = (
            Buffer((x.slots, walk.hooks.terms, 2, other.tiles), "int64" if wide else "int32")
            if walk.hooks.terms
            else None
        )
        launches = []
        if extremes or walk.gaps:
            args = (x.data, x.problem.b, other, tables.other_valid, extremes)
            launches.append(Launch(prepare.survey, x.slots * other.tiles, args, walk, warps=2))
        prepare_args = (x.data, x.problem.b, own, other, extremes, tables)
        return [*launches, Launch(prepare.prepare, x.slots * own.tiles, prepare_args, walk, warps=2)], tables


def divisor(value: int) -> Divisor:
    """The multiplier needs all 32 bits, and travels as the signed integer that has them."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value) - (1 << 32), shift)


def _walks(p: Problem, own: Side, own_keys: bool) -> tuple[float, float]:
    """Estimates of the mean and the greatest number of rows that a tile walks over."""
    q_len, kv_len = p.typical_lengths
    own_rows, other_rows = (kv_len, q_len * p.group) if own_keys else (q_len * p.group, kv_len)
    sequences = min(max(own.tile / own_rows, 1), p.b) if p.layout == "packed" else 1
    mean = p.keys_per_query / kv_len * other_rows
    return sequences * mean, sequences * min(2 * mean, other_rows)  # as under a causal mask


def _together(p: Problem, pairs: int, walk: float) -> int:
    """How many (slot, head) pairs are in flight at once: as many as keep the rows that they walk over in L2."""
    most = int(_L2_SHARE / ((walk + 256) * (p.d + p.d_v) * ITEM_SIZES[p.dtype]))
    return next(count for count in range(min(max(most, 1), 32), 0, -1) if pairs % count == 0)


def _splits(tiles: int, mean_steps: float, longest_steps: float, at_once: int) -> int:
    """How many blocks share each tile's walk, so that a few long walks still fill the device.

    Starting and ending a block costs about two steps, and merging the splits about six. The partial results are
    bounded by four waves of blocks, whatever the lengths.
    """

    def steps(splits: int) -> float:
        waves = -(-tiles * splits // at_once)
        return max(waves * (mean_steps / splits + 2), longest_steps / splits + 2)

    options = range(2, min(4 * at_once // tiles, int(longest_steps) // 4, 128) + 1)
    best = min(options, key=steps, default=1)
    return best if steps(best) + 6 < 0.85 * steps(1) else 1
