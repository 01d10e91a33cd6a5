"""What both kernels share: the launch, a block's roles, and the order in which blocks take their tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.memory import Ring
from attnhub.backends.pallas.kernels.tiles import divide, loop

# Of a consumer and of the producer, by the number of consumers: a block has 512 for each of its 128 lanes.
_REGISTERS = {2: (240, 24), 3: (160, 32)}
# Slots for tasks' numbers. A ring of two tiles lets the producer be three tasks ahead, so none is overwritten unread.
_SLOTS = 4


class Task(NamedTuple):
    n: Value  # counts this block's tasks
    b: Value
    h: Value
    tile: Value


class Order(NamedTuple):
    """Tasks come in sections of `together` heads, whose tiles fit in L2, and in each the longest walks come first.

    There is a block for each multiprocessor, so that a task's first loads overlap with the end of the one before.
    """

    batch: int
    heads: int
    tiles: int
    together: int
    backwards: bool  # the last tile has the longest walk
    even: bool  # all walks are equally long, so tasks are dealt in turn. Otherwise a block takes the next one left
    cores: int

    @property
    def tasks(self) -> int:
        return self.batch * self.heads * self.tiles

    @property
    def blocks(self) -> int:
        return min(self.tasks, self.cores)

    def task(self, n: Value, number: Value) -> Task:
        section, within = divide(number, self.together * self.tiles)
        tile, member = divide(within, self.together)
        b, h = divide(section * self.together + member, self.heads)
        return Task(n, b, h, self.tiles - 1 - tile if self.backwards else tile)


Work = Callable[[Task, Value], Value]  # takes and returns the number of steps that the block has walked


class Block(NamedTuple):
    machine: Machine
    order: Order
    consumers: int
    taken: Ref | None  # counts the tasks that blocks have taken after their first
    numbers: Ref
    posted: Ref  # Everyone waits here for the producer to write a slot of `numbers`.

    def specialise(self, rings: Sequence[Ring], load: Work, consume: Callable[[Value], None]) -> None:
        """The last warpgroup loads tiles, and gives most of its registers to the others."""
        thread, registers = lax.axis_index("thread"), _REGISTERS.get(self.consumers)

        def consumer() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="increase")
            for ring in rings:
                ring.open()
            consume(thread)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def load_and_post(task: Task, walked: Value) -> Value:
            # Taken only now: a block that reserved its next task at the start of a long one would finish last.
            walked, slot = load(task, walked), task.n & _SLOTS - 1
            self.machine.take_number(self.taken, self.numbers.at[pl.ds(slot, 1)])
            plgpu.barrier_arrive(self.posted.at[slot])
            return walked

        def producer() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="decrease")
            self.each(load if self.order.even else load_and_post)
            for ring in rings:
                ring.close()

        lax.cond(thread < self.consumers, consumer, producer)

    def each(self, work: Work) -> None:
        order, block, zero = self.order, lax.axis_index("block"), jnp.int32(0)
        if order.even:
            count = divide(order.tasks - 1 - block, order.blocks)[0] + 1
            loop(0, count, lambda n, walked: work(order.task(n, n * order.blocks + block), walked), zero)
            return

        def step(state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
            n, number, walked = state
            walked, slot = work(order.task(n, number), walked), n & _SLOTS - 1
            plgpu.barrier_wait(self.posted.at[slot])
            return n + 1, self.numbers[slot] + order.blocks, walked

        lax.while_loop(lambda state: state[1] < order.tasks, step, (zero, block, zero))


class Kernel(Protocol):
    name: str
    consumers: int

    def scratch(self, results: Any) -> Any: ...
    def body(self, block: Block, x: Any, totals: Any, results: Any, shared: Any) -> None: ...


def launch(machine: Machine, kernel: Kernel, order: Order, inputs: Any, totals: Any, results: Any) -> tuple[Any, Any]:
    """`totals` and `results` describe the outputs. The first start as zeros, and the second as anything."""

    def body(x: Any, zeroed: Any, results: Any, shared: Any, numbers: Ref, posted: Ref) -> None:
        kernel.body(Block(machine, order, kernel.consumers, zeroed[0], numbers, posted), x, zeroed[1], results, shared)

    call = plgpu.kernel(
        body,
        out_type=[results],
        scratch_types=[
            kernel.scratch(results),
            plgpu.MemorySpace.SMEM((_SLOTS,), jnp.int32),
            plgpu.Barrier(num_barriers=_SLOTS),
        ],
        grid=(order.blocks,),
        grid_names=("block",),
        num_threads=kernel.consumers + 1,
        thread_name="thread",
        kernel_name=kernel.name,
        interpret=machine.interpret,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )

    def run(refs: Any) -> None:
        zeroed, outputs = refs
        jax.tree.map(lambda ref, x: ref.set(x), outputs, call(inputs, zeroed)[0])

    taken = None if order.even else jnp.zeros(1, jnp.int32)
    (_, totals), results = pl.run_state(run)(jax.tree.map(jnp.zeros_like, ((taken, totals), results)))
    return totals, results
