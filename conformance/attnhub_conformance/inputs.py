"""The contents of a call's arrays, already rounded to their dtypes so that backend and oracle read the same numbers."""

import numpy as np

from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Call, Normal, Ramp
from attnhub_conformance.dtypes import Floats, Stored, Values, rounded
from attnhub_conformance.grid import Grid
from attnhub_conformance.paging import pooled
from attnhub_conformance.sequences import batches, key_rows, laid_out, query_rows


def token_rows(call: Call) -> dict[str, Stored]:
    """q, k, v, dout and dlse as rows of tokens. A result that is no part of the loss has a cotangent of 0."""
    queries, keys = query_rows(call), key_rows(call)
    i, j = np.full(queries, -1), np.full(keys, -1)  # each row's index in its sequence
    for batch in batches(call):
        i[batch.q_rows], j[batch.k_rows] = np.arange(batch.q_rows.shape[1]), np.arange(batch.k_rows.shape[1])
    rows = {
        "q": np.zeros((queries, call.hq, call.d)),
        "k": np.zeros((keys, call.hk, call.d)),
        "v": np.zeros((keys, call.hk, call.value_size)),
        "dout": np.ones((queries, call.hq, call.value_size)),
        "dlse": np.ones((queries, call.hq)),
    }
    _fill(call, rows, j)
    if call.latent:
        rows["v"][:] = rows["k"][..., : call.value_size]
    rows["dout"] *= call.loss != "lse"
    rows["dlse"] *= call.has_dlse
    dtypes = {"k": call.key_dtype, "v": call.key_dtype, "dout": call.result_dtype, "dlse": call.lse_dtype}
    stored = {}
    for name, values in rows.items():
        if (name, "expanded") in call.views:
            values = np.tile(values[: len(values) // call.b], (call.b,) + (1,) * (values.ndim - 1))
        values[(j if name in ("k", "v") else i) < 0] = float(call.unused)
        dtype = dtypes.get(name, call.dtype)
        stored[name] = Stored(rounded(values, dtype), dtype)
    return stored


def _fill(call: Call, rows: dict[str, Floats], j: Values) -> None:
    recipe = call.values
    if isinstance(recipe, Normal):
        generator = np.random.default_rng(recipe.seed)
        for values in rows.values():
            generator.standard_normal(out=values)
        rows["q"] *= recipe.gain
        rows["v"] += recipe.mean
        rows["dout"] += recipe.mean
    elif isinstance(recipe, Ramp):
        rows["q"][:, :, recipe.dim] = recipe.q
        rows["k"][:, :, recipe.dim] = np.take(recipe.k, j % len(recipe.k))[:, None]
        by_key = j + 1 if recipe.v is None else np.take(recipe.v, j % len(recipe.v))
        rows["v"][:] = np.arange(1, call.hk + 1)[:, None] if recipe.by_head else by_key[:, None, None]
        if recipe.first:
            rows["k"][j == 0, :, recipe.dim], rows["v"][j == 0] = recipe.first
    else:
        rows["v"][:] = j[:, None, None] == np.arange(call.value_size)


def inputs(call: Call) -> dict[str, Stored]:
    """Every array of the call, its spec's too, in the shape that a user would pass."""
    arrays = {name: Stored(laid_out(call, name, rows), dtype) for name, (rows, dtype) in token_rows(call).items()}
    arrays |= {name: Stored(contents(array), array.dtype) for name, array in call.spec_arrays().items()}
    if call.pages:
        arrays |= pooled(call, call.pages, arrays)
    if call.bias:
        unused = np.ones(arrays["bias"].values.shape, bool)
        for grid in (Grid(call, batch) for batch in batches(call)):
            (site,) = grid.per_pair(call.bias).slopes
            unused.put(np.broadcast_to(site.places, grid.shape), False)
        arrays["bias"].values[unused] = float(call.unused)
    return arrays
