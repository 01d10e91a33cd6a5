"""The expression graph, its ranges and its tile bounds, against pictures drawn one (i, j) at a time.

The pictures use Python's unbounded integers. The graph is evaluated in wrapping 32-bit ones, as a kernel would.
"""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, seed, settings
from hypothesis import strategies as st

from attnhub import Dense, Packed, Spec, SpecError, masks
from attnhub.plugin import ArrayInfo, Device, expr, key_ranges, query_ranges, tile_intervals
from attnhub.spec.check import Context, check
from attnhub.spec.intervals import tile_span

B = 2
FAR = 2**30
HUGE = [FAR // 2, FAR - 9, FAR - 1, FAR, FAR + 1, 2**31 - 1, 2**40]


def seeded(examples):
    options = settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(0)(options(test))


def problem_of(spec, sq, sk, b=B):
    lead = () if isinstance(spec.layout, Packed) else (b,)
    q, k = (ArrayInfo.contiguous((*lead, tokens, 1, 8), "float32") for tokens in (sq, sk))
    arrays = [ArrayInfo.contiguous(array.shape, array.dtype.name) for array in spec.arrays]
    return check(spec, q, k, k, arrays, Context("torch", Device("cpu")))


def build(tree):
    match tree:
        case "&", left, right:
            return build(left) & build(right)
        case "|", left, right:
            return build(left) | build(right)
        case "~", inner:
            return ~build(inner)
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


@st.composite
def cases(draw, huge):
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
    if sq >= sk or offsets:
        leaves.append(st.tuples(st.just("compressed"), size | st.none() if sq >= sk else size, size | st.none()))

    def tree(depth):
        op = draw(st.sampled_from(["leaf", "&", "|", "~"])) if depth else "leaf"
        return draw(st.one_of(leaves)) if op == "leaf" else (op, *(tree(depth - 1) for _ in range(1 + (op != "~"))))

    drawn = tree(draw(st.integers(0, 3)))
    spec = Spec(layout=layout, mask=build(drawn), align=align, **offsets)
    return Case(drawn, spec, sq, sk, *(list(zip(*place, strict=False)) for place in places))


class Sequence:
    """Evaluates expressions for one sequence of a case."""

    def __init__(self, problem, arrays, b):
        self.table = {
            "const": lambda value: np.bool_(value) if type(value) is bool else np.int32(value),
            "number": lambda slot: np.int32(problem.numbers[slot]),
            "load": lambda slot, *at: arrays[slot][at],
            "narrow": np.int32,
            "add": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "floordiv": np.floor_divide,
            "minimum": np.minimum,
            "maximum": np.maximum,
            "lt": np.less,
            "eq": np.equal,
            "and": np.logical_and,
            "or": np.logical_or,
            "not": np.logical_not,
            "where": np.where,
        }
        self.known = {"b": np.int32(b), "h": np.int32(0)}
        self.known |= zip(problem.sequences._fields, self(problem.sequences), strict=True)

    def __call__(self, roots, **variables):
        return expr.evaluate(roots, self.table, self.known | {name: np.int32(x) for name, x in variables.items()})


def sequences(case, huge):
    """Each sequence's mask, evaluator and picture. Only huge numbers may be refused, or make a sequence faulty."""
    try:
        problem = problem_of(case.spec, case.sq, case.sk)
    except SpecError as error:
        assert huge and ("32 bits" in str(error) or "past position 2^30" in str(error))
        reject()
    for b in range(B):
        run = Sequence(problem, case.spec.arrays, b)
        assert (run.known["q_start"], run.known["q_len"]) == case.q_places[b]
        assert (run.known["kv_start"], run.known["kv_len"]) == case.kv_places[b]
        assert huge or not run.known["faulty"]
        if not run.known["faulty"]:
            yield expr.TRUE if problem.mask is None else problem.mask, run, case.picture(b)


def tiles(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


@pytest.mark.parametrize("huge", [False, True])
@seeded(250)
@given(data=st.data())
def test_mask_and_its_ranges_equal_the_picture(huge, data):
    for mask, run, picture in sequences(data.draw(cases(huge)), huge):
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


@pytest.mark.parametrize("huge", [False, True])
@seeded(100)
@given(data=st.data(), tile_q=st.integers(1, 4), tile_k=st.integers(1, 4))
def test_no_tile_is_wrongly_empty_or_full(huge, data, tile_q, tile_k):
    for mask, run, picture in sequences(data.draw(cases(huge)), huge):
        intervals = tile_intervals(mask)
        i, j = map(np.arange, picture.shape)
        for rows, columns in itertools.product(tiles(len(i), tile_q), tiles(len(j), tile_k)):
            terms = {"q": run(intervals.query_terms, i=i[rows]), "kv": run(intervals.key_terms, j=j[columns])}
            extremes = {
                f"{side}_{end}{n}": pick(values)
                for side in terms
                for n, values in enumerate(terms[side])
                for end, pick in (("low", np.min), ("high", np.max))
            }
            some, every = run([intervals.some, intervals.every], **extremes)
            assert some or not picture[rows, columns].any()
            assert not every or picture[rows, columns].all()
            if tile_q == tile_k == 1:
                assert some == every


@pytest.mark.parametrize("huge", [False, True])
@seeded(60)
@given(data=st.data(), size=st.integers(1, 4))
def test_tile_span_bounds_the_ranges_of_its_rows(huge, data, size):
    for mask, run, picture in sequences(data.draw(cases(huge)), huge):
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
    ],
    ids=repr,
)
def test_closed_form_leaves_no_rest(mask):
    lowered = problem_of(Spec(mask=mask, q_offset=2, kv_offset=1), 8, 4).mask
    assert key_ranges(lowered).rest is None
    assert query_ranges(lowered).rest is None


def test_documents_tiles_are_told_apart():
    ids = np.int32([0, 0, 1, 1])
    problem = problem_of(Spec(mask=masks.segments(ids)), 4, 4)
    run, verdicts = Sequence(problem, [ids], 0), tile_intervals(problem.mask)[2:]
    assert run(verdicts, q_low0=0, q_high0=0, kv_low0=1, kv_high0=1) == [False, False]
    assert run(verdicts, q_low0=0, q_high0=1, kv_low0=1, kv_high0=1) == [True, False]
    assert run(verdicts, q_low0=1, q_high0=1, kv_low0=1, kv_high0=1) == [True, True]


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
        problem = problem_of(Spec(layout=layout, mask=mask, q_offset=offset - 1, scale=1 / n), sq, sk, b)
        return problem.mask, problem.sequences, len(problem.numbers), problem.features

    assert graph(*numbers) == graph(2, 3, 4, 5, 6, 7, 8, 9)
