"""What the kernels of the backward pass share.

A block of `key_gradients` owns keys, and walks over the query rows of all of the group's heads. dq has four ways:

- On long walks that block adds it to a float32 buffer, for five matmuls a step.
- Or `query_gradients` runs first, and owns query rows. That makes seven matmuls, but is deterministic, and has no such
  buffer to zero, add to and read back.
- Where the block owns all of a sequence's keys, its dq is final, and one kernel does everything.
- Where queries are few, or packed sequences short, the block takes all their keys as a `Chain` of tiles, to that end.

Where one tile has all the keys that a step's queries see, `whole_rows.py` is faster still.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.kernels import Value, Values, tiles, transfers
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import each, repeat, times, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Stage
from attnhub.backends.cute.kernels.roles import Consumer, Owned
from attnhub.backends.cute.kernels.scores import Entries
from attnhub.backends.cute.kernels.steps import Item, Step
from attnhub.backends.cute.static import Static


@contextlib.contextmanager
def each_stage(owned: Cursor) -> Iterator[tuple[Stage, Item]]:
    with repeat() as again:
        stage = owned.take()
        item = Item.read(stage.note)
        with when(item.split >= 0):
            yield stage, item
        again(item.split >= 0)


@contextlib.contextmanager
def each_item(me: Consumer) -> Iterator[tuple[Stage, Owned]]:
    with each_stage(me.own) as (stage, item):
        yield stage, me.owned(item)


def pull(dp: Values, minus_delta: Values, entries: Entries, factors: Factors) -> Values:
    """What a weight is multiplied by, for its score's gradient."""
    return each(operator.add, entries.drop(times(dp, factors.kept)), minus_delta)


def stage_dq(address: Value, summed: Values, scale: Value, c: Static) -> None:
    """A warp's 16 rows of a step's final dq."""
    tiles.write(c.dq_strip, address, 0, tiles.packed(times(summed, scale), c.dtype))
    hw.publish()


def send_dq(address: Value, dq: Value, step: Step, warp: Value, c: Static) -> None:
    with when(hw.elected()):
        transfers.copy_out(c.dq_strip, address, dq, step._replace(token=step.token + warp * c.dq_strip.tokens), None, c)
        hw.commit_copies()
