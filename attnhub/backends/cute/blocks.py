"""How a kernel's blocks are made up: their warpgroups, registers and stages."""

from __future__ import annotations

import dataclasses

GROUP = 128  # threads in a warpgroup
STRIP = 8  # columns of a grid that a block owns


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int  # that a block owns: 64 for each consumer warpgroup, unless they are a crew
    step: int  # the other side's rows in one step
    own_stages: int
    stages: int  # of the other side's
    _: dataclasses.KW_ONLY
    resident: int = 1  # blocks on one multiprocessor
    producer: int = 40  # that warpgroup's registers
    turns: bool = False  # the groups take turns at the tensor cores
    serial: bool = False  # a softmax runs under no matmul of its own group, which saves registers
    paired: bool = False  # two groups own the same 64 keys, one for dk and one for dv
    whole: bool = False  # a block owns all the keys that its steps see: it finds the stats, and its dq is final
    helpers: tuple[int, ...] = ()  # groups' registers: for a `Chain`'s dq or a crew's dk and dv, and for the stats
    broad: bool = False  # panels have 64 columns even if that wastes memory: TMA's time goes by rows, not bytes
    jobs: int = 0  # for each resident block, into which the device cuts the forward pass; 0 for none
    crew: int = 0  # groups that take a whole block's steps in turn, with queries as rows. See `whole_rows.py`.
    slide: int = 0  # keys by which the crew's tile moves on with a window
    strip: int = 0  # columns of a grid that it walks over. See `strips.py`.

    def __str__(self) -> str:
        marks = f"x{self.resident}" * (self.resident > 1) + "t" * self.turns + "n" * self.serial + "p" * self.paired
        marks += "w" * self.whole + "".join(f"h{x}" for x in self.helpers) + "b" * self.broad
        counts = {"j": self.jobs, "g": self.strip, "c": self.crew, "m": self.slide}
        marks += "".join(f"{letter}{count}" for letter, count in counts.items() if count)
        return f"{self.rows}x{self.step}s{self.own_stages}{self.stages}r{self.producer}{marks}"

    @property
    def groups(self) -> int:
        return self.crew or self.rows // 64 + self.paired

    @property
    def chained(self) -> bool:
        return bool(self.helpers) and not self.crew

    @property
    def finishes_dq(self) -> bool:
        return self.whole or self.chained

    @property
    def stats_helper(self) -> bool:
        return len(self.helpers) > 1

    @property
    def threads(self) -> int:
        return GROUP * (1 + self.groups + len(self.helpers))

    @property
    def registers_at_launch(self) -> int:
        return min(65536 // (self.threads * self.resident) // 8 * 8, 248)

    @property
    def consumer_registers(self) -> int:
        left = self.registers_at_launch * self.threads // GROUP - self.producer - sum(self.helpers)
        return min(left // self.groups // 8 * 8, 248)


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    dq: Config | None  # None has the kernel of dk and dv make dq as well
    dkv: Config

    def __str__(self) -> str:
        return f"dq+dkv:{self.dkv}" if self.dq is None else f"dq:{self.dq},dkv:{self.dkv}"

    @property
    def kernels(self) -> list[tuple[tuple[str, ...], Config]]:
        """What each makes."""
        return [(("dq", "dk", "dv"), self.dkv)] if self.dq is None else [(("dq",), self.dq), (("dk", "dv"), self.dkv)]
