"""Ring attention: queries stay, and k and v go round. In the backward pass their gradients follow one step behind."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnhub.api import attention, attention_backward
from attnhub.frameworks.arrays import cast
from attnhub.integrations.context_parallel.ranks import Ranks, Turn
from attnhub.integrations.context_parallel.schedule import Block, Pair, Plan, Step
from attnhub.merging import merge
from attnhub.spec.data import Slot
from attnhub.spec.mask import Mask, Term
from attnhub.spec.record import Array, Key, rebuild
from attnhub.spec.spec import Spec


class Ring(NamedTuple):
    """Sums over blocks are kept in lse's dtype."""

    ranks: Ranks
    plan: Plan
    key: Key  # of the Spec
    backend: str | None

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
        q, k, v, *arrays = inputs
        ranks, queries = self.ranks, self._chunks(q)

        def absorb(pair: Pair, turn: Turn, k: Array, v: Array, block: Block | None, so_far: Any) -> Any:
            if block is None:
                return so_far
            spec = self._spec(pair, turn, block, arrays)
            out, lse = attention(spec, queries[pair.queries], k, v, return_lse=True, backend=self.backend)
            return (cast(out, lse.dtype), lse) if so_far is None else merge((so_far[0], out), (so_far[1], lse))

        def visit(step: Step, turn: Turn, state: Any) -> Any:
            held, results = state
            arrival, keys, values = ranks.pass_on(held, step.after), *map(self._chunks, held)
            for pair in step.pairs:
                function = functools.partial(absorb, pair, turn, keys[pair.keys], values[pair.keys])
                results[pair.queries] = ranks.select(pair.blocks, turn, function, results[pair.queries])
            return ranks.together((arrival(), results))

        _, results = self._around(visit, ([k, v], [None] * self.plan.chunks))
        name = rebuild(self.key, arrays).out_dtype
        out = self._joined([out for out, _ in results], q.dtype if name is None else getattr(ranks.xp, name))
        lse = ranks.xp.concatenate([lse for _, lse in results], 2)
        return out, lse, [*inputs, out, lse]

    def backward(self, saved: Sequence[Array], dout: Array, dlse: Array | None) -> tuple[Array, Array, Array, Any]:
        q, k, v, *arrays, out, lse = saved
        ranks, chunks = self.ranks, self.plan.chunks
        dlses = [None] * chunks if dlse is None else self._chunks(dlse, 2)
        rows = list(zip(*map(self._chunks, (q, out)), self._chunks(lse, 2), self._chunks(dout), dlses, strict=True))
        sink_parts = []

        def zeros(x: Array) -> list[Array]:
            return [ranks.xp.zeros_like(chunk, dtype=lse.dtype) for chunk in self._chunks(x)]

        def absorb(pair: Pair, turn: Turn, k: Array, v: Array, block: Block | None, sums: list[Array]) -> list[Array]:
            if block is None:
                return sums
            spec, (q, *residuals) = self._spec(pair, turn, block, arrays), rows[pair.queries]
            *gradients, dsinks, _ = attention_backward(spec, q, k, v, *residuals, backend=self.backend)
            if dsinks is not None:  # The diagonal is the same block on every rank, so it is in no loop or switch.
                sink_parts.append(dsinks)
            return list(map(operator.add, sums, gradients))

        def visit(step: Step, turn: Turn, state: Any) -> Any:
            """`dkv` has the chunks of dk and then of dv, summed over the ranks that the last turn's keys have met."""
            held, dq, dkv = state
            arrival, earlier = ranks.pass_on(held, step.after), ranks.pass_on(dkv, step.before)
            keys, values, dk, dv = *map(self._chunks, held), zeros(k), zeros(v)
            for pair in step.pairs:
                function = functools.partial(absorb, pair, turn, keys[pair.keys], values[pair.keys])
                sums = [dq[pair.queries], dk[pair.keys], dv[pair.keys]]
                dq[pair.queries], dk[pair.keys], dv[pair.keys] = ranks.select(pair.blocks, turn, function, sums)
            dkv = list(map(operator.add, dk + dv, earlier())) if step.before else dk + dv
            return ranks.together((arrival(), dq, dkv))

        _, dq, dkv = self._around(visit, ([k, v], zeros(q), []))
        returning, dq = ranks.pass_on(dkv, self.plan.home), self._joined(dq, q.dtype)
        dkv = returning()
        dsinks = functools.reduce(operator.add, sink_parts) if sink_parts else None
        return dq, self._joined(dkv[:chunks], q.dtype), self._joined(dkv[chunks:], q.dtype), dsinks

    def _around(self, visit: Callable[[Step, Turn, Any], Any], state: Any) -> Any:
        for step in self.plan.steps:
            state = self.ranks.repeat(step.turns, functools.partial(visit, step), state)
        return state

    def _joined(self, chunks: Sequence[Array], dtype: Any) -> Array:
        return self.ranks.xp.concatenate([cast(x, dtype) for x in chunks], 1)

    def _chunks(self, x: Array, axis: int = 1) -> list[Array]:
        edges = range(0, x.shape[axis] + 1, self.plan.size)
        return [x[(*[slice(None)] * axis, slice(*edge))] for edge in itertools.pairwise(edges)]

    def _spec(self, pair: Pair, turn: Turn, block: Block, arrays: Sequence[Array]) -> Spec:
        ranks, whole = self.ranks, rebuild(self.key, arrays)

        def tokens(x: Array, starts: Sequence[int]) -> Array:
            return ranks.narrow(x, ranks.own(starts, turn), self.plan.size)

        def term(term: Term) -> Mask:
            name, *args = (arrays[x.position] if isinstance(x, Slot) else x for x in term.values())
            if name == "segments":
                args = [tokens(args[0], pair.q_starts), tokens(args[0 if args[1] is None else 1], pair.kv_starts)]
            elif name == "key_padding":
                args = [tokens(args[0], pair.kv_starts)]
            return Mask(Term(name, *args))

        operators: dict[str, Any] = {"&": operator.and_, "|": operator.or_, "~": operator.invert}
        spec: Spec = whole.replace(
            mask=None if block.mask is None else block.mask.fold(term, operators),
            q_offset=ranks.own(pair.q_starts, turn) if block.absolute else block.distance,
            kv_offset=ranks.own(pair.kv_starts, turn) if block.absolute else None,
            sinks=whole.sinks if block.diagonal else None,
        )
        return spec
