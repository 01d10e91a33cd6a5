"""Faults that users of attention libraries have reported, each at the smallest input that shows it.

Each call comes with its result, worked out apart from the oracle, to which the oracle itself is held. dq and dk are 0
on most of these inputs, so every call is made again on random ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnhub_conformance.call import Array, Call, Mask, Normal, Pages, Ramp, Scales, View, mask
from attnhub_conformance.case import Case
from attnhub_conformance.cases.parts import CAUSAL, TORCH, packed, paged, runs
from attnhub_conformance.dtypes import FP8

INF = math.inf
_FILLS = ("0", "nan", "inf")


class Known(NamedTuple):
    """`results` gives one number, or one for each row and head in storage order, read at the ramp's dim."""

    call: Call
    results: dict[str, float | Sequence[float]]


def known(call: Call, **results: float | Sequence[float]) -> Known:
    return Known(call, results)


def ramp(sq: int, sk: int | None = None, **fields: Any) -> Call:
    return Call(sq, sq if sk is None else sk, values=Ramp()).but(**fields)


def logits(*keys: float, **fields: Any) -> Call:
    return Call(1, len(keys), scale=1.0, values=Ramp(q=1.0, k=keys), **fields)


def qkv(view: View) -> tuple[tuple[str, View], ...]:
    return tuple((name, view) for name in "qkv")


def _row(name: str, *facts: Known, more: Sequence[Call] = (), **fields: Any) -> tuple[Case, tuple[Known, ...]]:
    stated = [fact.call for fact in facts]
    again = [call.but(values=Normal()) for call in stated if ("dout", "scalar") not in call.views]
    return Case(name, tuple(dict.fromkeys((*stated, *again, *more))), core=len(facts) + 1).but(**fields), facts


def _one_sink(sk: int, sink: float, **fields: Any) -> Call:
    last_only = mask("key_padding", runs([(0, sk - 1), (1, 1)], dtype="bool"))
    return ramp(1, sk, mask=last_only, sinks=Array((sink,), "float32"), **fields)


def _stride_changes(d: int) -> tuple[Call, ...]:
    plain = Call(4, 4, b=2, hk=2, d=d)
    others = plain.but(views=qkv("transposed")), plain.but(views=(("k", "expanded"), ("v", "expanded")))
    return plain, *others, plain, *reversed(others), plain


def _static_cache(sq: int, q_offset: int) -> Call:
    """Slots 0 and 1 are padding; those after the last query are unwritten, and only the causal mask hides them."""
    written = q_offset + sq
    slots = Ramp(v=(*range(1, written + 1), *[1000] * (8 - written)))
    keep = mask("key_padding", runs([(0, 2), (1, 6)], dtype="bool"))
    return Call(sq, 8, mask=CAUSAL & keep, q_offset=Array(q_offset), values=slots)


def _shows(*rows: Sequence[tuple[int, int]]) -> Mask:
    """An array mask, each row given as (value, count) pairs."""
    return mask("array", runs(*rows, dtype="bool"))


_DOCUMENTS = CAUSAL & mask("segments", runs([(0, 2), (1, 3)]))
_CACHE = ramp(1, 64, kv_lengths=(17,))
_BY_HEAD = Call(1, 2, hk=2, group=7, values=Ramp(by_head=True))
_MANY = 65536
_TWO_PAGES = paged(ramp(1), Pages(16, numbers=(2, 0)), 1, (17,))
_BEHIND = paged(ramp(1, mask=mask("window", 3, 0)), Pages(16, freed=True), 1, (33,))
_LAST_PAGE = paged(ramp(1), Pages(16), 1, (16,))
_STORED = logits(0, 4, dtype=FP8, scales=Scales(2.0, 0.125, 0.5))
_LONG = 131072


def _tail(logit: float) -> Call:
    """Key 0 has logit 0 and v = 0. The many others have this logit and v = 1."""
    values = Ramp(q=1.0, k=(logit,), v=(1,), first=(0, 0))
    return Call(1, _LONG, dtype=FP8, scale=1.0, values=values)


_LONG_SUMS = (
    known(Call(1, _LONG, dtype=FP8, scale=1.0, values=Ramp(v=(1,))), out=1, lse=11.783502),
    known(_tail(-14), out=0.098278, lse=0.103449),
    known(_tail(-8), out=0.977763, lse=3.805983),
)

_ROWS = (
    _row(
        "segments.row_with_no_key_gives_zero",
        known(
            ramp(2, mask=mask("segments", runs([(0, 1), (1, 1)]), runs([(0, 2)]))),
            out=[1.5, 0],
            lse=[0.693147, -INF],
            dv=0.5,
            dq=0,
            dk=0,
        ),
    ),
    _row(
        "segments.leading_tiles_hidden",
        known(
            ramp(2, 513, mask=mask("segments", runs([(0, 1), (2, 1)]), runs([(0, 1), (1, 511), (2, 1)]))),
            out=[1, 513],
            lse=0,
            dv=[1, *[0] * 511, 1],
        ),
        core=1,
    ),
    _row(
        "array.row_with_no_key_gives_zero",
        known(ramp(2, mask=_shows([(1, 2)], [(0, 2)])), out=[1.5, 0], lse=[0.693147, -INF], dv=0.5, dq=0, dk=0),
    ),
    _row(
        "array.leading_tiles_hidden",
        known(ramp(2, 513, mask=_shows([(1, 1), (0, 512)], [(0, 512), (1, 1)])), out=[1, 513], lse=0),
        core=1,
    ),
    _row(
        "array.misaligned_rows_of_five",
        known(ramp(4, 5, mask=_shows(*[[(1, 5)]] * 4), views=(("mask.0", "shifted"),)), out=3),
        frameworks=TORCH,
    ),
    _row(
        "bias.row_with_no_key_gives_zero",
        *(
            known(
                ramp(2, bias=runs([(0, 2)], [(low, 2)], dtype="float32")),
                out=[1.5, 0],
                lse=[0.693147, -INF],
                dv=0.5,
                dbias=[-16, 16, 0, 0],
            )
            for low in (-1e9, -1e8, -INF, -3.4028234663852886e38)
        ),
    ),
    _row(
        "bias.leading_tiles_hidden",
        known(
            ramp(2, 513, bias=runs([(0, 1), (-1e9, 512)], [(-1e9, 512), (0, 1)], dtype="float32")), out=[1, 513], lse=0
        ),
        core=1,
    ),
    _row(
        "bias.comes_after_the_softcap",
        known(logits(0, 1, softcap=1.0, bias=Array((0, 4), "float32", rows=1)), out=1.991521, lse=4.770109),
        full_only=True,
    ),
    _row(
        "causal.corner_when_lengths_differ",
        known(ramp(5, 2, mask=CAUSAL, align="end"), out=[0, 0, 0, 1, 1.5], lse=[-INF, -INF, -INF, 0, 0.693147]),
        known(ramp(2, 5, mask=CAUSAL, align="end"), out=[2.5, 3]),
        known(ramp(2, 5, mask=CAUSAL, align="start"), out=[1, 1.5]),
        known(ramp(5, 2, mask=CAUSAL, align="start"), out=[1, 1.5, 1.5, 1.5, 1.5]),
    ),
    _row(
        "window.bounds_are_inclusive",
        known(ramp(5, mask=mask("window", 2, 0)), out=[1, 1.5, 2, 3, 4], lse=[math.log(n) for n in (1, 2, 3, 3, 3)]),
        known(ramp(5, mask=mask("window", 0, 0)), out=[1, 2, 3, 4, 5], lse=0),
        known(ramp(5, mask=mask("sliding_window", 3)), out=[1, 1.5, 2, 3, 4]),
    ),
    _row(
        "window.neither_bound_is_lost",
        known(ramp(5, mask=mask("window", 0, 1)), out=[1.5, 2.5, 3.5, 4.5, 5]),
        known(ramp(5, mask=mask("window", 1, 0)), out=[1, 1.5, 2.5, 3.5, 4.5]),
        known(ramp(5, mask=mask("window", None, 1)), out=[1.5, 2, 2.5, 3, 3]),
    ),
    _row(
        "segments.nothing_leaks",
        known(ramp(5, mask=_DOCUMENTS), out=[1, 1.5, 3, 3.5, 4]),
        known(ramp(5, mask=_DOCUMENTS & mask("key_padding", runs([(1, 5)], dtype="bool"))), out=[1, 1.5, 3, 3.5, 4]),
        known(
            Call(5, 5, mask=_DOCUMENTS, values=Ramp(q=8.0, k=(900, 900, 0, 0, 0), v=(-8000, -8000, 3, 4, 5))),
            out=[-8000, -8000, 3, 3.5, 4],
        ),
    ),
    _row(
        "plain.partial_last_tile",
        known(Call(129, 129, scale=1.0, values=Ramp(q=1.0, k=(-200,))), out=65, dv=1, lse=-195.140188),
        known(ramp(129), out=65, dv=1, lse=4.859812),
        core=1,
    ),
    _row(
        "lengths.unused_slots_change_no_bit",
        *(known(_CACHE.but(unused=fill), out=9, lse=2.833213) for fill in _FILLS),
        calls=tuple(_CACHE.but(unused=fill) for fill in _FILLS),
        scenario="same_bits",
    ),
    _row(
        "packed.padding_rows_are_written",
        known(
            packed(ramp(8), (2, 3), spare=3),
            out=[1.5, 1.5, 2, 2, 2, 0, 0, 0],
            lse=[*[0.693147] * 2, *[1.098612] * 3, *[-INF] * 3],
            dq=0,
            dk=0,
            dv=[1, 1, 1, 1, 1, 0, 0, 0],
        ),
    ),
    _row(
        "strides.offset_past_2_to_the_31",
        *(known(ramp(16, b=3, views=((name, "far"),)), out=8.5, lse=2.772589) for name in ("q", "k", "v", "dout")),
        frameworks=TORCH,
        gpus=1,
    ),
    _row(
        "strides.dout_expanded_or_strided",
        known(ramp(3, hk=2, mask=CAUSAL, views=(("dout", "scalar"),)), dv=[11 / 6, 11 / 6, 5 / 6, 5 / 6, 1 / 3, 1 / 3]),
        more=[Call(3, 3, hk=2, mask=CAUSAL, views=(("dout", view),)) for view in ("transposed", "stepped")],
        core=3,
        frameworks=TORCH,
    ),
    _row("strides.change_between_calls", calls=_stride_changes(64), core=4, frameworks=TORCH),
    _row("strides.change_between_calls_at_256", calls=_stride_changes(256)[3:], core=0, frameworks=TORCH),
    _row(
        "strides.misaligned_pointer",
        known(ramp(4), out=2.5, lse=1.386294),
        known(ramp(4, views=qkv("shifted")), out=2.5, lse=1.386294),
        known(ramp(4, views=qkv("padded")), out=2.5, lse=1.386294),
        known(
            ramp(4, 5, mask=mask("key_padding", runs([(1, 5)], dtype="bool")), views=(("mask.0", "shifted"),)), out=3
        ),
        frameworks=TORCH,
    ),
    _row(
        "scale.logits_past_the_float16_range",
        known(Call(1, 2, scale=1.0, values=Ramp(q=256.0, k=(512, 511))), out=1, lse=131072, dv=[1, 0], dq=0, dk=0),
    ),
    _row(
        "softcap.does_not_overflow",
        known(logits(10000, 5000, -10000, softcap=50.0), out=1.5, lse=50.693147, dv=[0.5, 0.5, 0], dq=0, dk=0),
    ),
    _row(
        "softcap.comes_before_the_mask",
        known(
            logits(0, 1, 5, softcap=1.0, mask=mask("key_padding", runs([(1, 2), (0, 1)], dtype="bool"))),
            out=1.681700,
            lse=1.144760,
            dv=[0.318300, 0.681700, 0],
            dq=5.832206,
            dk=[-13.887053, 5.832206, 0],
        ),
    ),
    _row(
        "sinks.have_a_gradient",
        known(ramp(1, 3, sinks=Array((0.0,), "float32")), out=1.5, lse=1.386294, dv=0.25, dsinks=-24),
    ),
    # A backend splits the keys as it sees fit, so the number of keys varies in place of the number of splits.
    _row(
        "sinks.count_once_over_split_keys",
        known(_one_sink(1024, 0.0), out=512, lse=0.693147),
        known(_one_sink(128, 0.0), out=64, lse=0.693147),
        known(_one_sink(8192, 0.0, values=Ramp(v=(1024,))), out=512, lse=0.693147),
        core=1,
    ),
    _row(
        "sinks.are_not_scaled_or_capped", known(_one_sink(1024, 2.0, softcap=1.0), out=122.0638, lse=2.126928), core=1
    ),
    _row(
        "lse.is_a_natural_logarithm",
        known(logits(1, 2), out=1.731059, lse=2.313262),
        known(logits(1, 2, layout="bhsd"), out=1.731059, lse=2.313262),
        known(packed(logits(1, 2), (1,), (2,)), out=1.731059, lse=2.313262),
    ),
    _row("lse.has_a_gradient", known(logits(1, 2, loss="lse"), dq=1.731059, dk=[0.268941, 0.731059], dv=0)),
    _row(
        "heads.odd_group",
        known(_BY_HEAD.but(sq=19), out=([1] * 7 + [2] * 7) * 19, dv=3.5 * 19),
        known(_BY_HEAD, out=[1] * 7 + [2] * 7, dv=3.5),
    ),
    _row(
        "head_size.72",
        known(
            Call(1, 2, d=72, values=Ramp(q=1.0, k=(0, 8), dim=-1)),
            out=1.719667,
            lse=1.271776,
            dq=13.695009,
            dk=[-1.711876, 1.711876],
        ),
        more=[Call(512, 512, d=72)],
    ),
    *(_row(f"head_size.{d}", calls=(Call(9, 20, d=d), Call(512, 512, d=d)), core=int(d == 46)) for d in (46, 104)),
    *(
        _row(name, fact, calls=(fact.call,), core=0, gpus=1)
        for name, fact in {
            "plain.batch_over_65535": known(ramp(2, b=_MANY), out=1.5, lse=0.693147, dv=1),
            "packed.sequences_over_65535": known(packed(ramp(2), (2,) * _MANY), out=1.5, lse=0.693147, dv=1),
        }.items()
    ),
    _row(
        "key_padding.left_padding_in_a_static_cache",
        known(_static_cache(4, 0), out=[0, 0, 3, 3.5]),
        known(_static_cache(1, 4), out=4, lse=1.098612),
    ),
    *(
        _row(
            name,
            *(known(call.but(unused=fill), out=out, lse=lse) for fill in _FILLS),
            calls=tuple(call.but(unused=fill) for fill in _FILLS),
            scenario="same_bits",
        )
        for name, call, out, lse in (
            ("paged.unused_slots_pages_and_entries_change_no_bit", _TWO_PAGES, 9, 2.833213),
            ("paged.page_behind_the_window_changes_no_bit", _BEHIND, 31.5, 1.386294),
        )
    ),
    _row(
        "paged.pool_past_2_to_the_31_is_read_in_place",
        known(_LAST_PAGE, out=8.5, lse=2.772589),
        more=[_LAST_PAGE.but(values=Normal(), views=(("k", "padded"), ("v", "interleaved")))],
        scenario="large_pool",
        frameworks=TORCH,
        gpus=1,
    ),
    _row(
        "paged.sinks_count_once_over_split_keys",
        *(
            known(paged(_one_sink(n, 0.0, values=Ramp(v=(1024,))), Pages(16), 1, (n,)), out=512, lse=0.693147)
            for n in (1024, 128, 8192)
        ),
        core=1,
    ),
    _row(
        "fp8.scales_apply_in_every_layout",
        *(
            known(call, out=0.865529, lse=1.313262)
            for call in (_STORED, packed(_STORED, (1,), (2,)), paged(_STORED, Pages(16), 1, (2,)))
        ),
        core=3,
    ),
    *(
        _row(name, *_LONG_SUMS, calls=tuple(fact.call for fact in _LONG_SUMS), core=0, **fields)
        for name, fields in dict[str, Any](
            {
                "fp8.long_sums_neither_drift_nor_underflow": {},
                "fp8.long_sums_without_a_split": {"scenario": "many_queries", "gpus": 1},
            }
        ).items()
    ),
)

CASES = tuple(case for case, _ in _ROWS)
KNOWN = {f"{case.name}-{number}": fact for case, facts in _ROWS for number, fact in enumerate(facts)}
