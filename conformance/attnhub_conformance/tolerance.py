"""How far each element of a result may be from the oracle. docs/conformance.md derives every term.

The main term is 2 * (eps + f) times the formula taken on absolute values. Four more errors are each bounded where they
arise and then carried through that same formula: underflow, the rounding of lse, the hardware's tanh, and the score's
own arithmetic. fp8 adds three: the sums of a logit, the rounding of the weights, and that of out.
"""

from collections.abc import Hashable, Iterable

import numpy as np

from attnhub_conformance.arithmetic import UNIT, Bounded, Ops
from attnhub_conformance.call import Call
from attnhub_conformance.dtypes import FORMATS, FP8, FP8_LARGEST, Floats
from attnhub_conformance.oracle import Attention, row_sums, transposed
from attnhub_conformance.scoring import CAPPED, scored

TANH_ERROR = 2.0**-11  # PTX tanh.approx.f32, relative
FP8_SUM_ERROR = 2.0**-13  # what an addend loses in a sum of 14 bits, relative to the largest there
FP8_TILE = 512  # the most keys whose weights share one multiplier
FP8_WEIGHT = 256.0  # what that multiplier makes of the largest


def _unit(call: Call) -> float:
    """The relative error of a step of the softmax. Squaring it for float64 lets no float32 step pass there."""
    return UNIT**2 if call.dtype == "float64" else UNIT


def logit_error(call: Call, parts: Iterable[Attention]) -> float:
    """f: the error of a logit, and so the relative error of a weight."""
    sums = ((np.abs(part.q) @ transposed(np.abs(part.k))).max(initial=0.0) for part in parts)
    return _unit(call) * (1 + abs(call.multiplier) * float(max(sums, default=0.0)))


def _score_errors(
    call: Call, part: Attention, f: float, cap_error: Floats, tanh_error: float
) -> tuple[Floats, dict[Hashable, Bounded]]:
    """How far each final score may be off, beyond the 2f of the main term, and its derivatives with their errors."""
    if not (call.score or call.bias):
        return cap_error, part.slopes(part.score.slopes)
    share = _unit(call) / UNIT  # the arithmetic counts in float32's errors
    score = scored(part.grid, Bounded(part.s, (2 * f + cap_error) / share), Ops(tanh_error))
    slopes = {name: Bounded(slope.value, slope.error * share) for name, slope in part.slopes(score.slopes).items()}
    return np.maximum(np.where(part.seen, score.number.error, 0.0) * share - 2 * f, 0.0), slopes


def _fp8_weight_error(w: Floats) -> Floats:
    """What casting to e4m3 costs each weight. Wherever tiles start, a key's lies in its own block and those beside."""
    if not w.size:
        return w
    blocks = np.maximum.reduceat(w, np.arange(0, w.shape[-1], FP8_TILE), axis=-1)
    padded = np.pad(blocks, [(0, 0)] * (w.ndim - 1) + [(1, 1)])
    nearby = np.max([padded[..., :-2], blocks, padded[..., 2:]], 0)
    largest = np.maximum(nearby, 2.0**-40 * w.max(-1, keepdims=True))[..., np.arange(w.shape[-1]) // FP8_TILE]
    return np.maximum(FORMATS[FP8].eps / 2 * w, np.minimum(w, FORMATS[FP8].tiny / FP8_WEIGHT * largest))


def saturated(out: Floats, bound: Floats) -> tuple[Floats, Floats]:
    """out and its bound, once out has been clipped and rounded to e4m3."""
    low, out, high = (x.clip(-FP8_LARGEST, FP8_LARGEST) for x in (out - bound, out, out + bound))
    size = np.maximum(np.abs(low), np.abs(high))
    rounding = np.maximum(FORMATS[FP8].eps / 2 * size, np.minimum(size, FORMATS[FP8].tiny))
    return out, np.maximum(high - out, out - low) + rounding


def bounds(call: Call, part: Attention, f: float) -> dict[str, Floats]:
    """A bound for each element of `part.results()`. It is 0 wherever nothing visible contributes."""
    formats = [FORMATS[dtype] for dtype in (call.usual_result_dtype, call.result_dtype) if dtype != FP8]
    relative = 2 * (max(each.eps for each in formats) + f)
    tiny = max(each.tiny for each in formats)
    q, k, v, dout, dlse = (np.abs(each) for each in (part.q, part.k, part.v, part.dout, part.dlse))
    w, scale = part.w, abs(part.scale)

    def underflow(size: Floats, gain: float = 1.0) -> Floats:
        return np.asarray(2 * np.minimum(size, gain * tiny))

    def product(size: Floats, error: Floats, other: Floats) -> Floats:
        whole = size @ other
        return np.asarray(relative * whole + error @ other + underflow(whole))

    tanh_error = TANH_ERROR if call.dtype in (FP8, "float16", "bfloat16") else 0.0
    cap_error = tanh_error * np.abs(part.s) if call.softcap else np.zeros(())
    if call.dtype == FP8:
        cap_error = cap_error + np.sqrt(call.d) * FP8_SUM_ERROR * scale * (q @ transposed(k))
    s_error, slopes = _score_errors(call, part, f, cap_error, tanh_error)
    lse_drift = np.log1p(row_sums(w * np.expm1(s_error)))
    lse_rounding = 2 * _unit(call) * np.abs(np.where(np.isfinite(part.lse), part.lse, 0.0))
    w_error = w * np.expm1(s_error + lse_drift) + underflow(w)
    if call.dtype == FP8:
        w_error += _fp8_weight_error(w + w_error)
    dropout = part.dropout
    forward = {"out": product(w * dropout, w_error * dropout, v), "lse": 2 * f + lse_rounding + lse_drift}
    if not call.has_gradients:
        return forward

    rebuilt_error = w_error + w * lse_rounding  # the backward pass rebuilds w as exp(s - lse)
    out = w * dropout @ v
    delta = row_sums(dout * out) + dlse
    delta_error = row_sums(dout * (w_error * dropout @ v + underflow(out)))
    pull = dropout * (dout @ transposed(v)) + delta
    ds, ds_error = w * pull, rebuilt_error * pull + w * delta_error
    pulled = {name: ds * np.abs(slope.value) for name, slope in slopes.items()}
    pulled_error = {name: ds_error * np.abs(slope.value) + ds * slope.error for name, slope in slopes.items()}
    cap_slope = 1 + part.tanh**2
    dx = scale * pulled[CAPPED] * cap_slope
    dx_error = scale * pulled_error[CAPPED] * cap_slope
    dx_error += scale * pulled[CAPPED] * part.tanh**2 * tanh_error * (2 + tanh_error)
    dx_error += underflow(dx, max(scale, 1.0))  # the scale may be applied before the cast, or after it

    # Each term of an array's gradient may be held in the inputs' dtype, and their sum is cast to the array's.
    sums = part.scattered(pulled)
    learned = part.scattered({name: pulled_error[name] + underflow(size) for name, size in pulled.items()})
    for name, array in call.learned().items():
        own, size = FORMATS[array.dtype], sums[f"d{name}"]
        learned[f"d{name}"] += max(relative, 2 * (own.eps + f)) * size + 2 * np.minimum(size, own.tiny)

    sink_format = FORMATS[call.sinks.dtype if call.sinks else call.dtype]
    dsinks = part.w_sink * delta
    sink_relative = max(relative, 2 * (sink_format.eps + f)) + np.expm1(lse_drift) + lse_rounding
    return {
        **forward,
        **learned,
        "dq": product(dx, dx_error, k),
        "dk": product(transposed(dx), transposed(dx_error), q),
        "dv": product(transposed(w * dropout), transposed(rebuilt_error * dropout), dout),
        "dsinks": sink_relative * dsinks
        + part.w_sink * delta_error
        + 2 * np.minimum(dsinks, FORMATS[call.lse_dtype].tiny * delta + sink_format.tiny),
    }
