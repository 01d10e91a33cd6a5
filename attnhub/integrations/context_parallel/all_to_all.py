"""All-to-all attention: each rank attends over the whole sequence, for its share of the heads.

The share goes in stages, so that one stage's arrays travel while another's are computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from attnhub.api import attention, attention_backward
from attnhub.errors import SpecError
from attnhub.frameworks.arrays import cast
from attnhub.integrations.context_parallel.ranks import Arrival, Ranks
from attnhub.spec.record import Array, Key, rebuild
from attnhub.spec.spec import Spec

_MOST_STAGES = 4  # The first stage's arrival and the last one's return are not hidden, and each stage is a launch.
_TOKENS, _HEADS = 1, 2


def repeat_key_heads(ranks: Ranks, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """Just often enough that every rank gets whole key heads."""
    hq, hk = q.shape[_HEADS], k.shape[_HEADS]
    if hq % ranks.size:
        raise SpecError(f"q has {hq} heads, which {ranks.size} ranks do not divide. Use ring_attention.")
    if (times := math.lcm(hk, ranks.size) // hk) == 1:
        return k, v
    k, v = (ranks.xp.stack([x] * times, 3).reshape(*x.shape[:2], hk * times, x.shape[3]) for x in (k, v))
    return k, v


class AllToAll(NamedTuple):
    ranks: Ranks
    key: Key  # of the Spec
    backend: str | None
    hq: int
    hk: int
    lse: bool  # is returned

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, Array | None, list[Array]]:
        (q, k, v, *arrays), (stages, key_stages) = inputs, self._stages
        each = stages // key_stages

        def fetch(n: int) -> list[Arrival]:
            of_keys = [] if n % each else [self._gather(x, n // each, key_stages) for x in (k, v)]
            return [self._gather(q, n, stages), *of_keys]

        saved, keys, outs, lses = list(arrays), list[Array](), [], []
        for n, (q_part, *new_keys) in _one_ahead(stages, fetch):
            keys = new_keys or keys
            out, lse = attention(self._spec(n, arrays), q_part, *keys, return_lse=True, backend=self.backend)
            outs.append(self._scatter(out))
            lses += [self._scatter(lse.swapaxes(1, 2))] if self.lse else []
            saved += [q_part, *keys, out, lse]
        return self._joined(outs), self._joined(lses).swapaxes(1, 2) if self.lse else None, saved

    def backward(self, saved: Sequence[Array], dout: Array, dlse: Array | None) -> tuple[Array, Array, Array, Any]:
        stages, key_stages = self._stages
        each, arrays, parts = stages // key_stages, saved[: -5 * stages], saved[-5 * stages :]
        cotangents = [dout] if dlse is None else [dout, dlse.swapaxes(1, 2)]
        dqs, dks, dvs, sink_parts, sums = [], [], [], [], list[Array]()
        for n, (dout_part, *rest) in _one_ahead(stages, lambda n: [self._gather(x, n, stages) for x in cotangents]):
            q, k, v, out, lse = parts[5 * n : 5 * n + 5]
            given = (out, lse, dout_part, *(x.swapaxes(1, 2) for x in rest))
            dq, *dkv, dsinks, _ = attention_backward(self._spec(n, arrays), q, k, v, *given, backend=self.backend)
            dqs.append(self._scatter(dq))
            sink_parts.append(dsinks)
            sums = [cast(total, lse.dtype) + x for total, x in zip(sums, dkv, strict=True)] if n % each else dkv
            if (n + 1) % each == 0:
                dks.append(self._scatter(cast(sums[0], q.dtype)))
                dvs.append(self._scatter(cast(sums[1], q.dtype)))
        return self._joined(dqs), self._joined(dks), self._joined(dvs), self._among_all_heads(sink_parts)

    @property
    def _stages(self) -> tuple[int, int]:
        """Of query heads, and of key heads. Where there are fewer of the latter, a key head serves several stages."""

        def most(heads: int, limit: int) -> int:
            return max(n for n in range(1, limit + 1) if heads % n == 0)

        key_heads = self.hk // self.ranks.size
        key_stages = most(key_heads, _MOST_STAGES)
        per_key_head = most(self.hq // self.hk, _MOST_STAGES // key_stages) if key_stages == key_heads else 1
        return key_stages * per_key_head, key_stages

    def _gather(self, x: Array, stage: int, stages: int) -> Arrival:
        """All tokens of this rank's heads in a stage."""
        size, width = self.ranks.size, x.shape[_HEADS] // self.ranks.size // stages
        part = x.reshape(*x.shape[:2], size, stages, width, *x.shape[3:])[:, :, :, stage]
        return self.ranks.exchange(part.reshape(*x.shape[:2], size * width, *x.shape[3:]), _HEADS, _TOKENS)

    def _scatter(self, x: Array) -> Arrival:
        return self.ranks.exchange(x, _TOKENS, _HEADS)

    def _joined(self, arrivals: Sequence[Arrival]) -> Array:
        """The stages' heads, back in order."""
        parts, size = [arrival() for arrival in arrivals], self.ranks.size
        b, s, heads, *rest = parts[0].shape
        whole = self.ranks.xp.concatenate([x.reshape(b, s, size, heads // size, *rest) for x in parts], 3)
        return whole.reshape(b, s, heads * len(parts), *rest)

    def _spec(self, stage: int, arrays: Sequence[Array]) -> Spec:
        spec: Spec = rebuild(self.key, arrays)
        if spec.sinks is None:
            return spec
        share = self.hq // self.ranks.size
        width = share // self._stages[0]
        first = self.ranks.own(range(stage * width, self.hq, share))
        return spec.replace(sinks=self.ranks.narrow(spec.sinks, first, width))

    def _among_all_heads(self, parts: Sequence[Array | None]) -> Array | None:
        """This rank's heads' dsinks, with zeros for the others."""
        if parts[0] is None:
            return None
        xp, size = self.ranks.xp, self.ranks.size
        own = xp.concatenate(parts)
        others = [xp.zeros_like(own)] * (size - 1)
        first = self.ranks.own([(size - 1 - rank) * len(own) for rank in range(size)])
        return self.ranks.narrow(xp.concatenate([*others, own, *others]), first, self.hq)


def _one_ahead(stages: int, fetch: Callable[[int], list[Arrival]]) -> Iterator[tuple[int, list[Array]]]:
    """Each stage's arrays, once the next stage's are on their way."""
    arrivals = fetch(0)
    for n in range(stages):
        current, arrivals = arrivals, fetch(n + 1) if n + 1 < stages else []
        yield n, [arrival() for arrival in current]
