"""What the planner tells the other warps."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels import hardware as hw

# A step's flags.
OPENS, CLOSES = 1, 2  # It is an item's first, or its last.
PARTIAL, REST = 4, 8  # Some row's range does not cover it, or the rest of the mask is needed.
DIRTY, OWN_DIRTY = 16, 32  # The walked tiles, or the owned ones, take in unused storage.
DONE = 64  # It is no step, and there are no more.
LOST = 128  # It closes an item, whose sequence is overtaken or has a page outside the pool.
COUNTS = 256  # Its share of dq is kept.
RESUMES, FINAL = 512, 1024  # In a chain: an earlier tile has left some of its dq, or no later one adds to it.
FLAT = 2048  # The rest of the mask is needed, but is the same in every column.
IDLE = 4096  # The first group sees nothing of it. The second has the next bit.
NUMBER = 14  # the bit from which the flags hold its place in the chain's scratch


class Item(NamedTuple):
    """A tile's corner, and which split of its walk this is, or a job's `Delivery`: -1 once there are no more."""

    slot: Value
    token: Value
    head: Value
    split: Value

    @staticmethod
    def read(note: Value) -> Item:
        slot, token, head, split = hw.load(note, Int32, 4)
        return Item(slot, token, head, hw.uniform(split))


class Step(NamedTuple):
    slot: Value
    token: Value
    head: Value
    flags: Value

    @staticmethod
    def read(note: Value) -> Step:
        return Step(*Item.read(note))

    @staticmethod
    def read_uniform(note: Value) -> Step:
        """For a group that is short of registers."""
        return Step(*map(hw.uniform, hw.load(note, Int32, 4)))

    def has(self, flag: int) -> Value:
        return self.flags & flag != 0


def nowhere(work: Work) -> Value:
    """A token past the end of storage, from which TMA brings zeros and touches no memory."""
    return (work.other_tokens + 7) & -8
