"""What happens to a product of q and k before the softmax: the scale, the softcap, the score function and the bias."""

from __future__ import annotations

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import FLOAT_DTYPES
from attnhub.spec.binding import bind
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.mask import Score
from attnhub.spec.positions import Positions


def fit_scale(scale: float, softcap: float | None, dtype: str) -> tuple[float, float | None]:
    """Numbers that give the same result, and that the softmax's floats can hold, with their quotient.

    A cap past the square root of the floats' range changes no score below 2^-12 of it, and one below the root's
    inverse leaves every score too near 0 to change a weight.
    """
    floats, exponent = ("float64", 1022) if dtype == "float64" else ("float32", 126)
    largest, root = 2.0**exponent, 2.0 ** (exponent // 2)
    if softcap is not None:
        softcap = None if softcap > root else max(softcap, 1 / root)
    if max(abs(scale), abs(scale) / (softcap or 1)) > largest:
        raise SpecError(
            f"scale is {scale}, and scores are {floats}: scale and scale / softcap must lie within 2^{exponent} of 0."
        )
    return (0.0 if abs(scale) < 1 / largest else scale), softcap


def lower_score(score: Score | None, bias: Slot | None, data: Data, at: Positions) -> Expr | None:
    result = expr.s
    match () if score is None else score.values():
        case ["alibi", slopes]:
            slope = data.load(
                slopes, *data.per_batch("alibi's slopes", slopes, FLOAT_DTYPES, {"hq": (data.sizes.hq,)}), expr.h
            )
            result -= slope * _distance(at.p, at.r, max(data.sizes.sq, data.sizes.sk))
        case ["custom", graph, *inputs]:
            result = bind("the custom score", graph, inputs, data, at)
    if bias is not None:
        added = data.per_pair("bias", bias, FLOAT_DTYPES)
        result = expr.where(added <= hiding_bias(data.arrays[bias.position].dtype), expr.HIDDEN, result + added)
    return None if score is None and bias is None else expr.within_limit("score", result)


def hiding_bias(dtype: str) -> float:
    """A bias at or below this hides its key. Models write a mask as the dtype's minimum, or as a large negative."""
    return -65504.0 if dtype == "float16" else -1e8


def _distance(p: Expr, r: Expr, tokens: int) -> Expr:
    """Converting each side apart is far cheaper than converting each entry, and as exact while j fits a mantissa."""
    if tokens > 2**23:
        return expr.apply("to_float", abs(p - r))
    shifted = p if r is expr.j else p - r.args[1]
    return abs(expr.apply("to_float", shifted) - expr.apply("to_float", expr.j))
