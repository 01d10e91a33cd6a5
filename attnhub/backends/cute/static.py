"""The kernels' compile-time arguments. Lengths, batch sizes and the spec's numbers are never among them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from attnhub.backends.common.factors import Shape
from attnhub.backends.common.graphs import reads_each_entry
from attnhub.backends.cute.blocks import STRIP, Config
from attnhub.backends.cute.graphs import Graphs
from attnhub.plugin import FP8, expr

GRANULE = 32  # tokens that share an entry of the table of extremes
SURVEYED = 32 * GRANULE  # and tokens that share an entry of its second level
ROW_BLOCK = 8  # query rows, to a multiple of which the stats and the float32 dq are padded


@dataclasses.dataclass(frozen=True)
class Tile:
    """16-bit rows in shared memory, in swizzled panels of 16, 32 or 64 columns. A token has `fold` rows, one a head.

    Two of fp8's columns count as one.
    """

    rows: int
    width: int
    panel: int
    fold: int = 1
    across: int = 0  # tokens in each row of a grid, if it is part of a strip

    @property
    def tokens(self) -> int:
        return self.rows // self.fold

    @property
    def panels(self) -> int:
        return -(-self.width // self.panel)

    @property
    def row_bytes(self) -> int:
        return 2 * self.panel

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes


def panel_for(*widths: int) -> int:
    """The wider, unless it would waste memory."""
    return 64 if all(-(-width // 32) % 2 == 0 for width in widths) else 32


@dataclasses.dataclass(frozen=True)
class Static:
    """For a kernel that walks. It `makes` some of "out", "dq", "dk" and "dv"."""

    makes: tuple[str, ...]
    config: Config
    graphs: Graphs
    dtype: str
    widens: bool  # k and v are fp8, and q is not
    d: int
    d_v: int
    fold: int  # query heads in one tile
    shape: Shape  # of a product
    direct: str | None  # the results' dtype, if they go from registers to memory and not through the owned stage
    run: int = 0  # keys that one copy takes from a page
    period: int = 1  # See `dilation.py`.
    by_queries: Static | None = None  # a crew's step, as if it owned the queries and walked over the keys

    @property
    def natural(self) -> bool:
        """Levels, such as a row's max, are in natural units and not in base 2. See `softmax.py`."""
        return self.graphs.score is not None

    @property
    def forward(self) -> bool:
        return "out" in self.makes

    @property
    def always_masked(self) -> bool:
        """Or so nearly always that a branch would not pay."""
        return bool(self.config.strip) or self.config.whole or (self.config.chained and self.graphs.packed)

    @property
    def lists(self) -> bool:
        """It skips the steps that the rest of the mask hides."""
        return self.graphs.rest is not None and not self.config.finishes_dq

    @property
    def flattens(self) -> bool:
        """It looks for steps whose columns are all alike to the mask."""
        return self.lists and self.graphs.has_plateaus and self.key_block == 1

    @property
    def key_block(self) -> int:
        """Keys that share one evaluation of the mask: a warp's rows, or else so many of a step's columns."""
        shared = math.gcd(self.graphs.key_block, 64, 16 if self.graphs.own_keys else self.config.step)
        return shared if shared >= 16 else 1

    @property
    def interleaves(self) -> bool:
        """Its splits take a walk's steps in turn. With a range each, most would find nothing under such a mask."""
        return self.lists and self.graphs.own_keys and self.direct is not None

    @property
    def sums_bias(self) -> bool:
        """See `bias_gradients.py`."""
        return self.graphs.learned is not None and not self.graphs.own_keys

    @property
    def idles(self) -> bool:
        """A group sits out the steps that lie outside all of its keys' ranges."""
        config, graphs = self.config, self.graphs
        apart = config.rows > 64 and (config.chained or self.makes == ("dk", "dv"))
        return apart and (graphs.packed or graphs.start is not expr.ZERO)

    @property
    def shares_dq(self) -> bool:
        """The block owns keys, and works out their share of dq."""
        return self.graphs.own_keys and "dq" in self.makes

    @property
    def finds_stats(self) -> bool:
        """No kernel runs ahead of it."""
        return self.config.whole or self.config.stats_helper

    @property
    def adds_dq(self) -> bool:
        """To a float32 buffer, in no fixed order."""
        return self.shares_dq and not self.config.finishes_dq

    def corner(self, token: Any, slot: Any) -> list[Any]:
        """A copy's coordinates in one of the large arrays, after its column and head."""
        slots = [slot] if self.period == 1 else [slot % self.period, slot // self.period]
        return [token, *slots]

    @property
    def fp8(self) -> bool:
        return self.dtype == FP8

    @property
    def converted(self) -> tuple[Tile | None, Tile | None]:
        """fp8 k and v, where the tensor cores need them in another form. See `converters.py`."""
        step, panel = self.config.step, panel_for(self.d, self.d_v)
        if self.widens:
            return Tile(step, self.d, panel), Tile(step, self.d_v, panel)
        return None, Tile(self.d_v, step // 2, 64 if step > 64 else 32) if self.fp8 else None

    @property
    def converted_stages(self) -> int:
        return 2 if self.widens else self.config.stages

    @property
    def multiplied(self) -> list[Tile]:
        """The walked tiles, as the consumers get them."""
        return [new or old for new, old in zip(self.converted, self.walked, strict=True)]

    @property
    def packed_jobs(self) -> bool:
        return self.graphs.sequences.q_start is not expr.ZERO and self.config.jobs > 0

    @property
    def own(self) -> tuple[Tile, ...]:
        """q, or q and dout, or k and v."""
        widths = (self.d,) if self.forward else (self.d, self.d_v)
        return self._tiles(self.config.rows, widths, own=True)

    @property
    def walked(self) -> tuple[Tile, ...]:
        return self._tiles(self.config.step, (self.d, self.d_v), own=False)

    @property
    def bias(self) -> Tile:
        """A step's, with queries as rows. It follows the first walked tile, if TMA can bring it."""
        queries, keys = (self.config.rows, self.config.step)[:: -1 if self.graphs.own_keys else 1]
        return Tile(queries * (self.graphs.bias is not None), keys, panel_for(keys), self.fold)

    @property
    def results(self) -> tuple[Tile, ...]:
        """Each takes the place of one of `own` on its way out."""
        made = self.makes[self.shares_dq :]
        widths = [self.d if name in ("dq", "dk") else self.d_v for name in made]
        return self._tiles(self.config.rows, tuple(widths), own=True)

    @property
    def own_sizes(self) -> list[int]:
        staged = () if self.direct else self.results
        return [max(x.size for x in (tile, *staged[n : n + 1])) for n, tile in enumerate(self.own)]

    @property
    def stats_bytes(self) -> int:
        """A step's levels and deltas."""
        rows = self.config.step // self.config.strip * self.stats_across if self.config.strip else self.config.step
        return 8 * rows * self.graphs.own_keys

    @property
    def stats_room(self) -> int:
        """TMA writes to a multiple of 128 bytes."""
        return -(-self.stats_bytes // 128) * 128

    @property
    def stats_across(self) -> int:
        """Columns of a grid, since TMA brings the stats of whole strips."""
        return STRIP + -(-(self.config.strip - STRIP) // (2 * STRIP)) * 2 * STRIP

    @property
    def exchanged(self) -> Tile:
        """ds, with keys as rows, which the groups hand each other for dq. A crew has queries as rows."""
        if self.config.crew:
            return Tile(self.config.step, self.config.rows, math.gcd(self.config.rows, 64))
        return Tile(
            self.config.rows * self.shares_dq, self.config.step, math.gcd(self.config.step // self.dq_parts, 64)
        )

    @property
    def exchanged_bytes(self) -> int:
        """Of that, or else of the weights that a pair of groups hands over."""
        if self.config.crew:  # Its dq leaves from there too.
            return max(self.exchanged.size, 4 * self.dq_strip.size)
        return 64 * 4 * self.config.step if self.config.paired else self.exchanged.size

    @property
    def exchanged_stages(self) -> int:
        return 2 * max(self.config.crew, 1)

    @property
    def dq_bytes(self) -> int:
        """Of a `dq_strip`, which is in float32 unless it is final."""
        if self.config.helpers:
            return self.dq_strip.size
        return self.dq_strip.panel_bytes * (1 if self.config.finishes_dq else 2) * self.shares_dq

    @property
    def dq_strips(self) -> int:
        """That have a place of their own on their way out."""
        return 0 if self.config.crew else 4 if self.config.chained else 4 * self.config.groups

    @property
    def dq_strip(self) -> Tile:
        """A warp's share of a step's dq: 16 columns where the groups share the product, and otherwise 16 rows."""
        if self.config.helpers:
            return dataclasses.replace(self.walked[0], rows=16)
        return Tile(self.config.step // self.dq_parts, self.d, 16, self.fold)

    @property
    def dq_parts(self) -> int:
        """The groups share dq by 64 of its columns each where that is even. Otherwise they cut its rows in so many."""
        return 1 if self.config.helpers or -(-self.d // 64) % self.config.groups == 0 else self.config.groups

    @property
    def columns(self) -> int:
        """Of a group's scores."""
        return self.config.rows if self.config.crew else self.config.step

    @property
    def registers(self) -> int:
        """That a consumer needs. With too few, ptxas spills, or waits for each matmul and loses a third or more."""
        step, graphs = self.columns, self.graphs
        sloped = not self.forward and (self.shape == "softcap" or graphs.slope is not expr.ONE)
        loads = reads_each_entry(graphs.score) * (0.5 if graphs.bias is not None else 1)
        extra = int(step // 2 * (sloped + max(graphs.kept is not None, loads)))
        if self.fp8:
            return self.d_v // 2 + max(self.d_v, step) // 2 + step // 8 + 16 + extra
        if self.forward:
            return self.d_v // 2 + (3 * step // 4 + 28 if self.config.serial else step + 24) + extra
        if self.config.crew:
            return max(3 * step // 4 + 12 if self.config.serial else step, step // 4 + self.d // 2) + 30 + extra
        sums = self.d + self.d_v + 4 if graphs.own_keys and not self.config.paired else max(self.d, self.d_v)
        return sums // 2 + step + 30 + extra

    @property
    def shared_bytes(self) -> int:
        """With the barriers and notes: 48 bytes for each owned stage, 64 for each walked one, and 528 besides."""
        config, step = self.config, sum(tile.size for tile in (*self.walked, self.bias)) + self.stats_room
        staged = config.own_stages * (sum(self.own_sizes) + 48) + config.stages * (step + 64)
        staged += self.converted_stages * sum(tile.size + 64 for tile in self.converted if tile)
        staged += self.exchanged_stages * (self.exchanged_bytes + 24)
        return staged + self.dq_strips * self.dq_bytes + 528

    def _tiles(self, rows: int, widths: tuple[int, ...], *, own: bool) -> tuple[Tile, ...]:
        queries, across = own != self.graphs.own_keys, min(self.config.strip, STRIP) if own else self.config.strip
        halved = self.fp8 or (self.widens and not queries)
        broad = self.config.broad and not (own and self.config.chained)  # A chain has no room, and loads those once.
        panel = 64 if broad else panel_for(self.d >> halved, self.d_v >> halved)
        return tuple(Tile(rows, width >> halved, panel, self.fold if queries else 1, across) for width in widths)
