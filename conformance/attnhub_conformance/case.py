"""A case is a few calls and a scenario that says how to make them. A tier says which of those calls to make."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from attnhub_conformance.call import Call, Normal, Record

FRAMEWORKS = ("torch", "jax")
TIERS = ("core", "quick", "full")

Scenario = Literal[
    "match",
    "same_bits",
    "repeat",
    "pair",
    "odd_heads",
    "out_of_range",
    "isolated",
    "mixed_dtypes",
    "autocast",
    "drawn_seed",
    "eager",
    "spec_argument",
    "compiled",
    "checkpointed",
    "vmap",
    "scan",
    "sharded",
    "side_stream",
    "graph",
    "other_device",
    "many_queries",
    "large_pool",
]


class Damage(NamedTuple):
    """Sets `array[at]` to `value`, which spoils `sequence` and must spoil no other, unless it `may_spoil_all`."""

    array: str
    at: int | tuple[int, int] | range
    value: float | range
    sequence: int | range
    may_spoil_all: bool = False


@dataclass(frozen=True, repr=False)
class Case(Record):
    name: str  # "feature.behaviour"
    calls: tuple[Call, ...]  # cheapest first
    scenario: Scenario = "match"
    core: int = 1  # how many of the calls are cheap enough for an interpreter on a CPU
    full_only: bool = False
    frameworks: tuple[str, ...] = FRAMEWORKS
    gpus: int = 0
    damage: Damage | None = None

    @property
    def feature(self) -> str:
        return self.name.partition(".")[0]

    def within(self, tier: str, framework: str) -> Case | None:
        """The part of the case that a tier runs, if any.

        JAX compiles every shape anew, so of calls that stand alone it makes the first in the core tier, and the last
        in the quick tier. In the core tier it leaves pictures and worked examples to torch.
        """
        if framework not in self.frameworks or (self.full_only and tier != "full"):
            return None
        calls = self.calls[: self.core] if tier == "core" else self.calls
        if framework == "jax" and tier != "full" and self.scenario != "same_bits":
            calls = calls[:1] if tier == "core" else calls[-1:]
            if tier == "core" and self.scenario == "match":
                calls = tuple(call for call in calls if isinstance(call.values, Normal))
        return self.but(calls=calls) if calls else None
