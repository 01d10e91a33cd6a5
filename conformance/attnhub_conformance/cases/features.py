"""Each feature on random inputs, at lengths on both sides of tile edges.

The calls of a case differ only in what a kernel takes at run time, so a case costs one set of kernels however many
lengths it tries. Its first call is small enough for an interpreter.
"""

from attnhub_conformance.call import Array, Normal, mask
from attnhub_conformance.cases.parts import (
    BF16,
    CAUSAL,
    FEW,
    FP16,
    TORCH,
    Shapes,
    case,
    packed,
    ragged,
    runs,
    sinks,
    sweep,
)

SQUARE: Shapes = tuple((n, n) for n in (67, 1, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257, 515))
OBLONG: Shapes = ((37, 70), (70, 37), (1, 129), (129, 1), (128, 255), (257, 128), (3, 4099), (2100, 5), (300, 645))
EDGES = (1, 127, 0, 128, 129, 15, 16, 17, 63, 64, 65, 257, 2, 0, 0, 3, 300)

ONE_SIGNED = Normal(gain=0.25, mean=3.0)  # The tolerance is blind to a narrow sum unless its terms agree in sign.


def _documents(s: int, dtype: str = "int32") -> Array:
    """Two rows of ids: in the first an id comes back after another, and the second has a long run."""
    a, b = s // 5, s // 2
    return runs([(4, a), (1, b - a), (4, s - b)], [(9, s - a), (2, a)], dtype=dtype)


def _holes(s: int, dtype: str = "bool") -> Array:
    """Three rows: padding on the left, a hole in the middle, and no key at all."""
    a, b = s // 3, 3 * s // 4
    return runs([(0, b), (1, s - b)], [(1, a), (0, b - a), (1, s - b)], [(0, s)], dtype=dtype)


_PLAIN = (
    sweep("plain.tile_edges", FP16.but(b=2), SQUARE + OBLONG),
    sweep("plain.whole_tiles", FP16.but(b=2, layout="bhsd"), ((128, 384),), core=0),
    sweep("plain.heads_before_tokens", FP16.but(b=2, layout="bhsd")),
    case("plain.empty_arrays", FP16.but(sq=3), FP16.but(sk=3), FP16, FP16.but(sq=3, sk=3, b=0), core=4),
    case(
        "plain.long_sums_keep_their_precision",
        *(BF16.but(sq=sq, sk=sk, values=ONE_SIGNED) for sq, sk in ((2, 1030), (4100, 9), (3, 16400))),
    ),
    sweep("plain.inference", FP16.but(loss=None)),
    sweep("causal.inference", BF16.but(group=4, d=128, mask=CAUSAL, align="end", loss=None), ((9, 40), *FEW[1:])),
    sweep("dtypes.bfloat16", BF16, core=0),
    sweep("dtypes.float32", FP16.but(dtype="float32", d=32, mask=CAUSAL, align="end")),
    sweep("dtypes.float64", FP16.but(dtype="float64", d=24, mask=CAUSAL, align="start", scale=0.3)),
    sweep("dtypes.float32_out", BF16.but(out_dtype="float32", loss="both")),
    sweep("dtypes.float16_out", FP16.but(dtype="float32", d=16, out_dtype="float16"), full_only=True),
)

_MASKS = (
    sweep("causal.tile_edges", FP16.but(mask=CAUSAL), SQUARE),
    sweep("causal.aligned_at_the_end", FP16.but(mask=CAUSAL, align="end"), OBLONG),
    sweep("causal.aligned_at_the_start", FP16.but(mask=CAUSAL, align="start"), OBLONG, core=0),
    case(
        "window.sides_around_tile_edges",
        FP16.but(sq=70, sk=70, mask=mask("window", 17, 3)),
        *(
            FP16.but(sq=390, sk=390, mask=mask("window", *sides))
            for sides in ((0, 0), (63, 64), (128, 0), (1, 129), (2**31 - 1, 2**31 - 1), (127, 256))
        ),
    ),
    sweep("window.sliding", lambda sq, sk: FP16.but(mask=mask("sliding_window", sk // 3 + 1), align="end"), OBLONG),
    sweep("window.only_left", FP16.but(mask=mask("window", 33, None)), ((40, 40), (300, 300)), core=0),
    sweep(
        "prefix.per_sequence",
        lambda sq, sk: BF16.but(b=3, hk=1, mask=CAUSAL | mask("prefix", Array((0, sk // 2, sk + 9))), align="end"),
    ),
    sweep("prefix.alone", lambda sq, sk: FP16.but(mask=mask("prefix", sk // 2)), full_only=True),
    sweep("chunks.sizes", lambda sq, sk: FP16.but(mask=mask("chunks", sk // 3 + 1), align="end"), OBLONG),
    sweep(
        "segments.in_any_order",
        lambda sq, sk: FP16.but(b=2, hk=1, mask=mask("segments", _documents(sq), _documents(sk))),
    ),
    sweep(
        "segments.causal_documents",
        lambda sq, sk: FP16.but(b=2, hk=1, mask=CAUSAL & mask("segments", _documents(sq))),
        ((70, 70), (128, 128), (645, 645)),
        core=0,
    ),
    sweep(
        "segments.one_row_of_int64_for_all",
        lambda sq, sk: BF16.but(b=2, mask=mask("segments", Array((2**32, 0, 2**33), "int64", (5, sq - 12, 7)))),
        ((20, 20), (270, 270)),
    ),
    sweep("key_padding.left_middle_and_all", lambda sq, sk: FP16.but(b=3, hk=1, mask=mask("key_padding", _holes(sk)))),
    sweep(
        "key_padding.zeros_and_ones",
        lambda sq, sk: FP16.but(b=3, hk=1, mask=mask("key_padding", _holes(sk, "int64"))),
        full_only=True,
    ),
    sweep("compressed.ratio_from_shapes", FP16.but(mask=mask("compressed")), ((70, 8), (129, 129), (2100, 131))),
    sweep(
        "compressed.overlapping_blocks",
        lambda sq, sk: FP16.but(mask=mask("compressed", 32, 16), q_offset=16 * sk - sq),
        core=0,
    ),
    case(
        "compressed.ratio_per_packed_sequence",
        packed(BF16.but(hk=1, group=4, mask=mask("compressed")), (33, 5, 20), (4, 0, 10), spare=2),
        packed(BF16.but(hk=1, group=4, mask=mask("compressed")), (520, 7, 129, 300), (16, 7, 2, 140), spare=2),
    ),
    sweep(
        "combined.window_with_attended_start",
        FP16.but(mask=CAUSAL & (mask("window", 20, None) | mask("prefix", 4)), align="end"),
        ((30, 150), (2, 2050), (520, 520)),
    ),
    sweep(
        "combined.negation",
        FP16.but(mask=~mask("window", 140, 0) & (CAUSAL | mask("chunks", 170))),
        ((40, 40), (520, 520)),
        core=0,
    ),
    sweep(
        "offsets.per_sequence",
        lambda sq, sk: FP16.but(
            b=3,
            hk=1,
            mask=mask("sliding_window", sk // 2 + 1),
            q_offset=Array((sk - sq, -7, 10**9 + 5)),
            kv_offset=Array((0, 3, 10**9)),
        ),
    ),
    sweep("offsets.integers", lambda sq, sk: FP16.but(mask=CAUSAL, q_offset=sk, kv_offset=sq + 5), core=0),
)

_LAYOUTS = (
    case(
        "lengths.serve_the_keys_too",
        FP16.but(sq=40, sk=40, b=3, hk=1, lengths=(17, 0, 40)),
        FP16.but(sq=300, sk=300, b=len(EDGES), hk=1, lengths=EDGES),
    ),
    sweep("lengths.of_queries_never_cut_other_keys", lambda sq, sk: FP16.but(b=2, lengths=(sq // 2, sq)), core=0),
    sweep("lengths.of_a_cache", lambda sq, sk: FP16.but(b=3, hk=1, kv_lengths=(sk // 2, 0, sk)), core=0),
    sweep(
        "lengths.set_the_alignment",
        lambda sq, sk: ragged(BF16.but(hk=1, layout="bhsd", mask=CAUSAL, align="end", index_dtype="int64"), sq, sk),
    ),
    case(
        "packed.tile_edges",
        packed(FP16, (3, 0, 66, 1, 17), spare=5),
        packed(FP16, (), spare=4),
        packed(FP16, (0, 0)),
        packed(FP16, (5, 9), spare=6).but(cu_seqlens=(3, 8, 17)),
        packed(FP16, EDGES, spare=130),
        core=4,
    ),
    case(
        "packed.causal_with_keys_of_their_own",
        *(
            packed(BF16.but(hk=1, group=4, mask=CAUSAL, align="end"), queries, keys, spare=3)
            for queries, keys in (
                ((3, 0, 20, 9), (40, 5, 7, 0)),
                ((1, 2, 1), (3000, 129, 1500)),
                ((1500, 700), (3, 17)),
                (EDGES, EDGES[::-1]),
            )
        ),
    ),
    case(
        "packed.short_sequences_share_tiles",
        *(packed(FP16, [n * 7 % 5 for n in range(b)], [n * 5 % 13 for n in range(b)], spare=1) for b in (14, 400)),
    ),
    case(
        "packed.lengths_leave_gaps",
        *(
            packed(FP16.but(mask=mask("sliding_window", 2 * n), index_dtype="int64"), (5 * n, n, 3 * n)).but(
                lengths=(4 * n + 1, 0, 2 * n)
            )
            for n in (6, 64)
        ),
    ),
    case(
        "packed.segments_within_sequences",
        *(
            packed(FP16.but(mask=mask("segments", Array((0, 1, 0), repeats=(n, 3 * n, 2 * n)))), (2 * n, 4 * n))
            for n in (7, 70)
        ),
    ),
)

_SCORES = (
    case("scale.any_positive", *(FP16.but(sq=20, sk=140, scale=scale) for scale in (1.0, 1e-4, 3.0))),
    case("scale.zero", *(FP16.but(sq=n, sk=n, scale=0.0, mask=CAUSAL) for n in (20, 260))),
    case("scale.negative", *(FP16.but(sq=n, sk=n, scale=-0.2, mask=CAUSAL) for n in (20, 260))),
    sweep("softcap.float16", lambda sq, sk: FP16.but(softcap=4.0 if sq % 2 else 50.0)),
    sweep("softcap.float32_has_an_exact_tanh", FP16.but(dtype="float32", d=32, softcap=30.0, scale=-0.4)),
    case("softcap.zero_means_none", FP16.but(sq=5, sk=9, softcap=0.0)),
    sweep("sinks.per_head", FP16.but(b=2, sinks=sinks(2)), ((21, 70), (3, 0), *FEW[1:]), core=2),
    sweep(
        "sinks.with_empty_and_padding_rows",
        lambda sq, sk: ragged(
            BF16.but(group=2, sinks=sinks(4, "bfloat16"), mask=mask("sliding_window", 40), align="end", loss="both"),
            sq,
            sk,
        ),
        ((9, 20), *FEW[1:]),
    ),
    case(
        "sinks.far_from_the_scores",
        FP16.but(sq=9, sk=20, hk=3, sinks=Array((200.0, -200.0, float("-inf")), "float32")),
    ),
    sweep("lse.gradient_beside_that_of_out", FP16.but(loss="both")),
    case(
        "lse.gradient_when_packed",
        *(packed(FP16.but(loss="both", sinks=sinks(2)), lengths, spare=3) for lengths in ((5, 0, 20), EDGES)),
        core=0,
    ),
)

_HEADS = (
    sweep("heads.grouped", BF16.but(group=4, d=128, mask=CAUSAL, align="end"), ((9, 40), (1, 4099), *FEW[1:])),
    sweep("heads.grouped_in_whole_tiles", BF16.but(group=4, d=128, mask=CAUSAL), ((256, 256),), core=0),
    sweep("heads.group_wider_than_a_tile", BF16.but(hk=1, group=130, d=16), ((2, 20), (1, 1030), (35, 70))),
    sweep("head_size.256", FP16.but(d=256), ((9, 40), *FEW[1:]), core=0),
    sweep("head_size.192_with_values_of_128", BF16.but(d=192, d_v=128, mask=CAUSAL, align="end"), core=0),
    sweep("head_size.values_wider_than_keys", FP16.but(d=8, d_v=40)),
    *(sweep(f"head_size.{d}", BF16.but(d=d), full_only=True) for d in (1, 3, 32, 80, 96, 160, 255)),
    sweep("head_size.256_in_float32", FP16.but(d=256, dtype="float32"), full_only=True),
)

_STRIDES = (
    case(
        "strides.of_every_kind",
        *(
            FP16.but(sq=s, sk=s, b=2, mask=CAUSAL, views=tuple(zip(("q", "k", "v", "dout"), views, strict=True)))
            for s in (19, 256)
            for views in (
                ("fused", "transposed", "stepped", "padded"),
                ("expanded", "fused", "transposed", "expanded"),
                ("stepped", "shifted", "fused", "transposed"),
            )
        ),
        core=3,
        frameworks=TORCH,
    ),
    case(
        "strides.of_the_specs_arrays",
        FP16.but(
            sq=20,
            sk=20,
            b=2,
            lengths=(20, 13),
            mask=mask("segments", _documents(20)),
            sinks=sinks(2),
            loss="both",
            views=(("lengths", "stepped"), ("mask.0", "stepped"), ("sinks", "stepped"), ("dlse", "transposed")),
        ),
        frameworks=TORCH,
    ),
    case(
        "strides.when_packed",
        packed(FP16.but(views=(("q", "fused"), ("k", "transposed"), ("v", "fused"))), (3, 40, 9), spare=2),
        frameworks=TORCH,
    ),
)

CASES = (*_PLAIN, *_MASKS, *_LAYOUTS, *_SCORES, *_HEADS, *_STRIDES)
