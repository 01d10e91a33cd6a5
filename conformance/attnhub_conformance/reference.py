"""What a call must return: the oracle's results and their bounds, in the call's own layout."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Call
from attnhub_conformance.dtypes import FP8, Floats
from attnhub_conformance.inputs import token_rows
from attnhub_conformance.oracle import Attention
from attnhub_conformance.sequences import Batch, batches, laid_out
from attnhub_conformance.tolerance import bounds, logit_error, saturated


class Expected(NamedTuple):
    values: Floats
    bound: Floats
    dtype: str


@functools.lru_cache(maxsize=16)  # a case runs on one backend after another
def reference(call: Call) -> Mapping[str, Expected]:
    rows = token_rows(call)
    like = {"out": rows["dout"], "lse": rows["dlse"], "dq": rows["q"], "dk": rows["k"], "dv": rows["v"]}
    expected = {name: Expected(np.zeros_like(x), np.zeros_like(x), dtype) for name, (x, dtype) in like.items()}
    expected["lse"].values[:] = -np.inf
    for name, array in (({"sinks": call.sinks} if call.sinks else {}) | call.learned()).items():
        shape = contents(array).shape
        expected[f"d{name}"] = Expected(np.zeros(shape), np.zeros(shape), array.dtype)
    if not call.has_gradients:
        expected = {name: expected[name] for name in ("out", "lse")}

    parts = [(batch, Attention(call, batch, rows)) for batch in batches(call)]
    f = logit_error(call, (part for _, part in parts))
    for batch, part in parts:
        results, allowed = part.results(), bounds(call, part, f)
        for name, (values, bound, _) in expected.items():
            _scatter(call, batch, name, results[name], values)
            _scatter(call, batch, name, allowed[name], bound)
    if call.result_dtype == FP8:
        expected["out"] = Expected(*saturated(*expected["out"][:2]), FP8)
    return {
        name: Expected(laid_out(call, name, values), laid_out(call, name, bound), dtype)
        for name, (values, bound, dtype) in expected.items()
    }


def _scatter(call: Call, batch: Batch, name: str, part: Floats, rows: Floats) -> None:
    if name.removeprefix("d") in call.learned():
        rows += part
        return
    by_token = part.swapaxes(1, 2)  # [n, tokens, hq, columns]
    if name == "dsinks":
        rows += by_token.sum((0, 1, 3))
    elif name in ("dk", "dv"):
        rows[batch.k_rows] = by_token.reshape(*batch.k_rows.shape, call.hk, call.group, part.shape[-1]).sum(3)
    else:
        rows[batch.q_rows] = by_token[..., 0] if name == "lse" else by_token
