"""The indices and positions of a batch's scores, and arrays and functions read at them."""

import inspect
from typing import Any

import numpy as np

from attnhub_conformance.arithmetic import Ops, Table
from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Array, Call, Noise
from attnhub_conformance.functions import FUNCTIONS
from attnhub_conformance.sequences import Batch


class Grid:
    """Indices (b, h, i, j) and positions (p, r), which broadcast to `shape`: `[n, hq, queries, keys]`."""

    def __init__(self, call: Call, batch: Batch) -> None:
        self.call, self.batch = call, batch
        self.q_length, self.k_length = batch.q_rows.shape[1], batch.k_rows.shape[1]
        self.shape = (len(batch.numbers), call.hq, self.q_length, self.k_length)
        self.b, self.h = batch.numbers[:, None, None, None], np.arange(call.hq)[:, None, None]
        self.i, self.j = np.arange(self.q_length)[:, None], np.arange(self.k_length)
        self.q_offset = self.per_sequence(call.q_offset or 0)
        at_the_end = call.align == "end" or (call.pages and call.align is None and call.q_offset is None)
        self.p = self.i + (self.k_length - self.q_length if at_the_end else self.q_offset)
        self.r = self.j + self.per_sequence(call.kv_offset or 0)
        self.q_start, self.kv_start = (
            rows[:, :1].sum(1)[:, None, None, None] * packed
            for rows, packed in ((batch.q_rows, call.layout == "packed"), (batch.k_rows, call.packed_keys))
        )

    def read(self, array: Array | Noise, *trailing: Any, name: str = "") -> Any:
        """An array whose other axes are the batch's, or one for all of those. Any axis of size 1 broadcasts."""
        table = Table(name, contents(array))
        leading = table.values.ndim - len(trailing)
        return table[
            *(np.unravel_index(self.b, self.call.batch_axes) if leading > 1 else [self.b] * leading), *trailing
        ]

    def per_sequence(self, number: Array | int) -> Any:
        return self.read(number) if isinstance(number, Array) else number

    def per_query(self, array: Array) -> Any:
        return self.read(array, self.q_start + self.i)

    def per_key(self, array: Array) -> Any:
        return self.read(array, self.kv_start + self.j)

    def per_pair(self, array: Array | Noise, name: str = "") -> Any:
        return self.read(array, *(self.h, self.i, self.j)[-2 if contents(array).ndim == 2 else 0 :], name=name)

    def custom(self, ops: Ops, name: str, data: tuple[Any, ...], *score: Any) -> Any:
        """The value of one of `FUNCTIONS`. Its arrays are named as a score's are."""
        function = FUNCTIONS[name]
        offered = {"q_pos": self.p, "kv_pos": self.r, "q_start": self.q_start, "kv_start": self.kv_start}
        offered |= {"q_len": self.q_length, "kv_len": self.k_length}
        keywords = {key: offered[key] for key in inspect.signature(function).parameters if key in offered}
        arguments = (
            Table(f"score.{position}", contents(x))[()] if isinstance(x, Array | Noise) else x
            for position, x in enumerate(data, 1)
        )
        with np.errstate(all="ignore"):
            return function(ops, *score, self.b, self.h, self.i, self.j, *arguments, **keywords)
