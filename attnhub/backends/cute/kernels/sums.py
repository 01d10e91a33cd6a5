"""The small kernels that end the backward pass."""

from __future__ import annotations

import math
import operator

from cutlass import Float32, Int8, Int64, cute

from attnhub.backends.cute.arguments import Data, Planes, Tokens
from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, each, fold, least, select, when
from attnhub.backends.cute.kernels.graph import LOG2_E, Scope
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.kernels.stats import block_of, dq_address, plane_of
from attnhub.backends.cute.static import ROW_BLOCK, Static
from attnhub.plugin import ITEM_SIZES

_AT_ONCE = 8  # loads that a thread has in flight


def round_dq(sums: Value, planes: Planes, dq: Tokens, scale: Value, c: Static) -> None:
    """Scales the float32 dq, and puts it in order. A thread takes two rows of one block."""
    hw.follow_last_kernel()
    threads, across = cute.arch.block_dim()[0], -(-c.d // 16)
    slot, heads, part = block_of(planes, divide(planes.rows, ROW_BLOCK)[0] * (4 * across))
    plane, pair = plane_of(planes, slot, heads * c.fold, c), hw.thread() & 3
    down, columns = divide((part * threads + hw.thread()) >> 2, across)
    with when(down * ROW_BLOCK < planes.rows):
        source = dq_address(sums, planes, plane, down * ROW_BLOCK, columns, c) + 16 * pair
        block = array((x for n in range(8) for x in hw.load(source, Float32, 4, 64 * n)), 8, 2, 2)
        for n, halves in enumerate(each(operator.mul, block, scale).transpose(2, 1, 0)):
            token, head = divide(down * ROW_BLOCK + 2 * pair + n, c.fold)
            target = dq.at(slot, token, heads * c.fold + head) + 32 * columns
            for m, half in enumerate(halves):
                pairs = [hw.pack(low, high, c.dtype) for low, high in half.reshape(4, 2)]
                hw.store(target, pairs, 16 * m, (token < planes.tokens) & (16 * columns + 8 * m < c.d))


def add_splits(parts: Value, total: Value, splits: Value, quads: Value, dtype: str) -> None:
    """total = parts.sum(0), in a fixed order, for `[splits, quads, 4]`."""
    hw.follow_last_kernel()
    index = Int64(cute.arch.block_idx()[0]) * cute.arch.block_dim()[0] + hw.thread()
    with when(index < quads):
        running = Var(array([Float32(0.0)] * 4))
        with count(0, splits) as split:
            running.set(
                each(operator.add, running.get(), array(hw.load(parts + (quads * split + index) * 16, Float32, 4)))
            )
        hw.store(total + index * 8, [hw.pack(low, high, dtype) for low, high in running.get().reshape(2, 2)])


def sink_gradients(stats: Value, planes: Planes, slots: Value, dsinks: Value, data: Data, c: Static) -> None:
    """A block of 1024 threads sums one head's -weight * delta, in a fixed order."""
    hw.follow_last_kernel()
    head, sink = cute.arch.block_idx()[0], c.graphs.sink
    assert sink is not None
    level, running, size = Scope(data, c.graphs, h=head)(sink), Var(Float32(0.0)), slots * planes.tokens
    with count(hw.thread(), size, 1024 * _AT_ONCE) as first:
        indices = array(first + 1024 * n for n in range(_AT_ONCE))

        def address(index: Value) -> Value:
            slot, token = divide(least(index, size - 1), planes.tokens)
            return (
                stats + (2 * plane_of(planes, slot, head, c) * planes.rows + token * c.fold + (head & c.fold - 1)) * 4
            )

        addresses = each(address, indices)
        levels, deltas = (
            each(lambda x, n=n: hw.load(x + planes.rows * Int64(4 * n), Float32)[0], addresses) for n in (0, 1)
        )
        counted = each(lambda index, x: (index < size) & (x != math.inf), indices, levels)
        parts = each(operator.mul, weights(level, LOG2_E, levels, c.natural), deltas)
        running.set(running.get() + fold(operator.add, each(select, counted, parts, 0.0)))
    shared = cute.arch.get_dyn_smem(Int8, 16).toint()
    hw.store(shared + 4 * (hw.thread() >> 5), [cute.arch.warp_reduction_sum(running.get())], only_if=hw.lane() == 0)
    cute.arch.sync_threads()
    total, dtype = (
        cute.arch.warp_reduction_sum(hw.load(shared + 4 * hw.lane(), Float32)[0]),
        c.graphs.arrays[sink.value].dtype,
    )
    with when(hw.thread() == 0):
        hw.store_as(dsinks + Int64(head) * ITEM_SIZES[dtype], [total], dtype)
