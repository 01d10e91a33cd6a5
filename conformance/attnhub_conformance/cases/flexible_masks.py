"""Masks whose tiles cannot be sorted by a closed form: functions, arrays, blocks, selections and grids."""

import math
from collections.abc import Sequence

from attnhub_conformance.call import Array, Call, Mask, Noise, mask
from attnhub_conformance.cases.parts import BF16, CAUSAL, FEW, FP16, TORCH, case, packed, ragged, sweep

SQUARES = ((40, 40), (129, 129), (256, 256), (645, 645))


def _lookups(sq: int, sk: int) -> Call:
    tokens = max(sq, sk)
    ids = Noise((2, tokens), "int64", 2**33, 2**33 + 6, fills=(2**33 - 3 * 2**32, 3), patch=9)
    heights = Noise((tokens // 2,), "float16", fills=(0.25, math.nan))
    data = (Noise((11,), "int8", -14, 14), ids, Noise((2, 5), "bool", 0, 2), heights, Array(0.25, "float32"))
    return FP16.but(b=2, mask=mask("custom", "lookups", *data))


def _keywords(call: Call) -> Call:
    return call.but(mask=mask("custom", "keywords", Noise((max(call.sq, call.sk),), "int32", 0, 3)))


def _patches(*shape: int, patch: int = 130) -> Mask:
    """Some tiles are empty, some full and some mixed."""
    return mask("array", Noise(shape, "bool", 0, 2, fills=(0, 1), patch=min(patch, shape[-1] // 4 + 1)))


def _blocks(call: Call, sq: int, sk: int, size: tuple[int, int], *leading: int) -> Call:
    keep = Noise((*leading, -(-sq // size[0]), -(-sk // size[1])), "bool", 0, 2, seed=sq)
    return call.but(sq=sq, sk=sk, mask=mask("blocks", keep, size))


def _selected(call: Call, count: int, block: int, dtype: str = "int32") -> Call:
    """The lists hold repeats, -1, and blocks past the last key."""
    batch = () if call.layout == "packed" else (call.b,)
    indices = Noise((*batch, call.hk, call.sq, count), dtype, -1, call.sk // block + 2)
    keep = mask("selected", indices, block)
    return call.but(mask=call.mask & keep if call.mask else keep)


def _near(call: Call, grid: Sequence[int], radius: tuple[int, ...] | int) -> Call:
    keep, tokens = mask("neighborhood", tuple(grid), radius), math.prod(grid)
    return call.but(sq=tokens, sk=tokens, mask=call.mask & keep if call.mask else keep)


_CUSTOM = (
    sweep("custom_mask.integer_operators", FP16.but(b=2, mask=mask("custom", "integer_operators"))),
    sweep("custom_mask.lookups", _lookups),
    sweep(
        "custom_mask.keywords",
        lambda sq, sk: _keywords(ragged(FP16.but(sq=sq, sk=sk, hk=1, q_offset=sk // 2, kv_offset=3), sq, sk)),
        full_only=True,
    ),
    case(
        "custom_mask.keywords_when_packed",
        *(
            _keywords(packed(FP16.but(align="end"), queries, keys, spare=3))
            for queries, keys in (((3, 0, 20, 9), (30, 5, 7, 0)), ((129, 1, 300, 17), (200, 515, 128, 17)))
        ),
    ),
    case(
        "custom_mask.keywords_when_dense",
        *(_keywords(ragged(FP16.but(sq=sq, sk=sk, hk=1, align="end"), sq, sk)) for sq, sk in FEW),
        core=0,
    ),
    sweep(
        "custom_mask.per_head_with_huge_constants",
        lambda sq, sk: BF16.but(
            b=2,
            group=2,
            mask=mask("custom", "window_per_head", Array((1, sk // 2, 0, 2**31 - 1, 17, 3, sk, 130), rows=2)),
        ),
        SQUARES,
    ),
    case(
        "custom_mask.keys_per_grouped_head",
        *(
            FP16.but(sq=sq, sk=sk, b=2, hk=2, group=group, mask=mask("custom", "keys_per_head", Array(starts, rows=2)))
            for sq, sk, group in ((20, 70, 2), (150, 600, 2), (150, 600, 3))
            for starts in [tuple(sk * (7 * n % 12) // 11 for n in range(4 * group))]
        ),
        full_only=True,
    ),
)

_DILATED = (
    sweep(
        "dilated.power_of_two",
        lambda sq, sk: FP16.but(mask=mask("custom", "dilated", sk // 2, 2), align="end"),
        (*FEW, (515, 515)),
    ),
    sweep(
        "dilated.any_step",
        lambda sq, sk: BF16.but(group=2, mask=mask("custom", "dilated_both_ways", sk // 3, 3 + sq % 2 * 4)),
        (*SQUARES, (5, 300), (384, 384)),
    ),
    sweep(
        "dilated.whole_residues",
        lambda sq, sk: FP16.but(b=2, mask=mask("custom", "dilated", 255, 4)),
        ((48, 48), (130, 130), (1024, 1024)),
        core=0,
    ),
    sweep(
        "dilated.with_lengths_and_offsets",
        lambda sq, sk: ragged(
            FP16.but(hk=1, mask=mask("custom", "dilated", 200, 8), q_offset=Array((5, -3, 0, 64)), kv_offset=2), sq, sk
        ),
        full_only=True,
    ),
    case(
        "dilated.when_packed",
        *(packed(FP16.but(mask=mask("custom", "dilated", 99, 4)), n, spare=2) for n in ((5, 0, 30), (301, 2, 130))),
        full_only=True,
    ),
)

_ARRAYS = (
    sweep("array.for_each_sequence_and_head", lambda sq, sk: FP16.but(b=2, mask=_patches(2, 2, sq, sk))),
    sweep("array.of_rank_two", lambda sq, sk: FP16.but(b=2, mask=_patches(sq, sk)), core=0),
    sweep(
        "array.mirrored_in_memory",
        lambda sq, sk: FP16.but(mask=_patches(sq, sk), views=(("mask.0", "mirrored"),)),
        frameworks=TORCH,
        full_only=True,
    ),
    sweep("array.of_keys", lambda sq, sk: FP16.but(b=2, group=2, mask=_patches(2, 1, 1, sk)), full_only=True),
    sweep("array.of_queries", lambda sq, sk: FP16.but(mask=~_patches(1, 2, sq, 1)), full_only=True),
    case(
        "blocks.of_key_heads_smaller_and_larger_than_tiles",
        *(
            _blocks(BF16.but(b=2, group=2), sq, sk, size, 2, 2)
            for sq, sk, size in (
                (21, 70, (5, 12)),
                (129, 127, (3, 7)),
                (2, 2050, (3, 300)),
                (700, 645, (200, 150)),
                (260, 385, (48, 96)),
            )
        ),
    ),
    case(
        "blocks.of_whole_tiles",
        *(_blocks(FP16.but(b=2), sq, sk, (128, 128), 1, 2) for sq, sk in ((130, 129), (512, 512), (645, 390))),
        core=0,
    ),
    case("blocks.of_rank_two", *(_blocks(FP16, *shape, (16, 1)) for shape in FEW), full_only=True),
    case("blocks.of_query_heads", *(_blocks(FP16.but(group=3), *s, (1, 32), 1, 6) for s in FEW), full_only=True),
)

_SELECTED = (
    case(
        "selected.causal_in_groups_of_16",
        *(
            _selected(BF16.but(sq=sq, sk=sk, group=16, mask=CAUSAL, align="end"), 4, 64)
            for sq, sk in ((3, 200), (1, 2050), (130, 130), (67, 645))
        ),
    ),
    case(
        "selected.odd_group_and_block",
        *(_selected(FP16.but(sq=sq, sk=sk, b=2, group=3), 3, 24, "int64") for sq, sk in ((5, 70), *FEW[1:])),
    ),
    *(
        case(
            f"selected.group_of_{group}_blocks_of_{block}",
            *(_selected(FP16.but(sq=sq, sk=sk, group=group), count, block) for sq, sk in ((9, 70), (70, 515))),
            full_only=True,
        )
        for group, count, block in ((1, 16, 16), (4, 1, 256), (40, 5, 1))
    ),
    case(
        "selected.with_lengths",
        *(_selected(ragged(FP16.but(sq=sq, sk=sk, hk=1, group=4), sq, sk), 3, 32) for sq, sk in FEW[:2]),
        full_only=True,
    ),
    case(
        "selected.when_packed",
        *(_selected(packed(FP16.but(group=4, mask=CAUSAL), n, spare=2), 4, 16) for n in ((5, 0, 20), (70, 3, 130))),
        full_only=True,
    ),
)

_GRIDS = (
    case(
        "neighborhood.on_an_image",
        *(
            _near(FP16.but(b=2), grid, radius)
            for grid, radius in (
                ((7, 9), (1, 2)),
                ((16, 16), (0, 0)),
                ((32, 32), (3, 3)),
                ((1, 130), (2, 5)),
                ((67, 2), (9, 0)),
                ((11, 13), (40, 2**31)),
                ((23, 37), (6, 4)),
            )
        ),
    ),
    case(
        "neighborhood.on_a_video_with_grouped_heads",
        *(
            _near(BF16.but(hk=1, group=3), grid, radius)
            for grid, radius in (((3, 4, 5), (1, 0, 2)), ((4, 8, 8), (9, 1, 0)), ((5, 11, 13), (1, 2, 3)))
        ),
    ),
    case(
        "neighborhood.causal_with_lengths",
        *(
            _near(FP16.but(b=3, hk=1, mask=CAUSAL, lengths=(rows * 19, rows * 7, 0)), (rows, 19), (2, 3))
            for rows in (3, 21)
        ),
    ),
    case("neighborhood.on_a_line", *(_near(FP16, (n,), r) for n, r in ((40, 3), (300, 0), (300, 70))), full_only=True),
    sweep(
        "neighborhood.off_the_grid",
        lambda sq, sk: FP16.but(mask=mask("neighborhood", (sk // 7, 6), 2) | mask("prefix", 2), align="end"),
        full_only=True,
    ),
)

CASES = (*_CUSTOM, *_DILATED, *_ARRAYS, *_SELECTED, *_GRIDS)
