"""Attention and its gradients in float64, straight from the contract's formula. Nothing here comes from attnhub."""

from collections.abc import Hashable, Mapping

import numpy as np

from attnhub_conformance.arithmetic import Bounded, Ops, Site
from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Array, Call, Noise
from attnhub_conformance.dtypes import Floats, Stored, Values
from attnhub_conformance.grid import Grid
from attnhub_conformance.scoring import CAPPED, dropout_factors, scored
from attnhub_conformance.sequences import Batch
from attnhub_conformance.visibility import visible


def transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)


def row_sums(matrices: Floats) -> Floats:
    return np.asarray(matrices.sum(-1, keepdims=True))


def _multiplier(call: Call, batch: Batch, given: Array | Noise | float | None) -> Floats | float:
    """One of the scales, for each sequence and query head."""
    if not isinstance(given, Array | Noise):
        return 1.0 if given is None else given
    values = np.atleast_2d(contents(given))
    sequences, heads = values.shape
    return values[np.ix_(batch.numbers % sequences, np.arange(call.hq) * heads // call.hq)][..., None, None]


class Attention:
    """Every term of the formula for one batch of sequences, each `[n, hq, rows, columns]`.

    q, k and v have their scales in them, and v has out's too.
    """

    def __init__(self, call: Call, batch: Batch, rows: Mapping[str, Stored]) -> None:
        def gather(name: str, index: Values, repeats: int = 1) -> Floats:
            return np.repeat(rows[name].values[index], repeats, axis=2).swapaxes(1, 2)

        self.scale = call.multiplier
        self.q, self.dout = gather("q", batch.q_rows), gather("dout", batch.q_rows)
        self.k, self.v = gather("k", batch.k_rows, call.group), gather("v", batch.k_rows, call.group)
        self.dlse = gather("dlse", batch.q_rows)[..., None]
        if scales := call.scales:
            for array, given in ((self.q, scales.q), (self.k, scales.k), (self.v, scales.v), (self.v, scales.out)):
                array *= _multiplier(call, batch, given)

        x = self.scale * (self.q @ transposed(self.k))
        self.tanh = np.tanh(x / call.softcap) if call.softcap else np.zeros(())
        self.s = call.softcap * self.tanh if call.softcap else x
        self.grid = Grid(call, batch)
        self.score = scored(self.grid, Bounded.exact(self.s), Ops())
        kept = np.where(visible(self.grid), self.score.number.value, -np.inf)
        self.seen, self.dropout = kept != -np.inf, dropout_factors(self.grid)
        sink = np.array(-np.inf) if call.sinks is None else contents(call.sinks)[:, None, None]
        top = np.maximum(kept.max(-1, keepdims=True, initial=-np.inf), sink)
        empty = top == -np.inf
        shift = np.where(empty, 0.0, top)
        exp_s, exp_sink = np.exp(kept - shift), np.exp(sink - shift)
        z = np.where(empty, 1.0, row_sums(exp_s) + exp_sink)
        self.w, self.w_sink, self.lse = exp_s / z, exp_sink / z, top + np.log(z)

    def slopes(self, given: Mapping[Hashable, Bounded]) -> dict[Hashable, Bounded]:
        """A score's derivatives, with 0 for any that is absent and wherever the key is hidden."""
        nothing = Bounded.exact(0)
        return {name: slope.where(self.seen, nothing) for name, slope in ({CAPPED: nothing} | dict(given)).items()}

    def scattered(self, by_site: Mapping[Hashable, Floats]) -> dict[str, Floats]:
        """For each learned array, the sums of what belongs to each of its entries."""
        sums = {f"d{name}": np.zeros(contents(array).shape) for name, array in self.grid.call.learned().items()}
        for site, terms in by_site.items():
            if isinstance(site, Site) and (total := sums.get(f"d{site.array}")) is not None:
                places = np.broadcast_to(site.places, terms.shape).ravel()
                total += np.bincount(places, terms.ravel(), total.size).reshape(total.shape)
        return sums

    def results(self) -> dict[str, Floats]:
        """Gradients of keys are per query head here, and those of sinks per query."""
        dropped = self.w * self.dropout
        out = dropped @ self.v
        if not self.grid.call.has_gradients:
            return {"out": out, "lse": self.lse}
        delta = row_sums(self.dout * out) - self.dlse
        ds = self.w * (self.dropout * (self.dout @ transposed(self.v)) - delta)
        pulled = {name: ds * slope.value for name, slope in self.slopes(self.score.slopes).items()}
        dx = self.scale * pulled[CAPPED] * (1 - self.tanh**2)
        return {
            "out": out,
            "lse": self.lse,
            "dq": dx @ self.k,
            "dk": transposed(dx) @ self.q,
            "dv": transposed(dropped) @ self.dout,
            "dsinks": -self.w_sink * delta,
        } | self.scattered(pulled)
