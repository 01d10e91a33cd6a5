"""How far each element of a result may be from the oracle. docs/conformance.md derives every term.

The main term is 2 * (eps + f) times the formula taken on absolute values. Three more errors are each bounded where they
arise and then carried through that same formula: underflow, the rounding of lse, and the hardware's tanh.
"""

from collections.abc import Iterable

import numpy as np

from attnhub_conformance.call import Call
from attnhub_conformance.dtypes import FORMATS, Floats
from attnhub_conformance.oracle import Attention, row_sums, transposed

TANH_ERROR = 2.0**-11  # PTX tanh.approx.f32, relative


def _unit(call: Call) -> float:
    """The relative error of a step of the softmax. Squaring it for float64 lets no float32 step pass there."""
    return 2.0**-44 if call.dtype == "float64" else 2.0**-22


def logit_error(call: Call, parts: Iterable[Attention]) -> float:
    """f: the error of a logit, and so the relative error of a weight."""
    sums = ((np.abs(part.q) @ transposed(np.abs(part.k))).max(initial=0.0) for part in parts)
    return _unit(call) * (1 + abs(call.multiplier) * float(max(sums, default=0.0)))


def bounds(call: Call, part: Attention, f: float) -> dict[str, Floats]:
    """A bound for each element of `part.results()`. It is 0 wherever nothing visible contributes."""
    formats = FORMATS[call.dtype], FORMATS[call.result_dtype]
    relative = 2 * (max(each.eps for each in formats) + f)
    tiny = max(each.tiny for each in formats)
    q, k, v, dout, dlse = (np.abs(each) for each in (part.q, part.k, part.v, part.dout, part.dlse))
    w, scale = part.w, abs(part.scale)

    def underflow(size: Floats, gain: float = 1.0) -> Floats:
        return np.asarray(2 * np.minimum(size, gain * tiny))

    def product(size: Floats, error: Floats, other: Floats) -> Floats:
        whole = size @ other
        return np.asarray(relative * whole + error @ other + underflow(whole))

    tanh_error = TANH_ERROR if call.softcap and call.dtype in ("float16", "bfloat16") else 0.0
    s_error = tanh_error * np.abs(part.s) if tanh_error else np.zeros(())
    lse_drift = np.log1p(row_sums(w * np.expm1(s_error)))
    lse_rounding = 2 * _unit(call) * np.abs(np.where(np.isfinite(part.lse), part.lse, 0.0))
    w_error = w * np.expm1(s_error + lse_drift) + underflow(w)
    rebuilt_error = w_error + w * lse_rounding  # the backward pass rebuilds w as exp(s - lse)

    out = w @ v
    delta = row_sums(dout * out) + dlse
    delta_error = row_sums(dout * (w_error @ v + underflow(out)))
    pull = dout @ transposed(v) + delta
    slope = 1 + part.tanh**2
    dx = scale * w * pull * slope
    dx_error = scale * (rebuilt_error * pull + w * delta_error) * slope
    dx_error += scale * w * pull * part.tanh**2 * tanh_error * (2 + tanh_error)
    dx_error += underflow(dx, max(scale, 1.0))  # the scale may be applied before the cast, or after it

    sink_format = FORMATS[call.sinks.dtype if call.sinks else call.dtype]
    dsinks = part.w_sink * delta
    sink_relative = max(relative, 2 * (sink_format.eps + f)) + np.expm1(lse_drift) + lse_rounding
    return {
        "out": product(w, w_error, v),
        "lse": 2 * f + lse_rounding + lse_drift,
        "dq": product(dx, dx_error, k),
        "dk": product(transposed(dx), transposed(dx_error), q),
        "dv": product(transposed(w), transposed(rebuilt_error), dout),
        "dsinks": sink_relative * dsinks
        + part.w_sink * delta_error
        + 2 * np.minimum(dsinks, FORMATS[call.lse_dtype].tiny * delta + sink_format.tiny),
    }
