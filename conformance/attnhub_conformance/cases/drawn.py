"""Random specs from hypothesis, drawn ahead from a fixed seed so that they run, and are reported, like any other."""

import functools
import operator
from collections.abc import Callable

from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from attnhub_conformance.call import Array, Call, Dropout, Mask, Noise, Normal, Pages, Scales, mask, score
from attnhub_conformance.case import Case
from attnhub_conformance.cases.parts import CAUSAL, packed, paged, sinks
from attnhub_conformance.dtypes import FP8
from attnhub_conformance.grid import Grid
from attnhub_conformance.sequences import batches
from attnhub_conformance.visibility import visible

COUNTS = {"core": 3, "quick": 6, "full": 120}
INFERENCE_COUNTS = {"core": 1, "quick": 2, "full": 40}
SMALL = (5, 17, 1, 2, 16, 31, 33, 40)
LARGE = (129, 1, 7, 63, 64, 65, 127, 128, 200, 257, 300)


@st.composite
def _per_sequence(draw: st.DrawFn, b: int, low: int, high: int) -> Array | int:
    number = st.integers(low, high)
    return draw(number | number.map(Array) | st.tuples(*[number] * b).map(Array))


@st.composite
def _per_token(draw: st.DrawFn, call: Call, tokens: int, top: int, dtype: str) -> Array:
    rows = None if call.layout == "packed" or draw(st.booleans()) else call.b
    size = tokens * (rows or 1)
    edges = [0, *sorted(draw(st.lists(st.integers(0, size), min_size=1, max_size=5))), size]
    first = draw(st.integers(0, top))
    values = tuple((first + run) % (top + 1) for run in range(len(edges) - 1))
    return Array(values, dtype, tuple(map(operator.sub, edges[1:], edges)), rows)


@st.composite
def _flexible_masks(draw: st.DrawFn, call: Call, b: int, reach: int) -> Mask:
    size, step, seed = draw(st.integers(1, reach)), draw(st.integers(2, 5)), draw(st.integers(0, 9))
    rows, columns = -(-call.sq // size), -(-call.sk // size)
    batch = () if call.layout == "packed" else (b,)
    choices = [
        mask("custom", "dilated", size, step),
        mask("neighborhood", (size, step), (step, 1)),
        mask("selected", Noise((*batch, call.hk, call.sq, step), "int32", -1, columns, seed=seed), size),
    ]
    if batch:
        choices.append(mask("blocks", Noise((b, call.hk, rows, columns), "bool", 0, 2, seed=seed), size))
        choices.append(mask("array", Noise(draw(_broadcast(call)), "bool", 0, 2, (0, 1), size, seed)))
    return draw(st.sampled_from(choices))


def _broadcast(call: Call) -> st.SearchStrategy[tuple[int, ...]]:
    return st.tuples(*(st.sampled_from([size, 1]) for size in (call.b, call.hq, call.sq, call.sk)))


@st.composite
def _scored(draw: st.DrawFn, call: Call) -> Call:
    alibi, t5 = score("alibi", Noise((call.hq,), low=0, high=1)), score("custom", "t5", Noise((16, call.hq)))
    call = call.but(
        score=draw(st.sampled_from([None, None, alibi, t5])),
        dropout=draw(st.sampled_from([None, None, None, Dropout(0.25, 7)])),
    )
    if call.layout == "packed" or not draw(st.booleans()):
        return call
    return call.but(bias=Noise(draw(_broadcast(call)), draw(st.sampled_from([call.dtype, "float32"]))))


def _masks(call: Call, b: int) -> st.SearchStrategy[Mask]:
    reach = max(call.sq, call.sk) // (b if call.layout == "packed" else 1) + 1
    side = st.integers(0, reach) | st.none()
    leaves = st.one_of(
        st.just(CAUSAL),
        st.builds(mask, st.just("window"), side, side),
        st.builds(mask, st.sampled_from(["sliding_window", "chunks"]), st.integers(1, reach)),
        st.builds(mask, st.just("prefix"), _per_sequence(b, 1, reach)),
        st.builds(mask, st.just("segments"), *(_per_token(call, s, 2, "int32") for s in (call.sq, call.sk))),
        st.builds(mask, st.just("key_padding"), _per_token(call, call.sk, 1, "bool")),
    )
    if call.q_offset is not None:
        leaves |= st.builds(mask, st.just("compressed"), st.integers(1, 8), st.none() | st.integers(1, 8))
    leaves |= _flexible_masks(call, b, reach)
    terms = st.one_of(leaves, leaves, leaves.map(operator.invert))
    join = st.sampled_from([operator.and_, operator.or_])
    return st.builds(
        functools.reduce, join, st.lists(terms | st.builds(operator.or_, terms, terms), min_size=1, max_size=2)
    )


@st.composite
def calls(draw: st.DrawFn, lengths: tuple[int, ...]) -> Call:
    """A valid call whose sequences are about as long as `lengths`."""
    b, length = draw(st.integers(1, 3)), st.sampled_from(lengths)
    call = Call(
        draw(length),
        draw(length),
        hk=draw(st.integers(1, 2)),
        group=draw(st.sampled_from([1, 2, 3])),
        d=draw(st.sampled_from([32, 16, 40, 64])),
        d_v=draw(st.sampled_from([None, None, 24])),
        dtype=draw(st.sampled_from(["float16", "bfloat16", "float32"])),
        scale=draw(st.sampled_from([None, 0.5, -0.3])),
        softcap=draw(st.sampled_from([None, None, 2.0, 20.0])),
        values=Normal(draw(st.integers(0, 999)), gain=draw(st.sampled_from([1.0, 4.0]))),
        loss=draw(st.sampled_from(["out", "both"])),
    )
    if draw(st.booleans()):
        queries, keys = (draw(st.tuples(*[length | st.just(0)] * b)) for _ in range(2))
        call = packed(call, queries, keys, spare=draw(st.integers(1, 3)))
    else:
        call = call.but(b=b, layout=draw(st.sampled_from(["bshd", "bhsd"])))
        for name, size in (("lengths", call.sq), ("kv_lengths", call.sk)):
            cuts = draw(st.none() | st.tuples(*[st.integers(0, size)] * b))
            call = call.but(**{name: cuts and tuple(size - cut for cut in cuts)})
    if align := draw(st.sampled_from(["end", "start", None])):
        call = call.but(align=align)
    else:
        offset = _per_sequence(b, -9, max(lengths) // 2)
        call = call.but(q_offset=draw(offset), kv_offset=draw(st.none() | offset))
    call = draw(_scored(call))
    return call.but(mask=draw(_masks(call, b)), sinks=draw(st.none() | st.just(sinks(call.hq))))


@st.composite
def inference_calls(draw: st.DrawFn, lengths: tuple[int, ...]) -> Call:
    """A valid call with any of pages, scales and fp8."""
    call = draw(calls(lengths))
    b = len(call.cu_seqlens) - 1 if call.cu_seqlens else call.b
    if draw(st.sampled_from([True, True, False])):
        pages = Pages(draw(st.sampled_from([16, 1, 3, 48, 256])), draw(st.sampled_from(["bshd", "bhsd"])))
        queries, keys = (draw(st.tuples(*[st.sampled_from((*lengths, 0))] * b)) for _ in range(2))
        assume(any(queries))
        call = paged(call.but(cu_seqlens_k=None, bias=None), pages, queries, keys, room=1)
        reach = st.integers(1, max(lengths))
        masks = st.builds(mask, st.sampled_from(["sliding_window", "chunks"]), reach) | st.just(CAUSAL)
        call = call.but(mask=draw(masks if call.layout == "packed" else _masks(call, b)))

    def multiplier(heads: int) -> st.SearchStrategy[Noise | float | None]:
        shapes = st.sampled_from([(), (call.hk,), (b, heads)])
        arrays = st.builds(Noise, shapes, low=st.just(-2), high=st.just(2), seed=st.integers(0, 99))
        return arrays | st.sampled_from([0.375, -1.5, None])

    dtype, kv_dtype = draw(st.sampled_from([("bfloat16", FP8), ("float16", FP8), (FP8, None), (call.dtype, None)]))
    scales = Scales(*(draw(multiplier(heads)) for heads in (call.hq, call.hk, call.hk, call.hq)))
    out_dtype = draw(st.sampled_from([None, None, FP8, "float32"]))
    return call.but(dtype=dtype, kv_dtype=kv_dtype, scales=scales, out_dtype=out_dtype)


def _draw(number: int, strategy: Callable[[tuple[int, ...]], st.SearchStrategy[Call]], small: int) -> Call:
    """Each call has a seed of its own, since hypothesis follows an example with near copies of it."""
    drawn: list[Call] = []

    @seed(number)
    @settings(
        max_examples=2, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(strategy(SMALL if number < small else LARGE))
    def collect(call: Call) -> None:
        shown = [visible(Grid(call, batch)) for batch in batches(call)]
        assume(sum(keep.sum() for keep in shown) > 8 and not all(keep.all() for keep in shown))
        drawn.append(call)

    collect()
    return drawn[-1]


def draw_cases(tier: str) -> list[Case]:
    return [
        Case(f"random.{prefix}{number}", (_draw(number, strategy, counts["core"]),))
        for prefix, strategy, counts in (("", calls, COUNTS), ("inference_", inference_calls, INFERENCE_COUNTS))
        for number in range(counts[tier])
    ]
