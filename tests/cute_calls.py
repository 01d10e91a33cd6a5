"""Calls that between them reach every path of the CuTe kernels, with ragged edges on both sides."""

from attnhub_conformance import Array, Call, Dropout, Noise, Normal, Pages, mask, score
from attnhub_conformance.cases.parts import CAUSAL, packed, paged, ragged, runs, sinks
from attnhub_conformance.dtypes import FP8

SHARP = Normal(gain=5.0)
CALLS = {
    "ragged": ragged(Call(0, 0, group=2, mask=CAUSAL, align="end", sinks=sinks(2), loss="both"), 301, 270).but(
        sq=301, sk=270
    ),
    "odd_group": Call(333, 333, hk=2, group=6, d=128, dtype="bfloat16", mask=mask("window", 150, 3), values=SHARP),
    "few_keys": ragged(Call(0, 0, d=40, d_v=24, scale=-0.3, sinks=sinks(1), loss="both"), 2100, 49).but(sq=2100, sk=49),
    "one_tile_of_keys": Call(
        700, 77, b=2, group=4, d=120, layout="bhsd", mask=mask("key_padding", runs([(0, 9), (1, 68)], [(1, 77)]))
    ),
    "packed_with_gaps": packed(Call(0, 0, group=16, d=72, mask=CAUSAL, loss="both"), (3, 0, 150, 60), spare=9).but(
        lengths=(2, 0, 141, 60), index_dtype="int64"
    ),
    "packed": packed(
        Call(0, 0, hk=2, d=32, dtype="bfloat16", values=SHARP), (30, 1, 200, 7, 129), (9, 70, 0, 300, 64), spare=5
    ),
    "few_queries": ragged(
        Call(0, 0, hk=2, group=3, d=56, mask=mask("window", 140, 9), align="end", sinks=sinks(6), loss="both"), 150, 420
    ).but(sq=150, sk=420),
    "one_image": Call(201, 197, b=3, hk=2, d=72, dtype="bfloat16", values=SHARP),
    "short_sequences": packed(
        Call(0, 0, hk=2, group=2, sinks=sinks(4), loss="both"), (5, 0, 31, 700, 1, 128, 17, *[9] * 40, 260), spare=11
    ),
    "short_sequences_with_gaps": packed(Call(0, 0, d=40, mask=CAUSAL), (300, 40, 0, *[20] * 30), spare=3).but(
        lengths=(270, 0, 0, *[20, 7] * 15)
    ),
    "bias_in_tiles": Call(
        210,
        328,
        b=2,
        hk=2,
        group=2,
        d=32,
        bias=Noise((2, 4, 210, 328), "float16", fills=(-65504.0,), patch=30),
        frozen=True,
    ),
    "bias_under_a_window": Call(
        300,
        304,
        group=4,
        d=128,
        mask=mask("window", 101, 0),
        align="end",
        bias=Noise((300, 304), "bfloat16"),
        frozen=True,
    ),
    "learned_bias": Call(
        203,
        333,
        b=3,
        group=2,
        d=32,
        mask=mask("window", 90, 7),
        align="end",
        softcap=8.0,
        bias=Noise((1, 2, 203, 333), "float32"),
    ),
    "learned_bias_in_tiles": Call(140, 136, b=2, hk=2, dtype="bfloat16", bias=Noise((2, 1, 140, 136), "bfloat16")),
    "wide_heads": Call(200, 340, d=256, d_v=248, mask=CAUSAL, align="end", softcap=4.0, values=SHARP),
    "unequal_heads": Call(260, 260, d=192, d_v=128, dtype="bfloat16", mask=CAUSAL),
    "documents": Call(
        1300, 1300, group=3, mask=CAUSAL & mask("segments", runs([(2**32, 37), (0, 1100), (2**32, 163)], dtype="int64"))
    ),
    "documents_both_ways": Call(
        2300,
        2300,
        b=2,
        group=4,
        d=32,
        dtype="bfloat16",
        mask=mask("segments", runs([(5, 1250), (6, 301), (5, 749)], [(-(2**31), 200), (2**31 - 1, 7), (0, 2093)])),
    ),
    "listed_blocks": Call(
        333,
        500,
        b=2,
        hk=2,
        group=2,
        mask=mask("window", 301, 40) & mask("selected", Noise((2, 2, 333, 5), "int32", -1, 18), 32),
        align="end",
    ),
    "blocks_by_head": Call(
        150, 200, group=4, d=32, mask=mask("blocks", Noise((1, 4, 50, 13), "bool", 0, 2, seed=1), (3, 16))
    ),
    "mask_by_head": Call(
        400, 400, group=4, d=96, mask=mask("custom", "window_per_head", Array((3, 200, 40, 0), rows=1))
    ),
    "keys_by_head": Call(
        150,
        600,
        b=2,
        hk=2,
        group=2,
        mask=mask("custom", "keys_per_head", Array((500, 70, 0, 3, 601, 9, 300, 7), rows=2)),
    ),
    "rising_scores": Call(
        130, 900, group=2, d=128, score=score("alibi", Array((-0.4, -1.5), "float32")), align="end", frozen=True
    ),
    "slopes_from_flat_to_steep": Call(
        700,
        700,
        hk=5,
        softcap=20.0,
        score=score("alibi", Array((0.0, 0.004, 0.7, 40.0, 3e4), "float32")),
        values=SHARP,
        frozen=True,
    ),
    "every_hook": Call(
        140,
        140,
        d=32,
        score=score("custom", "every_op", 0.7),
        bias=Noise((140, 140), "float16", fills=(-65504.0,), patch=30),
        dropout=Dropout(0.25, 7),
        frozen=True,
    ),
    "dilated": ragged(
        Call(0, 0, group=2, mask=mask("custom", "dilated_both_ways", 300, 4), sinks=sinks(2), loss="both"), 600, 600
    ).but(sq=600, sk=600),
    "dilated_by_three": Call(
        591, 591, b=2, hk=2, group=2, mask=mask("custom", "dilated", 400, 3), lengths=(591, 302), loss="both"
    ),
    "left_padded": Call(
        128,
        128,
        b=2,
        hk=2,
        group=5,
        d=48,
        dtype="bfloat16",
        mask=CAUSAL & mask("key_padding", runs([(0, 97), (1, 31)], [(0, 5), (1, 123)])),
    ),
    "dilated_with_few_keys": Call(4200, 120, mask=mask("custom", "dilated_both_ways", 4100, 2), layout="bhsd"),
    "image": Call(
        693, 693, b=2, hk=2, group=2, mask=mask("neighborhood", (33, 21), (3, 6)), sinks=sinks(4), loss="both"
    ),
    "causal_image": Call(
        720,
        720,
        b=2,
        d=128,
        dtype="bfloat16",
        layout="bhsd",
        mask=mask("neighborhood", (18, 40), (12, 9)) & CAUSAL,
        score=score("alibi", Array((0.01,), "float32")),
        frozen=True,
    ),
    "short_window": Call(
        1003,
        1003,
        group=8,
        dtype="bfloat16",
        mask=mask("sliding_window", 128),
        sinks=sinks(8),
        values=SHARP,
        loss="both",
    ),
    "window_both_ways": Call(777, 777, b=3, group=3, d=40, d_v=56, mask=mask("window", 37, 70), lengths=(777, 0, 500)),
    "window_with_a_bias": Call(
        600, 600, group=2, d=128, mask=mask("window", 21, 5), bias=Noise((600, 600), "bfloat16"), frozen=True
    ),
    "small_pages": paged(
        Call(0, 0, hk=2, group=3, mask=mask("sliding_window", 700), sinks=sinks(6), loss=None),
        Pages(8),
        (150, 0, 1, 3),
        (900, 5, 2000, 3),
    ),
    "one_long_cache": Call(2, 5000, group=4, d=136, mask=CAUSAL, align="end", loss=None),
    "fp8": Call(300, 700, group=2, d=128, dtype=FP8, mask=CAUSAL, align="end", sinks=sinks(2), values=SHARP, loss=None),
    "fp8_in_pages": paged(
        Call(0, 0, d=48, d_v=80, dtype=FP8, out_dtype=FP8, softcap=9.0, loss=None), Pages(16), 1, (1500, 1, 33)
    ),
    "fp8_cache": Call(200, 500, group=2, d=80, d_v=128, kv_dtype=FP8, mask=CAUSAL, align="end", loss=None),
    "fp8_cache_in_pages": paged(
        Call(0, 0, group=4, d=128, dtype="bfloat16", kv_dtype=FP8, mask=CAUSAL, loss=None),
        Pages(16),
        (70, 1, 0),
        (900, 33, 5),
    ),
    "float32_out": Call(130, 300, d=8, out_dtype="float32", loss=None),
    "float64_out": Call(130, 300, d=136, out_dtype="float64", loss=None),
}
