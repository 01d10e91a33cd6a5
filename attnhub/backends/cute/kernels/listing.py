"""Finds the steps of a range that the rest of the mask may leave a visible pair in."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Int32

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value, extremes
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.cuts import Cut
from attnhub.backends.cute.kernels.extremes import Bounds, Table
from attnhub.backends.cute.kernels.flow import Var, array, divide, least, most, repeat, select, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.steps import FLAT, REST, Step
from attnhub.backends.cute.static import GRANULE, SURVEYED, Static


def list_steps(
    start: Step, stop: Value, own: list[Bounds], cut: Cut, push: Callable[[Value, Value], None], work: Work, c: Static
) -> None:
    """Pushes each one's token and flags. It starts at the first such token that is not yet covered.

    `start` has the first of a fold of query heads. A lane looks at a token, at a granule, or at a group of those.
    """
    graphs, size, fold = c.graphs, c.walked[0].tokens, divide(start.head, c.fold)[0]
    table, cursor = Table(work, c, start.slot, fold), Var(cut.onward(start.token, fold))

    def look(token: Value, unit: int, offset: Value) -> tuple[Value, Value, Value, Value]:
        """At 32 entries from that of this token on: the first's token, and the bits `some`, `every` and `flat`."""
        entry = token >> unit.bit_length() - 1
        inside = (entry + hw.lane()) * unit < stop
        bounds = table.read(select(inside, offset + entry + hw.lane(), 0))
        flat = extremes.same_as_next(bounds) if c.flattens else Int32(0)
        return entry * unit, *extremes.sort(own, bounds, inside, work, graphs), flat

    def look_closely(token: Value) -> tuple[Value, Value]:
        heads = array(start.head + n for n in range(c.fold))
        at = Scope(work.data, graphs, b=start.slot, h=heads, **{graphs.other: token + hw.lane()})
        bounds = extremes.within_thread(at, graphs.other_terms, array([True]))
        return extremes.sort(own, bounds, token + hw.lane() < stop, work, graphs)

    def step_for(found: Value, token: Value) -> Value:
        return cut.onward(most(token, found - divide(found, work.order.alignment)[1]), fold)

    def push_run(first: Value, some: Value, every: Value, flat: Value) -> None:
        """The step at the cursor, and as many of the next as the same look shows to start among visible pairs."""
        with repeat() as again:
            token = cursor.get()
            low, high = (divide(x - first, GRANULE)[0] for x in (token, least(token + size, stop) - 1))
            covered, joints = hw.bits(low, high - low + 1), hw.bits(low, most(high - low, 1))
            push(token, select(every & covered == covered, 0, select(flat & joints == joints, FLAT, REST)))
            cursor.set(token := cut.onward(token + size, fold))
            seen = (every | some & some >> 1) & hw.bits(divide(token - first, GRANULE)[0], Int32(1)) != 0
            again(seen & (token < stop) & (token + size <= first + SURVEYED))

    with when(cursor.get() < stop), repeat() as again:
        token = cursor.get()
        first, some, every, flat = look(token, GRANULE, 0)
        found = first + GRANULE * hw.first_bit(some)
        if graphs.other_terms and not graphs.packed:  # A packed token's sequence would take a search.
            near, all_near = look_closely(token)
            left = hw.bits(0, least(first + GRANULE, stop) - token)
            every |= select(all_near & left == left, 1, 0)
            some &= select(near & left == 0, -2, -1)
            found = select(some & 1 == 0, first + GRANULE * hw.first_bit(some), token + hw.first_bit(near))
        cursor.set(ahead := step_for(found, token))
        with when((some != 0) & (ahead == token)):
            push_run(first, some, every, flat)
        with when((some == 0) & (ahead < stop)):
            first, some, *_ = look(ahead, SURVEYED, table.coarse)
            cursor.set(step_for(first + SURVEYED * hw.first_bit(some), ahead))
        again(cursor.get() < stop)
