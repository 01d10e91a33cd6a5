"""The expression graph, its ranges and its tile bounds, against pictures drawn one (i, j) at a time.

The pictures use Python's unbounded integers. The graph is evaluated in wrapping 32-bit ones, as a kernel would.
"""

import dataclasses
import itertools

import numpy as np
import pytest
from graphs import RandomMask, everywhere, problem_of, seeded
from hypothesis import given, reject
from hypothesis import strategies as st

from attnhub import Dense, Packed, Spec, SpecError, masks, ops
from attnhub.plugin import expr, key_ranges, query_ranges, tile_intervals
from attnhub.spec.host import Host
from attnhub.spec.intervals import tile_span

B, H = 2, 3  # H is the last of four query heads, on two key heads
FAR = 2**30
HUGE = [FAR // 2, FAR - 9, FAR - 1, FAR, FAR + 1, 2**31 - 1, 2**40]


def build(tree):
    match tree:
        case "&", left, right:
            return build(left) & build(right)
        case "|", left, right:
            return build(left) | build(right)
        case "~", inner:
            return ~build(inner)
        case "custom", drawn:
            return drawn.mask
    return getattr(masks, tree[0])(*tree[1:])


def for_sequence(value, b):
    return int(np.broadcast_to(value, B)[b]) if isinstance(value, np.ndarray) else value


@dataclasses.dataclass
class Case:
    tree: tuple
    spec: Spec
    sq: int
    sk: int
    q_places: list  # each sequence's (start, length)
    kv_places: list

    def keeps(self, tree, b, i, j):
        (q_start, q_len), (kv_start, kv_len) = self.q_places[b], self.kv_places[b]
        q_offset = for_sequence(self.spec.q_offset, b) or 0
        p = i + (kv_len - q_len if self.spec.align == "end" else q_offset)
        r = j + (for_sequence(self.spec.kv_offset, b) or 0)
        match tree:
            case "&", left, right:
                return self.keeps(left, b, i, j) and self.keeps(right, b, i, j)
            case "|", left, right:
                return self.keeps(left, b, i, j) or self.keeps(right, b, i, j)
            case "~", inner:
                return not self.keeps(inner, b, i, j)
            case "segments", ids, kv_ids:
                return ids[(b, q_start + i)[-ids.ndim :]] == kv_ids[(b, kv_start + j)[-kv_ids.ndim :]]
            case "key_padding", keep:
                return bool(keep[(b, kv_start + j)[-keep.ndim :]])
            case "custom", drawn:
                return drawn.keeps(b, H, i, j, q_pos=p, kv_pos=r, q_len=q_len, kv_len=kv_len)
            case "array", keep:
                return np.broadcast_to(keep, (B, H + 1, self.sq, self.sk))[b, H, i, j]
            case "blocks", keep, (rows, columns):
                return (keep if keep.ndim == 2 else keep[b % len(keep), -1])[i // rows, j // columns]
            case "selected", indices, block:
                return j // block in (indices if indices.ndim == 3 else indices[b % len(indices)])[-1, q_start + i]
            case "neighborhood", grid, radius:
                on_grid = min(p, r) >= 0 and max(p, r) < np.prod(grid)
                return on_grid and all(abs(np.subtract(*(np.unravel_index(x, grid) for x in (p, r)))) <= radius)
        match tree[0], *(for_sequence(value, b) for value in tree[1:]):
            case ["causal"]:
                return r <= p
            case "window", left, right:
                return (left is None or p - left <= r) and (right is None or r <= p + right)
            case "sliding_window", size:
                return p - size < r <= p
            case "prefix", n:
                return r < n
            case "chunks", size:
                return p // size == r // size
            case "compressed", block, stride:
                block = block or q_len // kv_len
                return j * (stride or block) + block - 1 <= i + q_offset

    def picture(self, b):
        shape = self.q_places[b][1], self.kv_places[b][1]
        return np.array([self.keeps(self.tree, b, i, j) for i, j in np.ndindex(shape)], bool).reshape(shape)


def integers(values):
    """One for all sequences, or an array."""
    arrays = st.sampled_from([(), (1,), (B,)]).flatmap(
        lambda shape: st.lists(values, min_size=B, max_size=B).map(lambda drawn: np.resize(np.int64(drawn), shape))
    )
    return st.one_of(values, values, arrays)


def per_token(tokens, packed, top, dtypes):
    shapes = st.sampled_from([(tokens,)] if packed else [(tokens,), (B, tokens)])
    runs = st.lists(st.integers(0, top), min_size=1, max_size=5)
    return st.builds(
        lambda shape, run, width, dtype: np.resize(np.repeat(run, width), shape).astype(dtype),
        *(shapes, runs, st.integers(1, 4), st.sampled_from(dtypes)),
    )


def sparse_masks(random, sq, sk, packed):
    rows, columns, count = (int(n) for n in random.integers(1, 4, 3))
    lead = [(), (1, 1), (B, 2), (1, H + 1)][random.integers(4)]
    indices = random.integers(-1, 5, (2, sq, count) if packed else (random.choice([1, B]), 2, sq, count))
    yield "selected", indices, columns
    if not packed:
        yield "blocks", random.random((*lead, -(-sq // rows), -(-sk // columns))) < 0.6, (rows, columns)
        yield "array", random.random((*(lead if lead != (B, 2) else (B, 1)), random.choice([1, sq]), sk)) < 0.7


@st.composite
def cases(draw, huge, custom):
    packed = draw(st.booleans())
    places, tokens = [], []
    for _ in "qk":
        rooms = [draw(st.integers(0, 9)) for _ in range(B)] if packed else [draw(st.integers(1, 9))] * B
        lengths = [room - min(draw(st.sampled_from([0, 0, 1, 4])), room) for room in rooms]
        starts = [0, *itertools.accumulate(rooms)] if packed else [0] * B
        places.append((starts, lengths))
        tokens.append(starts[-1] + 1 if packed else rooms[0])
    (sq, sk), ((q_starts, q_lens), (kv_starts, kv_lens)) = tokens, places
    lengths = np.int32(q_lens), np.int64(kv_lens)
    layout = Packed(np.int32(q_starts), np.int32(kv_starts), *lengths) if packed else Dense("bshd", *lengths)

    far = st.builds(int.__mul__, st.sampled_from([FAR, FAR - 3, FAR - 20, FAR // 2]), st.sampled_from([1, -1]))
    offset = integers(st.integers(-6, 9) | (far if huge else st.nothing()))
    align = draw(st.sampled_from([None, None, "start", "end"]))
    offsets = {} if align else {"q_offset": draw(offset), "kv_offset": draw(st.none() | offset)}
    side, size = (
        integers(st.integers(least, 6) | (st.sampled_from(HUGE) if huge else st.nothing())) for least in (0, 1)
    )
    leaves = [
        st.just(("causal",)),
        st.tuples(st.just("window"), side | st.none(), side | st.none()),
        st.tuples(st.just("sliding_window"), size),
        st.tuples(st.just("chunks"), size),
        st.tuples(st.just("prefix"), side),
        st.tuples(st.just("segments"), *(per_token(s, packed, 2, ["int32", "uint8"]) for s in (sq, sk))),
        st.tuples(st.just("key_padding"), per_token(sk, packed, 1, ["bool", "int64", "float32"])),
    ]
    grid = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    leaves.append(st.tuples(st.just("neighborhood"), st.just(grid), st.tuples(*[st.integers(0, 2)] * len(grid))))
    leaves += map(st.just, sparse_masks(np.random.default_rng(draw(st.integers(0, 999))), sq, sk, packed))
    if sq >= sk or offsets:
        leaves.append(st.tuples(st.just("compressed"), size | st.none() if sq >= sk else size, size | st.none()))

    def tree(depth):
        op = draw(st.sampled_from(["leaf", "&", "|", "~"])) if depth else "leaf"
        return draw(st.one_of(leaves)) if op == "leaf" else (op, *(tree(depth - 1) for _ in range(1 + (op != "~"))))

    drawn = ("custom", RandomMask(draw(st.integers(0, 2**32)), huge)) if custom else tree(draw(st.integers(0, 3)))
    spec = Spec(layout=layout, mask=build(drawn), align=align, **offsets)
    return Case(drawn, spec, sq, sk, *(list(zip(*place, strict=False)) for place in places))


class Sequence(Host):
    """Evaluates expressions for one sequence of a case, and its last head."""

    def __init__(self, problem, arrays, b):
        super().__init__(problem, arrays.__getitem__, b)

    def __call__(self, roots, **variables):
        given = {name: np.int32(x) if name in "ij" else x for name, x in variables.items()}
        return super().__call__(roots, {"h": H, **given})

    def verdicts(self, mask, i, j):
        """`some` and `every` for the tile of these queries and keys."""
        intervals = tile_intervals(mask)
        terms = {"q": self(intervals.query_terms, i=i), "kv": self(intervals.key_terms, j=j)}
        extremes = {
            f"{side}_{end}{n}": pick(values)
            for side in terms
            for n, values in enumerate(terms[side])
            for end, pick in (("low", np.min), ("high", np.max))
        }
        return self([intervals.some, intervals.every], **extremes)


def sequences(case, huge):
    """Each sequence's mask, evaluator and picture. Only huge numbers may be refused, or make a sequence faulty."""
    try:
        problem = problem_of(case.spec, case.sq, case.sk, hq=H + 1, hk=2)
    except SpecError as error:
        assert huge and ("32 bits" in str(error) or "past position 2^30" in str(error))
        reject()
    for b in range(B):
        run = Sequence(problem, case.spec.arrays, b)
        assert (run.known["q_start"], run.known["q_len"]) == case.q_places[b]
        assert (run.known["kv_start"], run.known["kv_len"]) == case.kv_places[b]
        assert huge or not run.known["faulty"]
        if not run.known["faulty"]:
            try:
                picture = case.picture(b)
            except OverflowError:
                continue
            assert problem.most_keys is None or picture.sum(1).max(initial=0) <= problem.most_keys
            yield expr.TRUE if problem.mask is None else problem.mask, run, picture


def tiles(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("huge", [False, True])
@seeded(150)
@given(data=st.data())
def test_mask_and_its_ranges_equal_the_picture(huge, custom, data):
    for mask, run, picture in sequences(data.draw(cases(huge, custom)), huge):
        padded = np.pad(picture, 2)
        i, j = np.indices(padded.shape) - 2
        np.testing.assert_array_equal(np.broadcast_to(run([mask], i=i, j=j)[0], i.shape)[2:-2, 2:-2], picture)
        for (start, stop, rest), name, x, length in (
            (key_ranges(mask), "j", j, picture.shape[1]),
            (query_ranges(mask), "i", i, picture.shape[0]),
        ):
            assert name not in start.reads | stop.reads
            start, stop, rest = run([start, stop, expr.TRUE if rest is None else rest], i=i, j=j)
            assert np.all((start >= 0) & (start <= length) & (stop >= 0) & (stop <= length))
            np.testing.assert_array_equal((start <= x) & (x < stop) & rest, padded)


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("huge", [False, True])
@seeded(100)
@given(data=st.data(), tile_q=st.integers(1, 4), tile_k=st.integers(1, 4))
def test_no_tile_is_wrongly_empty_or_full(huge, custom, data, tile_q, tile_k):
    for mask, run, picture in sequences(data.draw(cases(huge, custom)), huge):
        i, j = map(np.arange, picture.shape)
        for rows, columns in itertools.product(tiles(len(i), tile_q), tiles(len(j), tile_k)):
            some, every = run.verdicts(mask, i[rows], j[columns])
            assert some or not picture[rows, columns].any()
            assert not every or picture[rows, columns].all()
            if tile_q == tile_k == 1 and not custom:
                assert some == every


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("huge", [False, True])
@seeded(60)
@given(data=st.data(), size=st.integers(1, 4))
def test_tile_span_bounds_the_ranges_of_its_rows(huge, custom, data, size):
    for mask, run, picture in sequences(data.draw(cases(huge, custom)), huge):
        for ranges, index, length, count in (
            (key_ranges(mask), expr.i, expr.q_len, picture.shape[0]),
            (query_ranges(mask), expr.j, expr.kv_len, picture.shape[1]),
        ):
            span = tile_span(ranges, index, length)
            for rows in tiles(0 if span is None else count, size):
                start, stop = run(ranges[:2], **{index.value: np.arange(count)[rows]})
                least_start, most_start, least_stop, most_stop = run(span, first=rows.start, last=rows.stop - 1)
                assert np.all((least_start <= start) & (start <= most_start))
                assert np.all((least_stop <= stop) & (stop <= most_stop))


@pytest.mark.parametrize(
    "mask",
    [
        masks.causal(),
        masks.window(3, 1),
        masks.sliding_window(4),
        masks.causal() | masks.prefix(np.int32([1, 2])),
        masks.causal() & masks.chunks(3),
        masks.compressed(),
        masks.compressed(4, 2),
        ~masks.causal(),
        masks.neighborhood(8, 2),
        masks.custom(lambda b, h, i, j: (i >= j) & (i - j < 3)),
        masks.custom(lambda b, h, i, j: abs(i - j) <= 3),
        masks.custom(lambda b, h, i, j: i // 3 == j // 3),
        masks.custom(lambda b, h, i, j: 4 * j + 3 <= i),
        masks.custom(lambda b, h, i, j, n: (j <= i) | (j < n[b]), np.int64([1, 2])),
        masks.custom(lambda b, h, i, j, cached: i + cached[b] - j < 3, np.int64([1, 2])),
    ],
    ids=repr,
)
def test_closed_form_leaves_no_rest(mask):
    lowered = problem_of(Spec(mask=mask, q_offset=2, kv_offset=1), 8, 4).mask
    assert key_ranges(lowered).rest is None
    assert query_ranges(lowered).rest is None


@pytest.mark.parametrize(
    "mask",
    [masks.window(3, 1), masks.causal() & masks.chunks(3), masks.custom(lambda b, h, i, j: abs(i - j) < 4)],
    ids=repr,
)
def test_tile_span_of_a_usual_mask_is_exact(mask):
    problem = problem_of(Spec(mask=mask, q_offset=2, kv_offset=1), 16, 16)
    run = Sequence(problem, [], 0)
    for solve, index, length in ((key_ranges, expr.i, expr.q_len), (query_ranges, expr.j, expr.kv_len)):
        ranges = solve(problem.mask)
        start, stop = run(ranges[:2], **{index.value: np.arange(6, 10)})
        assert run(tile_span(ranges, index, length), first=6, last=9) == [min(start), max(start), min(stop), max(stop)]


DOCUMENTS = np.repeat(np.int32([0, 1, 2]), [9, 15, 8])
KEPT = np.random.default_rng(0).random((16, 16)) < 0.5


@pytest.mark.parametrize(
    "mask",
    [
        masks.segments(DOCUMENTS),
        masks.key_padding(np.arange(32) >= 11),
        masks.sliding_window(9) | masks.prefix(4),
        masks.neighborhood((4, 8), (1, 3)),
        masks.blocks(KEPT, 2),
        masks.selected(np.int32([0, 5, -1]) + np.zeros((1, 1, 32, 1), np.int32), 4),
        masks.custom(lambda b, h, i, j, ids: ids[i] == ids[j], DOCUMENTS),
        masks.custom(lambda b, h, i, j, kept: kept[i // 2, j // 2], KEPT),
        masks.custom(lambda b, h, i, j: abs(i - j) <= 3 * h),
        masks.custom(lambda b, h, i, j: (i - j) % 16 == 0),
        masks.custom(lambda b, h, i, j: (i + j) % 16 < 8),
        masks.custom(lambda b, h, i, j: (i // 8 - j // 8) ** 2 + (i % 8 - j % 8) ** 2 <= 4),
        masks.custom(lambda b, h, i, j: ops.sqrt(abs(i - j) / 2) < 2.2),
    ],
    ids=repr,
)
def test_usual_masks_have_every_tile_told_exactly(mask):
    spec = Spec(mask=mask)
    problem = problem_of(spec, 32, 32, hq=H + 1)
    run, picture = Sequence(problem, spec.arrays, 0), everywhere(spec, problem, problem.mask)[0, H]
    for i, j in itertools.product(np.arange(32).reshape(-1, 4), repeat=2):
        tile = picture[np.ix_(i, j)]
        assert run.verdicts(problem.mask, i, j) == [tile.any(), tile.all()]


def test_bounds_that_overflow_decide_nothing():
    x = np.int32([0, 40000, 30000, 30000])
    spec = Spec(mask=masks.custom(lambda b, h, i, j, x: (x[i] - x[j]) ** 2 + (x[i ^ 1] - x[j]) ** 2 > 5, x))
    problem = problem_of(spec, 4, 4)
    assert Sequence(problem, spec.arrays, 0).verdicts(problem.mask, [0, 1], [0, 1]) == [True, False]


def test_span_of_a_window_as_wide_as_the_integers_covers_the_keys():
    problem = problem_of(Spec(mask=masks.custom(lambda b, h, i, j: j - i < 2**31 - 1)), 8, 8)
    span = tile_span(key_ranges(problem.mask), expr.i, expr.q_len)
    assert Sequence(problem, [], 0)(span, first=2, last=5)[3] == 8


def test_int64_data_is_solved_in_64_bits():
    spec = Spec(mask=masks.custom(lambda b, h, i, j, t: (j + t[b]) // 1000 < 5_000_000, np.int64([5 * 10**9 - 3])))
    problem = problem_of(spec, 8, 8)
    assert Sequence(problem, spec.arrays, 0)(key_ranges(problem.mask)[:2], i=0) == [0, 3]


@pytest.mark.parametrize(
    "spec",
    [
        Spec(q_offset=np.int64([0, FAR + 1]), mask=masks.causal()),
        Spec(kv_offset=np.int64([0, -(2**32)]), mask=masks.causal()),
        Spec(q_offset=np.int32([0, FAR]), mask=masks.window(None, FAR)),
        Spec(mask=masks.window(np.int32([0, -1]))),
        Spec(mask=masks.chunks(np.int32([1, 0]))),
        Spec(mask=masks.compressed(2, np.int32([2, FAR]))),
        Spec(layout=Dense(lengths=np.int64([4, 2**32 + 1]))),
    ],
    ids=["q_offset", "kv_offset", "reach", "window", "chunks", "stride", "length"],
)
def test_bad_contents_make_only_their_sequence_faulty(spec):
    problem = problem_of(spec, 4, 4)
    assert [Sequence(problem, spec.arrays, b).known["faulty"] for b in range(B)] == [False, True]


@seeded(60)
@given(st.tuples(*[st.integers(1, 4) | st.integers(1, 4000)] * 8))
def test_one_structure_gives_one_graph_whatever_the_numbers(numbers):
    def graph(b, sq, sk, left, size, n, block, offset):
        mask = masks.window(left - 1, left) & masks.chunks(size) | masks.prefix(n - 1) | masks.sliding_window(size)
        mask &= masks.compressed(block) & masks.key_padding(np.ones((b, sk), bool))
        layout = Dense(lengths=np.zeros(b, np.int32), kv_lengths=np.zeros(b, np.int32))
        problem = problem_of(Spec(layout=layout, mask=mask, q_offset=offset - 1, scale=1 / n), sq, sk, (b,))
        return problem.mask, problem.sequences, len(problem.numbers), problem.features

    assert graph(*numbers) == graph(2, 3, 4, 5, 6, 7, 8, 9)
