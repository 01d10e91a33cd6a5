"""Paged caches, scales and fp8. Each new structure costs a set of kernels, so one case covers several features."""

import itertools
from collections.abc import Sequence

from attnhub_conformance.call import Array, Call, Mask, Noise, Normal, Pages, Scales, mask, score
from attnhub_conformance.case import Case, Damage
from attnhub_conformance.cases.parts import CAUSAL, FP16, TORCH, case, fall, packed, paged, sinks
from attnhub_conformance.dtypes import FP8

_DECODE = FP16.but(group=3, mask=CAUSAL)
_SERVE = _DECODE.but(layout="packed")
_ALL_FP8 = _DECODE.but(dtype=FP8)
_16 = Pages(16)
_PARENTS = (0, 0, 0, 1, 1, 2, 4)  # of a draft's tokens


def _factor(*shape: int, seed: int = 0, dtype: str = "float32") -> Noise:
    """Of either sign."""
    return Noise(shape, dtype, -2, 2, seed=seed)


def _scales(b: int, seed: int = 0) -> Scales:
    return Scales(_factor(b, 6, seed=seed), _factor(b, 2, seed=seed + 1), _factor(2, seed=seed + 2), _factor(seed=seed))


def _ancestors(token: int) -> list[bool]:
    line = {token}
    while token:
        line.add(token := _PARENTS[token])
    return [other in line for other in range(len(_PARENTS))]


def _tree_as_an_array(keys: Sequence[int]) -> Call:
    size = len(_PARENTS)
    call = paged(_DECODE, _16, size, keys)
    rows = [(n, token) for n in keys for token in range(size)]
    values = itertools.chain(*((True, *_ancestors(token), True) for _, token in rows))
    repeats = itertools.chain(*((n - size, *[1] * size, call.sk - n) for n, _ in rows))
    return call.but(mask=mask("array", Array(tuple(values), "bool", tuple(repeats), shape=(call.b, 1, size, call.sk))))


def _tree_as_a_function() -> Mask:
    rows = [_ancestors(token) for token in range(len(_PARENTS))]
    return mask("custom", "tree", Array(tuple(itertools.chain(*rows)), "bool", rows=len(rows)))


def _biased(queries: Sequence[int], keys: Sequence[int]) -> Call:
    call = paged(_DECODE.but(score=score("alibi", Noise((len(keys), 6), low=0, high=1))), Pages(48), queries, keys)
    return call.but(bias=Noise((call.b, 1, call.sq, call.sk), "float16"))


def _selected(call: Call, queries: Sequence[int] | int, keys: Sequence[int]) -> Call:
    call = paged(call, _16, queries, keys)
    batch = () if call.layout == "packed" else (call.b,)
    return call.but(mask=CAUSAL & mask("selected", Noise((*batch, 2, call.sq, 3), "int32", -1, call.sk // 32 + 1), 32))


def _compressed(queries: Sequence[int], keys: Sequence[int]) -> Call:
    """Each sequence's queries are its last, with a key for every 16 tokens."""
    offset = Array(tuple(16 * n + 20 - count for count, n in zip(queries, keys, strict=True)))
    return paged(_SERVE.but(mask=mask("compressed", 32, 16), q_offset=offset), _16, queries, keys)


def _replayed(call: Call, *steps: tuple[Sequence[int] | int, Sequence[int]]) -> tuple[Call, ...]:
    """Calls of one shape, each with lengths, a table and scales of its own."""
    calls = (paged(call.but(scales=_scales(3, n)), _16, *step, room=2100) for n, step in enumerate(steps))
    return tuple(each.but(sq=160) if each.layout == "packed" else each for each in calls)


_MIXED = ((9, 1, 0, 1, 3), (9, 70, 5, 0, 2)), ((130, 1, 1, 0, 64, 1, 5), (130, 2100, 16, 33, 700, 1, 3))
_WINDOWED = _SERVE.but(mask=mask("sliding_window", 20), softcap=3.0, sinks=sinks(6))
_LATENT = Call(0, 0, group=16, d=576, d_v=512, dtype="bfloat16", latent=True, mask=CAUSAL, scale=192**-0.5)
_ODD_POOLS = (
    (("k", "padded"), ("v", "stepped")),
    (("k", "interleaved"), ("v", "fused")),
    (("k", "transposed"), ("v", "shifted"), ("page_table", "mirrored"), ("kv_lengths", "stepped")),
)
_STEP, _BATCH = paged(_DECODE, _16, 1, (40, 600, 17)), paged(_SERVE, _16, (70, 1, 3), (90, 600, 17))

_PAGED = (
    case("paged.decode", *(paged(_DECODE, _16, 1, n) for n in ((33, 0, 1), (16, 4100, 0, 257, 15)))),
    case(
        "paged.page_sizes_and_orders",
        *(
            paged(_DECODE, pages, 1, (2 * pages.size + 1, longest, pages.size))
            for pages, longest in (
                (Pages(1), 70),
                (Pages(256, "bhsd"), 256),
                (Pages(48), 1500),
                (Pages(3, "bhsd"), 700),
            )
        ),
        core=2,
    ),
    case("paged.prefill_mixed_with_decoding", *(paged(_SERVE, _16, *lengths) for lengths in _MIXED)),
    case(
        "paged.dense_queries_with_lengths",
        *(paged(_DECODE.but(index_dtype="int64"), Pages(256, "bhsd"), *lengths) for lengths in _MIXED),
    ),
    case(
        "paged.packed_queries_cut_short_and_aligned_at_the_start",
        *(paged(_SERVE, Pages(1), q, k).but(lengths=tuple(n - n // 3 for n in q), align="start") for q, k in _MIXED),
        core=0,
    ),
    case(
        "paged.window_softcap_and_sinks",
        *(paged(_WINDOWED, Pages(3, "bhsd", freed=True), *lengths) for lengths in _MIXED),
    ),
    case(
        "paged.more_than_256_sequences",
        paged(_DECODE, _16, 1, [n * 7 % 40 for n in range(300)]),
        paged(_SERVE, _16, [(1, 0, 1, 4)[n % 4] for n in range(520)] + [40], [n * 7 % 40 for n in range(521)]),
        core=0,
    ),
    case(
        "paged.as_a_dense_cache_of_ragged_lengths",
        *(
            _DECODE.but(sq=1, sk=max(keys) + 3, b=len(keys), kv_lengths=keys, align="end")
            for keys in ((70, 0, 1), (4100, 3, 0, 600, 129))
        ),
    ),
    case("paged.alibi_and_bias", _biased((3, 1), (50, 7)), _biased((70, 1, 0), (200, 1500, 9))),
    case("paged.tree_as_an_array", *map(_tree_as_an_array, ((7, 40), (1500, 7, 130))), core=0),
    case(
        "paged.tree_as_a_function",
        *(paged(_SERVE.but(mask=_tree_as_a_function()), _16, (7, 3, 7), n) for n in ((7, 40, 20), (1500, 3, 130))),
    ),
    case("paged.selected", _selected(_SERVE, (3, 1), (70, 40)), _selected(_SERVE, *_MIXED[1])),
    case("paged.selected_when_decoding", _selected(_DECODE, 1, (2100, 0, 130)), core=0),
    case("paged.compressed", _compressed((20, 1), (2, 9)), _compressed((130, 1, 0, 1), (10, 700, 3, 0)), core=0),
    case(
        "paged.pools_with_odd_strides",
        *(paged(_DECODE.but(views=views), _16, 1, (33, 150)) for views in _ODD_POOLS),
        core=2,
        frameworks=TORCH,
    ),
    case("paged.absorbed_mla", *(paged(_LATENT, Pages(64), 2, n) for n in ((70, 2), (1100, 0, 64, 129)))),
    case("paged.head_size_1024", *(paged(_DECODE.but(d=1024), _16, 1, n) for n in ((20, 1), (600, 0, 33))), core=0),
    case(
        "paged.float32",
        paged(_SERVE.but(dtype="float32", d=40, d_v=24, scales=_scales(7)), Pages(48), *_MIXED[1]),
        core=0,
    ),
    *(
        Case(f"paged.{name}", calls, "out_of_range", damage=damage)
        for name, calls, damage in (
            ("length_past_the_table", (_STEP, _BATCH), Damage("kv_lengths", 2, 609, sequence=2)),
            ("length_negative", (_BATCH, _STEP), Damage("kv_lengths", 0, -1, sequence=0)),
            ("page_past_the_pool", (_STEP, _BATCH), Damage("page_table", (1, 37), 116, sequence=1)),
            # Causal attention hides this page from the first queries.
            ("page_negative", (_STEP, _BATCH), Damage("page_table", (0, 2), -1, sequence=0)),
        )
    ),
    *(
        Case(
            f"paged.{name}",
            (paged(_SERVE, _16, (9, 1, 2, 1, 3, 2) * n, (9, 20, 5, 1, 17, 2) * n),),
            "out_of_range",
            core=int(n == 1),
            damage=fall("cu_seqlens", at, 1, may_spoil_all=False),
        )
        for name, n, at in (("offsets_stay_low", 1, 2), ("late_offsets_stay_low", 50, 255))
    ),
    case(
        "paged.graph_replays_decoding",
        *_replayed(_DECODE.but(kv_dtype=FP8), (1, (16, 1, 5)), (1, (2100, 0, 1000)), (1, (0, 0, 0)), (1, (3, 700, 17))),
        scenario="graph",
        frameworks=TORCH,
        gpus=1,
    ),
    case(
        "paged.graph_replays_mixed_batches",
        *_replayed(
            _SERVE.but(kv_dtype=FP8),
            ((1, 1, 1), (16, 1, 5)),
            ((150, 0, 10), (300, 40, 2100)),
            ((0, 0, 0), (0, 0, 0)),
            ((1, 70, 2), (2000, 70, 0)),
        ),
        scenario="graph",
        frameworks=TORCH,
        gpus=1,
    ),
)

_SQUARES = ((21, 70), (260, 385))
_SHAPED = _DECODE.but(b=3, align="end")
_NSA = Call(0, 0, hk=2, group=3, dtype=FP8, out_dtype=FP8, mask=mask("compressed"))

_SCALES = (
    case(
        "scales.of_every_shape",
        *(
            _SHAPED.but(sq=21, sk=70, scales=scales)
            for scales in (
                _scales(3),
                Scales(_factor(2), _factor(seed=1), _factor(3, 2, dtype="bfloat16"), _factor(6, seed=2)),
                Scales(_factor(), _factor(2, seed=1, dtype="float16"), _factor(seed=2), _factor(3, 6)),
                Scales(_factor(6), -0.75, None, _factor(3, 2)),
                Scales(_factor(3, 2), None, -3.0, _factor(2)),
            )
        ),
        core=2,
    ),
    case(
        "scales.as_numbers_of_every_sign",
        *(
            _SHAPED.but(sq=21, sk=70, scales=Scales(*numbers), softcap=5.0, sinks=sinks(6))
            for numbers in (
                (-0.5, 3.0, 0.25, -6.0),
                (2.0, 0.0, -1.5, 2.0),
                (0.5, 0.5, 0.0, 2.0),
                (-2.0, -0.75, 3.0, 9.0),
            )
        ),
        core=2,
    ),
)

_FP8 = (
    case(
        "fp8.dense",
        *(_ALL_FP8.but(sq=sq, sk=sk, b=2, align="end", scales=_scales(2)) for sq, sk in _SQUARES),
    ),
    case(
        "fp8.paged_with_a_window_softcap_and_sinks",
        *(
            paged(_WINDOWED.but(dtype=FP8, d=128, scales=_scales(len(q))), Pages(16, freed=True), q, k)
            for q, k in _MIXED
        ),
    ),
    # With float32 for out, little but a quantised q is left to show.
    case(
        "fp8.cache_leaves_q_unquantised",
        *(_SHAPED.but(sq=sq, sk=sk, kv_dtype=FP8, dtype="bfloat16", out_dtype="float32") for sq, sk in _SQUARES),
    ),
    case(
        "fp8.cache_in_pages",
        paged(_DECODE.but(kv_dtype=FP8, scales=_scales(3)), _16, 1, (70, 0, 1)),
        paged(_SERVE.but(kv_dtype=FP8, scales=_scales(7)), _16, *_MIXED[1]),
    ),
    case(
        "fp8.out_saturates",
        *(
            _DECODE.but(sq=1, sk=sk, b=2, mask=None, out_dtype=FP8, values=Normal(gain=5.0), scales=Scales(out=600.0))
            for sk in (70, 4100)
        ),
    ),
    case(
        "fp8.nsa_compression_in_bhsd",
        *(_NSA.but(sq=sq, sk=sk, b=2, layout="bhsd", scales=_scales(2)) for sq, sk in ((35, 4), (1030, 64))),
    ),
    case(
        "fp8.nsa_compression_when_packed",
        packed(_NSA.but(scales=_scales(3)), (33, 5, 20), (4, 0, 10), spare=2),
        packed(_NSA.but(scales=_scales(4)), (520, 7, 129, 300), (16, 7, 2, 140), spare=2),
    ),
)

CASES = (*_PAGED, *_SCALES, *_FP8)
