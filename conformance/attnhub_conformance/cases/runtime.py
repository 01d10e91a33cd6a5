"""How a call behaves in its surroundings: repeats, other backends, bad arguments, autocast, streams and graphs."""

import math

from attnhub_conformance.call import Array, Call, Normal, Ramp
from attnhub_conformance.case import Case, Damage
from attnhub_conformance.cases.parts import CAUSAL, TORCH, fall, packed, sinks

_SMALL = Call(20, 20, b=2, hk=2, mask=CAUSAL)
_WHOLE_TILES = _SMALL.but(sq=256, sk=256)  # some backward passes take no other lengths
_RAMP = Call(4, 4, values=Ramp())
_TWO_SINKS = Call(1, 3, b=2, values=Ramp(), sinks=Array((0.0,), "float32"))
_CACHE = Call(1, 1024, values=Ramp())
_GROWING = tuple(
    Call(n, n, hk=2, values=Ramp(), views=views)
    for views in ((), tuple((name, "transposed") for name in "qkv"))
    for n in (128, 196, 257)
)
_FIXED = Call(20, 20, group=4, dtype="bfloat16", deterministic=True)
_RAGGED = Call(20, 20, b=3, lengths=(20, 9, 17))
_KEYS = Call(3, 600, b=3, kv_lengths=(600, 30, 129))
_PACKED = packed(Call(0, 0, hk=2), (5, 20, 9), (30, 7, 12))
_SPARE = packed(Call(0, 0, hk=2), (5, 20, 9), (30, 7, 12), spare=3)  # whose spare rows stay padding
_SIX = packed(Call(0, 0, hk=2), (20, 3, 2, 4, 9, 5), (30, 7, 1, 2, 12, 4), spare=3)
_THOUSANDS = packed(Call(0, 0, hk=2), (1, 2, 3) * 700, (3, 1, 2) * 700, spare=3)

_DETERMINISTIC = (
    Case("deterministic.ungrouped", tuple(Call(s, s, deterministic=True) for s in (20, 512)), "repeat"),
    Case("deterministic.same_bits_on_every_run", (_FIXED, _FIXED.but(sq=1024, sk=1024)), "repeat"),
    Case(
        "deterministic.over_split_keys_and_queries",
        tuple(_FIXED.but(sq=sq, sk=sk, sinks=sinks(4)) for sq, sk in ((2, 4100), (2100, 9))),
        "repeat",
        core=0,
    ),
)

_PAIRS = (
    Case("pairing.causal", (_SMALL, _SMALL.but(sq=260, sk=260), _WHOLE_TILES), "pair"),
    Case("pairing.empty_rows", (_SMALL.but(sq=30, align="end"),), "pair", core=0),
    Case(
        "pairing.packed_with_sinks",
        (packed(Call(0, 0, hk=2, sinks=sinks(2), loss="both"), (5, 0, 20), spare=3),),
        "pair",
    ),
)

_BAD_INPUT = (
    Case("bad_input.heads_that_do_not_divide", (Call(1, 2, hk=2),), "odd_heads"),
    Case("bad_input.mixed_dtypes", (_RAMP.but(dtype="bfloat16"),), "mixed_dtypes"),
    *(
        Case(f"bad_input.{name}", (call,), "out_of_range", damage=damage)
        for name, call, damage in (
            ("length_too_long", _RAGGED, Damage("lengths", 1, 21, sequence=1)),
            ("length_negative", _RAGGED, Damage("lengths", 0, -1, sequence=0)),
            ("key_length_far_too_long", _KEYS, Damage("kv_lengths", 2, 2**31 - 1, sequence=2)),
            ("offset_past_the_end", _PACKED, Damage("cu_seqlens", 3, 2**30, sequence=2)),
            ("key_offset_negative", _PACKED, Damage("cu_seqlens_k", 0, -(2**30), sequence=0)),
            ("key_offset_falling", _SPARE, Damage("cu_seqlens_k", 3, 11, sequence=2)),
        )
    ),
    *(
        Case(f"bad_input.{name}", (call,), "out_of_range", core, damage=fall(array, at, 5, may_spoil_all=True))
        for name, call, core, array, at in (
            ("offsets_stay_low", _SIX, 1, "cu_seqlens", 2),
            ("key_offsets_stay_low", _SIX, 1, "cu_seqlens_k", 2),
            ("late_offsets_stay_low", _THOUSANDS, 0, "cu_seqlens", 2048),
            ("late_key_offsets_stay_low", _THOUSANDS, 0, "cu_seqlens_k", 1025),
        )
    ),
    *(
        Case(
            f"bad_input.nan_in_one_sequences_{name}",
            (Call(5, 7, b=3),),
            "isolated",
            damage=Damage(name, 1, math.nan, 1),
        )
        for name in ("q", "k", "v", "dout")
    ),
)

_SURROUNDINGS = (
    Case(
        "runtime.autocast", (_RAMP.but(dtype="bfloat16"), Call(20, 20, dtype="bfloat16")), "autocast", frameworks=TORCH
    ),
    Case("runtime.without_jit", (_SMALL,), "eager", frameworks=("jax",)),
    Case("runtime.spec_as_an_argument_of_jit", (_RAGGED,), "spec_argument", frameworks=("jax",)),
    Case("runtime.vmap", (_RAMP, _RAGGED, _WHOLE_TILES), "vmap", core=0),
    Case("runtime.vmap_with_sinks_and_lengths", (_RAGGED.but(sinks=sinks(1)),), "vmap", core=0, frameworks=("jax",)),
    Case("runtime.vmap_of_packed_sequences", (_PACKED.but(lengths=(5, 17, 9)),), "vmap", core=0, frameworks=("jax",)),
    Case("runtime.compile", _GROWING, "compiled", core=0, frameworks=TORCH),
    Case("runtime.checkpoint", (_SMALL, _WHOLE_TILES), "checkpointed", frameworks=TORCH),
    # Past 16 lengths, a backend with symbolic sizes binds once for several.
    Case(
        "runtime.many_cache_lengths",
        tuple(Call(1, n, b=2) for n in range(1000, 1024)),
        core=0,
        frameworks=TORCH,
    ),
    Case(
        "runtime.many_training_lengths",
        tuple(_SMALL.but(sq=n, sk=n) for n in range(233, 257)),
        core=0,
        frameworks=TORCH,
    ),
    Case("runtime.scan_and_remat", (_SMALL, _WHOLE_TILES), "scan", core=0, frameworks=("jax",)),
    Case("runtime.sharded_batch_with_a_replicated_sink", (_TWO_SINKS,), "sharded", frameworks=("jax",)),
    Case("runtime.sharded_batch", (_WHOLE_TILES,), "sharded", core=0, frameworks=("jax",)),
    Case("runtime.side_stream", (_RAMP, _KEYS, _WHOLE_TILES), "side_stream", frameworks=TORCH, gpus=1),
    Case("runtime.other_device", (_RAMP,), "other_device", frameworks=TORCH, gpus=2),
    *(
        Case(f"runtime.graph_replays_{name}", calls, "graph", core=len(calls), frameworks=TORCH, gpus=1)
        for name, calls in {
            "new_values": (_RAMP, _RAMP.but(values=Ramp(v=(2, 4, 6, 8))), _RAMP.but(values=Normal())),
            "whole_tiles": (_WHOLE_TILES, _WHOLE_TILES.but(values=Normal(seed=1))),
            "new_lengths": tuple(_CACHE.but(kv_lengths=(length,)) for length in (16, 1000, 0)),
            "new_offsets": tuple(
                packed(Call(0, 0, hk=2), lengths, spare=300 - sum(lengths))
                for lengths in ((9, 9, 9), (0, 299, 1), (130, 0, 5))
            ),
        }.items()
    ),
)

CASES = (*_DETERMINISTIC, *_PAIRS, *_BAD_INPUT, *_SURROUNDINGS)
