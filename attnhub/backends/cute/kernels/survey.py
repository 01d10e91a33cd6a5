"""Runs ahead of a kernel that walks: zeroes its tickets and fills its tables. A thread takes one token of each side."""

from __future__ import annotations

from cutlass import Int8, Int32, Int64, cute

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.graphs import Graphs
from attnhub.backends.cute.kernels import Value, extremes
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.extremes import Table, from_bits, over_warp, scan, to_bits
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, least, most, select, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.jobs import distribute
from attnhub.backends.cute.kernels.rows import FAULTY, scope_of, solve, valid
from attnhub.backends.cute.static import SURVEYED, Static
from attnhub.plugin import expr


def survey(works: tuple[Work, ...], counts: tuple[Value, ...], statics: tuple[Static, ...]) -> None:
    """For each of a pass's kernels. `counts` gives the blocks that its extremes need."""
    hw.follow_last_kernel()
    block = cute.arch.block_idx()[0]
    token = block * SURVEYED + hw.thread()
    for work, blocks, c in zip(works, counts, statics, strict=True):
        graphs = c.graphs
        hw.store(work.tickets, [Int32(0)], only_if=(token == 0) & (work.order.dealt == 0))
        if work.rows is not None:
            fallen = c.forward and _any_fall(work, graphs)
            with when((block <= divide(work.own_tokens, SURVEYED)[0]) & (token < work.own_tokens)):
                rows = solve(scope_of(work.data, graphs, graphs.own, 0, token), graphs)
                rows = rows._replace(state=select(fallen, FAULTY, rows.state))
                hw.store(work.rows + Int64(token) * 16, [*map(Int32, rows)])
        if work.extremes is not None:
            with when(block < blocks):
                _extremes(work, block, c)
        if work.roster is not None:
            with when(block == 0):
                distribute(work, work.roster, c)


def _any_fall(work: Work, graphs: Graphs) -> Value:
    """The search for a token's sequence could then find the wrong one."""
    fell = Var(Int32(0))
    with count(1 + hw.thread(), work.data.sequences, SURVEYED) as b:
        at, before = (Scope(work.data, graphs, b=x) for x in (b, b - 1))
        for start in (expr.q_start, expr.kv_start):
            fell.set(select(at(start) < before(start), 1, fell.get()))
    return scan(fell.get(), most)[1] != 0


def _extremes(work: Work, block: Value, c: Static) -> None:
    graphs, fold = c.graphs, c.fold
    folds = extremes.folds_of(work, c) if "h" in graphs.extremes_read else 1
    table, group = divide(block, divide(work.other_tokens + SURVEYED - 1, SURVEYED)[0])
    slot, heads = divide(table, folds)
    target, warp = Table(work, c, slot, heads), hw.thread() >> 5
    at = scope_of(work.data, graphs, graphs.other, slot, group * SURVEYED + hw.thread())
    at = at.given(h=array(heads * fold + n for n in range(fold)))
    bounds = extremes.of_terms(at, graphs.other_terms, array([at(valid(graphs.other))]))
    target.write(32 * group + warp, bounds, hw.lane() == 0)

    shared, joined = cute.arch.get_dyn_smem(Int8, 16).toint(), []
    for term, pair in zip(graphs.other_terms, bounds, strict=True):
        hw.store(shared + 16 * warp, [*map(to_bits, pair)], only_if=hw.lane() == 0)
        cute.arch.sync_threads()
        low, high = from_bits(hw.load(shared + 16 * hw.lane(), Int64, 2), term)
        joined.append((over_warp(low, least), over_warp(high, most)))
        cute.arch.sync_threads()
    target.write(target.coarse + group, joined, hw.thread() == 0)
