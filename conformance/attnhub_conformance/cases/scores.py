"""What changes the weights besides a mask: score functions, bias and dropout; and arrays over leading batch axes."""

import itertools

from attnhub_conformance.call import Array, Call, Dropout, Key, Noise, OneHot, View, mask, score
from attnhub_conformance.case import Case
from attnhub_conformance.cases.parts import BF16, CAUSAL, FEW, FP16, TORCH, case, packed, ragged, sinks, sweep

SQUARES = ((21, 21), (129, 129), (256, 256), (385, 385))
MINIMA = {"float16": -65504.0, "bfloat16": -3.3895313892515355e38, "float32": -3.4028234663852886e38}
SLOPES = Array((0.5, 2**-4, 0.0, 2**-8), "float32")
VIEWS: tuple[View, ...] = ("mirrored", "shifted", "padded", "stepped", "transposed")


def _bias(*shape: int, dtype: str = "float16") -> Noise:
    """It hides patches of keys, in each way that its dtype can."""
    hiding = (MINIMA[dtype],) if dtype == "float16" else (MINIMA[dtype], -1e9)
    return Noise(shape, dtype, fills=hiding, patch=shape[-1] // 5 + 1, seed=len(shape) + shape[-1])


def _pattern(spread: tuple[bool, ...]) -> Case:
    """A bias that has only the axes which `spread` marks."""

    def call(sq: int, sk: int) -> Call:
        shape = tuple(size if has else 1 for size, has in zip((3, 4, sq, sk), spread, strict=True))
        return FP16.but(b=3, group=2, bias=Noise(shape, "float16"))

    axes = "".join(itertools.compress("bhij", spread)) or "nothing"
    return sweep(f"bias.over_{axes}", call, FEW[:2], full_only=True)


def _learned(sq: int, sk: int) -> Call:
    levels, order = Noise((sk // 2,), "bfloat16"), Noise((sq,), "int32", -sk, sk)
    unused = Array((0.5, 1.25), "float32")
    return FP16.but(score=score("custom", "reads_twice", levels, Array(0.75, "float32"), order, unused), loss="both")


def _swin(side: int) -> Call:
    table = Noise((2, 2 * side - 1, 2 * side - 1), "float16")
    return FP16.but(sq=side**2, sk=side**2, b=3, d=32, score=score("custom", "swin", table, side))


def _axes(batch: tuple[int, int], sq: int, sk: int) -> Call:
    """As AlphaFold's: a pair bias for each example, and a mask for each of its rows."""
    keep = mask("array", Noise((*batch, 1, 1, sk), "bool", 0, 2, fills=(1,), patch=5))
    bias = Noise((batch[0], 1, 2, sq, sk), "bfloat16")
    return BF16.but(b=batch[0] * batch[1], batch=batch, d=32, layout="bhsd", mask=keep, bias=bias)


_FUNCTIONS = (
    *(
        sweep(
            f"custom_score.every_op_in_{dtype}",
            FP16.but(b=2, d=32, dtype=dtype, score=score("custom", "every_op", 0.7)),
            full_only=dtype != "float32",
        )
        for dtype in ("float32", "bfloat16", "float64")
    ),
    sweep(
        "custom_score.nan_at_hidden_entries",
        FP16.but(mask=CAUSAL, softcap=9.0, score=score("custom", "undefined_ahead")),
        SQUARES,
    ),
    sweep(
        "custom_score.minus_infinity_hides",
        lambda sq, sk: FP16.but(score=score("custom", "hides", 3 * sk // 4), loss="both"),
    ),
    sweep(
        "custom_score.minus_infinity_beside_sinks",
        lambda sq, sk: FP16.but(score=score("custom", "hides", sk // 2), sinks=sinks(2)),
        full_only=True,
    ),
    sweep("custom_score.ignores_the_logit", FP16.but(score=score("custom", "ignores_the_logit")), full_only=True),
    sweep(
        "custom_score.t5_table",
        BF16.but(b=2, group=2, align="end", scale=0.25, score=score("custom", "t5", Noise((32, 4)))),
    ),
    case(
        "custom_score.t5_table_when_packed",
        *(
            packed(FP16.but(score=score("custom", "t5", Noise((32, 2)))), n, spare=3)
            for n in ((5, 0, 20), (130, 3, 260))
        ),
        full_only=True,
    ),
    case("custom_score.swin_table", _swin(4), _swin(7), _swin(12)),
    sweep("custom_score.one_array_read_twice", _learned),
)

_ALIBI = (
    sweep("alibi.with_its_gradient", BF16.but(group=2, mask=CAUSAL, align="end", score=score("alibi", SLOPES))),
    sweep(
        "alibi.fixed_for_each_sequence",
        lambda sq, sk: FP16.but(
            b=2, score=score("alibi", SLOPES.but(rows=2)), q_offset=10**9 + sk // 2, kv_offset=10**9, frozen=True
        ),
        full_only=True,
    ),
    case(
        "alibi.when_packed",
        *(packed(FP16.but(group=2, score=score("alibi", SLOPES)), n, spare=3) for n in ((5, 0, 20), (130, 3, 260))),
        full_only=True,
    ),
)

_BIAS = (
    sweep("bias.whole_with_lengths", lambda sq, sk: ragged(FP16.but(hk=1, group=2, bias=_bias(4, 2, sq, sk)), sq, sk)),
    sweep(
        "bias.shared_over_the_batch",
        lambda sq, sk: BF16.but(b=5, d=32, bias=_bias(1, 2, sq, sk, dtype="bfloat16"), deterministic=True),
        scenario="repeat",
    ),
    sweep("bias.of_keys", lambda sq, sk: FP16.but(b=2, bias=_bias(2, 1, 1, sk, dtype="float32"), loss="both")),
    sweep(
        "bias.of_rank_two_in_float32_under_a_window",
        lambda sq, sk: BF16.but(
            b=2, group=2, mask=mask("window", 37, 5), align="end", softcap=20.0, bias=_bias(sq, sk, dtype="float32")
        ),
    ),
    case(
        "bias.in_views",
        *(
            FP16.but(sq=s, sk=s + 8, b=2, bias=_bias(1, 2, s, s + 8), views=(("bias", view),))
            for s in (24, 136)
            for view in VIEWS
        ),
        core=3,
        frameworks=TORCH,
    ),
    sweep("bias.fixed", lambda sq, sk: FP16.but(b=2, bias=_bias(2, 2, sq, sk), frozen=True), full_only=True),
    sweep(
        "bias.after_a_score",
        lambda sq, sk: FP16.but(group=2, align="start", score=score("alibi", SLOPES), bias=_bias(1, 4, sq, sk)),
        FEW[:2],
        scenario="pair",
        core=0,
    ),
    sweep(
        "bias.of_keys_when_deterministic",
        lambda sq, sk: FP16.but(b=2, bias=Noise((1, 2, 1, sk)), deterministic=True),
        scenario="repeat",
        full_only=True,
    ),
    *map(_pattern, itertools.product((False, True), repeat=4)),
)

_BATCH_AXES = (
    sweep("batch_axes.two", lambda sq, sk: _axes((2, 3), sq, sk), ((9, 20), (129, 127), (128, 256))),
    case("batch_axes.none", FP16.but(sq=9, sk=20, batch=())),
    sweep(
        "batch_axes.three_counted_flat",
        lambda sq, sk: FP16.but(
            b=4,
            batch=(2, 1, 2),
            kv_lengths=(sk, 3, 0, sk // 2),
            mask=mask("custom", "integer_operators") | mask("key_padding", Noise((1, 1, 2, sk), "bool", 0, 2)),
            bias=Noise((1, 1, 2, 1, sq, sk)),
            dropout=Dropout(0.2, 1),
        ),
        FEW[:2],
        full_only=True,
    ),
)

_DROPOUT = (
    sweep("dropout.both_passes", lambda sq, sk: FP16.but(b=2, group=2, dropout=Dropout(0.1 + sq % 2 / 2, sk))),
    case(
        "dropout.seeds_of_each_kind",
        *(
            FP16.but(sq=9, sk=64, b=2, group=2, dropout=Dropout(0.5, seed), values=OneHot())
            for seed in (2**64 - 3, Array(-5), Array(2**40 + 9, "int64"), 0, -(2**63), 2**31)
        ),
        core=3,
    ),
    case("dropout.jax_key", FP16.but(sq=9, sk=20, b=2, group=2, dropout=Dropout(0.5, Key(11))), frameworks=("jax",)),
    case(
        "dropout.seed_from_torchs_generator",
        FP16.but(sq=40, sk=40, dropout=Dropout(0.5), values=OneHot()),
        scenario="drawn_seed",
        frameworks=TORCH,
    ),
    sweep(
        "dropout.follows_offsets",
        lambda sq, sk: BF16.but(
            b=2,
            mask=CAUSAL,
            q_offset=Array((sk, -3)),
            kv_offset=sq // 2,
            sinks=sinks(2),
            dropout=Dropout(0.3, 2),
            loss="both",
        ),
    ),
    case(
        "dropout.when_packed",
        *(
            packed(FP16.but(align="end", dropout=Dropout(0.25, 3)), queries, keys, spare=3)
            for queries, keys in (((3, 0, 20), (9, 5, 7)), ((129, 1, 300), (200, 515, 128)))
        ),
        full_only=True,
    ),
)

CASES = (*_FUNCTIONS, *_ALIBI, *_BIAS, *_BATCH_AXES, *_DROPOUT)
