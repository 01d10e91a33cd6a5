"""Runs candidates on arrays of its own: are they right, and how long do they take?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from attnhub.dispatch.naming import find
from attnhub.dispatch.offers import offers
from attnhub.spec.arguments import FP8
from attnhub.spec.problem import ITEM_SIZES, ArrayInfo, Problem
from attnhub.spec.record import Array

Operands = tuple[Any, ...]  # the arguments of a Forward or a Backward
Pairs = Sequence[tuple[Array, Array]]  # each result, and the reference's
Timer = Callable[[], float]  # takes one sample, in microseconds

# Some ten times what right kernels differ by: this looks for broken kernels, and leaves the last bit to conformance.
_TOLERANCES = {FP8: 0.25, "bfloat16": 0.06, "float16": 0.02, "tf32": 0.02, "float32": 1e-3, "float64": 1e-8}
_HOPELESS = 3.0  # times the best
_ROUNDS = range(3, 16)
_POOL_BYTES = 1 << 30  # Some twenty times an L2 cache. The caller's pools may fill the device.


class Rig(Protocol):
    """What a trial needs of a framework, on one device."""

    @property
    def xp(self) -> Any:
        """The array namespace."""

    def isolated(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which arrays are computed at once, on the device, unseen by autograd or a trace."""

    def normal(self, info: ArrayInfo, deviation: float) -> Array:
        """A contiguous array, from a generator of the rig's own."""

    def own(self, array: Array) -> Array:
        """A contiguous array of the same contents, through which the caller's cannot be changed."""

    def widen(self, array: Array) -> Array:
        """In float32 at least."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def timer(self, function: Callable[..., Any], operands: Operands, size: int) -> Timer:
        """Warms the function up. `size` is the bytes that a call moves."""


class Trial:
    """One pass on random q, k and v. Create and use it within `rig.isolated()`.

    Unless `checked`, the backward pass gets a made-up out and lse, which is quicker and changes no time.
    """

    def __init__(self, problem: Problem, arrays: Sequence[Array], rig: Rig, *, checked: bool = True) -> None:
        arrays = [rig.own(array) for array in arrays]
        if problem.pages is not None and (table := problem.slots.page_table) is not None:
            page = max(math.prod(x.shape[1:]) * ITEM_SIZES[x.dtype] for x in (problem.k, problem.v))
            pages = problem.pages._replace(total=min(problem.pages.total, max(_POOL_BYTES // page, 1)))
            k, v = (x._replace(shape=(pages.total, *x.shape[1:])) for x in (problem.k, problem.v))
            problem, arrays[table] = dataclasses.replace(problem, k=k, v=v, pages=pages), arrays[table] % pages.total
        q, k, v, *others = (
            ArrayInfo.contiguous(*info[:2]) for info in (problem.q, problem.k, problem.v, *problem.arrays)
        )
        problem = problem.with_strides(q, k, v, others)
        if problem.which == "backward":
            problem = dataclasses.replace(problem, dout=problem.out.canonical())
        self.problem, self._rig = problem, rig
        # Logits of deviation 2 give a few keys most of the weight, so that a fault does not average out.
        gain = 2 / min(max(abs(problem.scale) * math.sqrt(problem.d), 0.04), 100)
        inputs = (rig.normal(q, gain), rig.normal(k, 1), rig.normal(v, 1), arrays)
        self._operands: Operands = inputs
        if problem.which == "backward":
            if checked:
                forward = dataclasses.replace(
                    problem, dout=None, differentiated=(), own_residuals=False, features=problem.features | {"lse"}
                )
                out, lse = _reference(forward, rig)(*inputs)
            else:
                out, lse = rig.normal(problem.out, 1), rig.normal(problem.lse, 0.1) + (math.log(problem.sk) + 2)
            dlse = rig.normal(problem.lse, 1) if "lse_gradient" in problem.features else None
            self._operands = (*inputs, rig.own(out), rig.own(lse), rig.normal(problem.out, 1), dlse)

    def run(self, function: Callable[..., Any]) -> Any:
        return self._rig.compile(function)(*self._operands)

    def is_right(self, function: Callable[..., Any]) -> bool:
        """Whether a bound candidate agrees with the portable backend."""
        results, wanted = _arrays_of(self.run(function)), self._wanted
        if self.problem.which == "forward" and "lse" not in self.problem.features:
            wanted = wanted[:1]
        padded = itertools.chain(results, itertools.repeat(None))
        pairs = [(got, want) for got, want in zip(padded, wanted, strict=False) if want is not None]
        if any(got is None or (got.shape, got.dtype) != (want.shape, want.dtype) for got, want in pairs):
            return False
        problem, rig = self.problem, self._rig
        tolerance = max(_TOLERANCES["tf32" if problem.tf32 else problem.dtype], _TOLERANCES[problem.out_dtype])
        agree = _outputs_agree if problem.which == "forward" else _gradients_agree
        return bool(rig.compile(functools.partial(agree, rig, tolerance))(pairs))

    def timer(self, function: Callable[..., Any]) -> Timer:
        return self._rig.timer(function, self._operands, self.problem.bytes_moved)

    @functools.cached_property
    def _wanted(self) -> Sequence[Array]:
        return _arrays_of(_reference(self.problem, self._rig)(*self._operands))


def race(timers: Mapping[str, Timer], budget_us: float) -> dict[str, float]:
    """Median times. Candidates take turns, so that a drifting clock favours none, until each has had its budget."""
    samples: dict[str, list[float]] = {label: [] for label in timers}
    running = list(timers)
    for done in range(1, _ROUNDS.stop):
        for label in running:
            samples[label].append(timers[label]())
        best = min(map(min, samples.values()), default=0.0)
        if done >= _ROUNDS.start and done * best >= budget_us:
            break
        # One sample may have met an interruption, unless it was too long for that to matter.
        running = [
            label for label in running if min(samples[label]) <= _HOPELESS * best + (budget_us if done == 1 else 0)
        ]
    return {label: statistics.median_low(times) for label, times in samples.items()}


def _arrays_of(results: Sequence[Any]) -> list[Array]:
    """Either pass's results, with `Gradients.darrays` spread out."""
    return [*results[:4], *(x.reshape(1) if x.ndim == 0 else x for darrays in results[4:] for x in darrays)]


def _reference(problem: Problem, rig: Rig) -> Callable[..., Any]:
    offer = next(iter(offers(problem, [find("portable")]).values()))
    return rig.compile(offer.bind(problem))


def _outputs_agree(rig: Rig, tolerance: float, pairs: Pairs) -> Array:
    agree = _rows_agree(rig, *pairs[0], tolerance, 0.0)
    for got, want in pairs[1:]:  # lse is a logarithm, so its errors are absolute.
        agree &= _same_specials(rig, got, want) & (abs(_finite(rig, got) - _finite(rig, want)) <= tolerance).all()
    return agree


def _gradients_agree(rig: Rig, tolerance: float, pairs: Pairs) -> Array:
    # With one key dq and dk are 0 but for rounding, which goes by the size of dv.
    floor = 0.02 * _typical(_row_sizes(_finite(rig, pairs[2][1])))
    # So is the gradient of a bias that is constant along a row, and there the rounding of many rows adds up.
    terms = math.prod(pairs[0][1].shape)
    floors = [floor] * 3 + [floor * max(terms / max(math.prod(want.shape), 1), 1) ** 0.5 for _, want in pairs[3:]]
    agree = [_rows_agree(rig, *pair, tolerance, least) for pair, least in zip(pairs, floors, strict=True)]
    return rig.xp.stack(agree).all()


def _rows_agree(rig: Rig, got: Array, want: Array, tolerance: float, floor: Array) -> Array:
    """Each row's error is small beside that row and the typical one."""
    sizes = _row_sizes(_finite(rig, want))
    errors = _row_sizes(_finite(rig, got) - _finite(rig, want))
    return _same_specials(rig, got, want) & (errors <= tolerance * (sizes + _typical(sizes) + floor)).all()


def _typical(sizes: Array) -> Array:
    """Rows that a mask leaves at 0 have no say, since they do not make the others' rounding any smaller."""
    return sizes.sum() / (sizes > 0).sum().clip(1)


def _same_specials(rig: Rig, got: Array, want: Array) -> Array:
    got, want = rig.widen(got), rig.widen(want)
    return (rig.xp.isfinite(got) & rig.xp.isfinite(want) | (got == want) | rig.xp.isnan(got) & rig.xp.isnan(want)).all()


def _finite(rig: Rig, x: Array) -> Array:
    return rig.xp.nan_to_num(rig.widen(x), nan=0.0, posinf=0.0, neginf=0.0)


def _row_sizes(x: Array) -> Array:
    return (x * x).mean(-1) ** 0.5
