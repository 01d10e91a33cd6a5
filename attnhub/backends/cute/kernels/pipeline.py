"""Rings of buffers in shared memory, through which one warp feeds others, and the turns that warpgroups take."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int8, Int32, cute

from attnhub.backends.cute.blocks import GROUP
from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, select, when
from attnhub.backends.cute.static import Static

_PLANNED = 8  # steps by which the planner may lead the loader
CONVERTERS = 2  # warps
CONSUMERS = 15  # the named barrier at which they all meet


class Ring(NamedTuple):
    """Stage n has `size` bytes of data, a note of `note_size`, and the barriers full, empty and ready in a row."""

    stages: int
    data: Value
    size: int
    notes: Value
    note_size: int
    barriers: Value


class Stage(NamedTuple):
    ring: Ring
    n: Value

    @property
    def data(self) -> Value:
        return self.ring.data + self.n * self.ring.size

    @property
    def note(self) -> Value:
        return self.ring.notes + self.n * self.ring.note_size

    @property
    def full(self) -> Value:
        return self.ring.barriers + self.n * 24

    @property
    def empty(self) -> Value:
        return self.full + 8

    @property
    def ready(self) -> Value:
        """An owned stage now holds results, for the storer; or a walked one has its stats from a helper."""
        return self.full + 16


class Cursor:
    """One warp's place in a ring. To a writer, the first round's stages are empty from the start."""

    def __init__(self, ring: Ring, *, writes: bool = False) -> None:
        self._ring, self._writes = ring, writes
        self._n, self.phase = Var(Int32(0)), Var(Int32(int(writes)))

    @property
    def next(self) -> Stage:
        return Stage(self._ring, self._n.get())

    def take(self) -> Stage:
        """Waits for the next stage."""
        stage, phase = self.next, self.phase.get()
        hw.wait(stage.empty if self._writes else stage.full, phase)
        wraps = stage.n == self._ring.stages - 1
        self._n.set(select(wraps, 0, stage.n + 1))
        self.phase.set(select(wraps, phase ^ 1, phase))
        return stage

    def wait_until_read(self) -> None:
        """For a writer: until the stage that it took last is empty again."""
        n, phase = self._n.get(), self.phase.get()
        hw.wait(Stage(self._ring, select(n == 0, self._ring.stages, n) - 1).empty, select(n == 0, phase, phase ^ 1))


class Shared:
    """A block's shared memory, as `Static.shared_bytes` counts it. Making it sets up the barriers."""

    def __init__(self, c: Static) -> None:
        self._base, self._used = cute.arch.get_dyn_smem(Int8, 1024).toint(), 0
        config, warps = c.config, 4 * c.config.groups
        sizes = [
            (config.own_stages, sum(c.own_sizes)),
            (config.stages, c.walked[0].size + c.bias.size),
            (config.stages, c.walked[1].size),
        ]
        sizes += [(c.exchanged_stages, c.exchanged_bytes)]
        sizes += [(c.converted_stages, tile.size if tile else 0) for tile in c.converted]
        own, first, second, exchanged, *converted = [(*x, self._take(x[0] * x[1])) for x in sizes]
        self.dq, self.stats = self._take(c.dq_strips * c.dq_bytes), self._take(config.stages * c.stats_room)
        self._arrivals: list[tuple[Value, int]] = []
        readers = warps + 4 * bool(config.helpers)
        self.own = self._ring(*own, 16, (1, readers if c.direct else 1, readers if config.crew else warps))
        converters, (k, v) = 1 if c.widens else CONVERTERS, c.converted
        self.walked = [
            self._ring(*first, 16, (1, converters if k else readers, 4)),
            self._ring(*second, 16 * bool(v), (1, converters if v else 4 if config.crew else warps)),
        ]
        self.multiplied = [
            self._ring(*new, 16, (converters, warps)) if tile else old
            for tile, new, old in zip(c.converted, converted, self.walked, strict=True)
        ]
        self.exchanged = self._ring(*exchanged, 0, (4 if config.paired or config.crew else warps, 4))
        self.planned = self._ring(_PLANNED, 0, 0, 32, (1, 1))
        self.landed = self._ring(1, 0, 0, 0, (1,))  # for a tile that the loader must clean before it is full
        assert self._used <= c.shared_bytes
        with when(hw.thread() == 0):
            for barrier, arrivals in self._arrivals:
                hw.init_barrier(barrier, arrivals)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

    def _take(self, size: int) -> Value:
        start, self._used = self._used, self._used + -(-size // 16) * 16
        return self._base + start

    def _ring(self, stages: int, size: int, data: Value, note_size: int, arrivals: tuple[int, ...]) -> Ring:
        ring = Ring(stages, data, size, self._take(stages * note_size), note_size, self._take(stages * 24))
        self._arrivals += [(Stage(ring, n).full + 8 * k, x) for n in range(stages) for k, x in enumerate(arrivals)]
        return ring


class Turns:
    """The groups start their matmuls in a fixed round, so that one's softmax falls under the others' matmuls."""

    def __init__(self, group: Value, c: Static) -> None:
        groups = c.config.groups
        self._on = c.config.turns and groups > 1
        self._own, self._next = 1 + group, 1 + select(group == groups - 1, 0, group + 1)
        with when(group == groups - 1):
            self.hand_on()

    def take(self) -> None:
        if self._on:
            hw.sync(self._own, 2 * GROUP)

    def hand_on(self) -> None:
        if self._on:
            hw.signal(self._next, 2 * GROUP)
