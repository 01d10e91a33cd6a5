"""Deals each sequence's keys into the pages of a pool, and fills whatever is not in use with what `unused` says."""

from collections.abc import Mapping

import numpy as np

from attnhub_conformance.call import Call, Pages
from attnhub_conformance.dtypes import Stored, Values, rounded
from attnhub_conformance.grid import Grid
from attnhub_conformance.sequences import batches
from attnhub_conformance.visibility import visible


def _in_use(call: Call, pages: Pages) -> Values:
    """For each entry of the table."""
    starts = np.arange(0, call.sk, pages.size)
    used: Values = starts < np.array(call.kv_lengths)[:, None]
    for batch in batches(call) if pages.freed else ():
        seen = visible(Grid(call, batch)).any((1, 2))
        if seen.size:
            used[batch.numbers] &= starts + pages.size > seen.argmax(1)[:, None]
    return used


def pooled(call: Call, pages: Pages, by_entry: Mapping[str, Stored]) -> dict[str, Stored]:
    """The pools and their table, from k and v as `[b, entries, page size, hk, d]`."""
    used = _in_use(call, pages)
    total = used.size + pages.spare
    shuffled = np.random.default_rng(used.sum()).permutation(total)
    numbers = shuffled[: used.sum()] if pages.numbers is None else np.array(pages.numbers)
    free = np.setdiff1d(shuffled, numbers)[:1]
    garbage = [0] if call.unused == "0" else [np.iinfo(call.index_dtype).max, *free, -1, total, -(2**31)]
    table = np.resize(np.array(garbage, call.index_dtype), used.shape)
    table[used] = numbers
    stored = {"page_table": Stored(table, call.index_dtype)}
    for name in "kv":
        values, dtype = by_entry[name]
        pool = np.full((total, *values.shape[2:]), rounded(np.array(float(call.unused)), dtype))
        pool[numbers] = values[used]
        stored[name] = Stored(pool.swapaxes(1, 2) if pages.order == "bhsd" else pool, dtype)
    return stored
