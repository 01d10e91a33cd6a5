"""Custom functions against Python's own arithmetic, and what the tracer refuses."""

import functools
import itertools
import math
import operator
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from graphs import everywhere, problem_of

from attnhub import Dense, Packed, Spec, SpecError, masks, ops, scores
from attnhub.plugin import expr, key_ranges, tile_intervals
from attnhub.spec.host import Host

VALUES = {
    "bool": [False, True],
    "int32": [-7, -2, -1, 0, 1, 3, 4, 12],
    "float64": [-7.5, -2.0, -0.25, 0.0, 0.5, 1.0, 3.0, math.inf, -math.inf, math.nan],
}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]


def values_of(fn, *data, sq=1, sk=1, dtype="float64", **fields):
    """What `fn(i, j, *data)` gives, as floats `[sq, sk]`."""
    spec = Spec(score=scores.custom(lambda s, b, h, *rest: ops.to_float(fn(*rest)), *data), align="start", **fields)
    problem = problem_of(spec, sq, sk, dtype=dtype)
    return everywhere(spec, problem, problem.score)[0, 0]


def graph_of(mask):
    return problem_of(Spec(mask=mask), 4, 4).mask


def pythons(name, x, y):
    """None where Python has no real answer, and where the docs leave it open."""
    if (name.endswith("shift") and y < 0) or (name == "pow" and not math.isfinite(x + y)):
        return None
    if name == "pow" and abs(x) ** abs(y) >= 2**31:
        return None
    try:
        result = getattr(operator, name)(x, y)
    except ZeroDivisionError:
        return None
    return None if isinstance(result, complex) or (name == "floordiv" and math.isinf(x)) else result


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
def test_operator_equals_pythons_on_traced_values_and_on_numbers(name):
    apply, kinds = getattr(operator, name), list(VALUES)[: 2 if name in BITWISE else 3]
    for left, right in itertools.product(kinds, repeat=2):
        xs, ys = np.array(VALUES[left], left), np.array(VALUES[right], right)
        wanted = np.array([[pythons(name, x, y) for y in VALUES[right]] for x in VALUES[left]], object)
        defined = np.not_equal(wanted, None)
        run = functools.partial(values_of, sq=len(xs), sk=len(ys))
        found = np.stack([run(lambda i, j, xs, ys: apply(xs[i], ys[j]), xs, ys)] * 3)
        for row in np.flatnonzero(defined.any(1)):
            found[1, row] = run(lambda i, j, x, ys: apply(x, ys[j]), VALUES[left][row], ys)[0]
        for column in np.flatnonzero(defined.any(0)):
            found[2, :, column] = run(lambda i, j, xs, y: apply(xs[i], y), xs, VALUES[right][column])[:, 0]
        for way in found:
            np.testing.assert_allclose(way[defined], wanted[defined].astype(float), 1e-14, err_msg=f"{left}, {right}")


@pytest.mark.parametrize(
    ("traced", "plain"),
    [
        *((getattr(ops, name), getattr(np, name)) for name in ("abs", "ceil", "cos", "exp", "exp2", "floor", "log")),
        *((getattr(ops, name), getattr(np, name)) for name in ("log2", "sin", "sqrt", "tanh")),
        *((function, function) for function in (operator.neg, operator.pos, abs, lambda x: divmod(x, 3)[1])),
        (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (lambda x: ops.clip(x, -1, 2.5), lambda x: np.clip(x, -1, 2.5)),
        (lambda x: ops.minimum(1, x), lambda x: np.minimum(1, x)),
        (lambda x: ops.maximum(x, -0.5), lambda x: np.maximum(x, -0.5)),
        (lambda x: ops.where(x > 0, x, 0.5), lambda x: np.where(x > 0, x, 0.5)),
        (lambda x: ops.where(x > 0, x < 2, True), lambda x: np.where(x > 0, x < 2, True)),
        (lambda x: ops.to_int(ops.where(abs(x) < 99, x, 0)), lambda x: np.trunc(np.where(abs(x) < 99, x, 0))),
    ],
)
def test_function_equals_numpys(traced, plain):
    for dtype, values in VALUES.items():
        with np.errstate(all="ignore"):
            wanted = plain(np.array(values, float))
        found = values_of(lambda i, j, xs: traced(xs[j]), np.array(values, dtype), sk=len(values))[0]
        np.testing.assert_allclose(found, wanted, 1e-14)


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, j: ~j,
        lambda i, j: 2**j,
        lambda i, j: 2.0**-j if isinstance(j, int) else ops.exp2(-j),
        lambda i, j: (-1) ** (j * 1001),
        lambda i, j: 0 ** (j * 256),
        lambda i, j: 6561 % 3 ** (j % 9),
        lambda i, j: (2**j).bit_length() - 1 if isinstance(j, int) else ops.floor(ops.log2(1 << j)),
    ],
)
def test_whole_numbers_are_exact_in_float32(fn):
    assert values_of(fn, sk=31, dtype="float32")[0].tolist() == [fn(0, j) for j in range(31)]


def test_sigmoid_keeps_its_precision_far_below_zero():
    assert values_of(lambda i, j: ops.log(ops.sigmoid(j - 60)), dtype="float32") == pytest.approx(-60)


def test_small_integers_widen_and_int64_keeps_its_bits():
    assert values_of(lambda i, j, x: x[0] * x[0] - 70000, np.uint8([255])) == 255 * 255 - 70000
    assert values_of(lambda i, j, x: (x[0] * 1000 + j) % 1000003, np.int64([2**45 + 1])) == (2**45 + 1) * 1000 % 1000003


@pytest.mark.parametrize("number", [np.int8(3), np.int64(4), np.float32(2.5), np.float16(2), np.True_, 1e300], ids=repr)
def test_numpy_scalars_and_huge_floats_are_numbers(number):
    found = values_of(lambda i, j, n: (number * j + n) // number, number, sk=3)
    assert found[0].tolist() == pytest.approx([1, 2, 3])


def test_negative_index_wraps_once_and_then_all_are_clamped():
    found = values_of(lambda i, j, x: x[j - 5], np.float32([10, 20, 30]), sk=10)
    assert found[0].tolist() == [10, 10, 10, 20, 30, 10, 20, 30, 30, 30]
    far = values_of(lambda i, j, x, at: x[at[j]], np.float32([10, 20, 30]), np.int64([2**32, -(2**32) + 1]), sk=2)
    assert far[0].tolist() == [30, 10]


def test_arrays_take_indices_at_once_or_one_by_one_and_tell_their_shape():
    table = np.arange(6, dtype=np.int32).reshape(2, 3)
    found = values_of(
        lambda i, j, x, n: x[i][j] + x[-1, 0] * len(x[i]) + x.shape[0] * n, table, np.array(5), sq=2, sk=3
    )
    np.testing.assert_array_equal(found, table + 3 * 3 + 2 * 5)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"layout": Dense(lengths=np.int32([4, 2]), kv_lengths=np.int32([4, 3])), "align": "end"}, [2, 1, 2, 3, 0, 0]),
        (
            {"layout": Packed(np.int32([0, 1, 4]), np.int32([0, 2, 4])), "q_offset": 7, "kv_offset": 3},
            [8, 4, 3, 2, 1, 2],
        ),
    ],
)
def test_keyword_parameters_are_the_sequences_own(fields, wanted):
    def probe(s, b, h, i, j, which, *, q_pos, kv_pos, q_len, kv_len, q_start, kv_start):
        return [q_pos, kv_pos, q_len, kv_len, q_start, kv_start][which]

    for which, value in enumerate(wanted):
        spec = Spec(score=scores.custom(probe, which), **fields)
        problem = problem_of(spec, 4, 4)
        assert everywhere(spec, problem, problem.score)[1, 0, 1, 1] == value


def banded(b, h, i, j, width=2, *, kv_len, q_len=None):
    def near(distance):
        return abs(distance) < width

    return near(i - j) & (j < kv_len)


class Banded:
    def __call__(self, b, h, i, j, *, kv_len):
        return banded(b, h, i, j, kv_len=kv_len)


@functools.wraps(banded)
def decorated(*args, **keywords):
    return banded(*args, **keywords)


@pytest.mark.parametrize("fn", [functools.partial(banded, width=9), Banded(), Banded().__call__, decorated])
def test_any_callable_gives_the_graph_of_its_body(fn):
    assert graph_of(masks.custom(fn)) is graph_of(masks.custom(banded))


def test_keyword_that_a_partial_binds_is_kept():
    assert repr(masks.custom(functools.partial(banded, kv_len=1)).show(2, 2)) == "# .\n# ."


def test_changing_numbers_give_one_graph_and_are_read_when_the_mask_is_built():
    def build(n, x):
        return masks.custom(lambda b, h, i, j: (i - j < n) & (j * (n + 1) > x) & (i % (2 * n + 3) != n + 1))

    assert len({graph_of(build(n, x)) for n in (0, 1, 2, 3, 64, 1000) for x in (0.0, -2.5, math.nan)}) == 1
    assert build(1, float("nan")) == build(1, float("nan")) != build(2, float("nan"))
    width = [1]
    mask = masks.custom(lambda b, h, i, j: abs(i - j) < width[0])
    width[0] = 2
    assert repr(mask.show(2, 2)) == "# .\n. #"


def test_long_function_needs_few_numbers_at_run_time():
    spec = Spec(score=scores.custom(lambda s, b, h, i, j, x: sum(x[j + n] for n in range(200)), np.arange(300.0)))
    problem = problem_of(spec, 2, 2)
    assert len(problem.numbers) < 70
    assert everywhere(spec, problem, problem.score)[0, 0, 0].tolist() == [19900, 20100]


def test_threads_trace_apart():
    both_inside = threading.Barrier(2, timeout=60)

    def build(n):
        def fn(b, h, i, j):
            keep = j < n
            both_inside.wait()
            return keep & (i < n)

        return repr(masks.custom(fn).show(3, 3))

    with ThreadPoolExecutor(2) as pool:
        assert [picture.count("#") for picture in pool.map(build, [1, 2])] == [1, 4]


def test_value_that_escapes_its_function_is_refused():
    kept = []
    masks.custom(lambda b, h, i, j, x: kept.extend([i + 5, x]) or i > j, np.zeros(2))
    for use in (lambda: kept[0] + 1, lambda: ops.exp(1.0)):
        with pytest.raises(SpecError, match="only inside the function"):
            use()
    for fn in (lambda b, h, i, j: kept[0] > j, lambda b, h, i, j: kept[1][i] > j):
        with pytest.raises(SpecError, match="traced value of another function"):
            masks.custom(fn)


def runaway(i, j, x):
    while True:
        i = i + 1


NUMPY, TORCH, JAX = np.arange(4), torch.arange(4), jnp.arange(4)
REFUSED = {
    "no truth value ... & for `and`": lambda i, j, x: i > 0 and j > 0,
    "no truth value ... ~ for `not`": lambda i, j, x: not i > j,
    "no truth value ... ops.where for `if`": lambda i, j, x: i > 0 if j > 0 else False,
    "no truth value ... `a < b < c`": lambda i, j, x: 0 < i < j,
    "no truth value ... ops.minimum": lambda i, j, x: min(i, j) > 0,
    "math.exp ... no Python number. Use attnhub.ops": lambda i, j, x: math.exp(i) > 0,
    "round ... no Python number": lambda i, j, x: round(i / 2) > 0,
    "[1, 2][i] ... as an array of data": lambda i, j, x: [1, 2][i] > 0,
    "a traced value has no `abs` ... attnhub.ops": lambda i, j, x: (i - j).abs() > 0,
    "torch's exp cannot take a traced value": lambda i, j, x: torch.exp(i) > 0,
    "np.exp ... ufunc": lambda i, j, x: np.exp(i) > 0,
    "jnp.exp(i)": lambda i, j, x: jnp.exp(i) > 0,
    "TORCH[i] ... custom(fn, array)": lambda i, j, x: TORCH[i] > 0,
    "NUMPY[i] ... custom(fn, array)": lambda i, j, x: NUMPY[i] > 0,
    "JAX[i] ... custom(fn, array)": lambda i, j, x: JAX[i] > 0,
    "TORCH[0] > i ... custom(fn, array)": lambda i, j, x: TORCH[0] > i,
    "JAX[0] > i ... custom(fn, array)": lambda i, j, x: JAX[0] > i,
    "captures an array[4] ... custom(fn, array)": lambda i, j, x: i > NUMPY,
    "shape [2, 4] takes one index for each axis, and gets 1": lambda i, j, x: x[i] == x[j],
    "shape [2, 4] takes one index for each axis, and gets 0": lambda i, j, x: x + 1 > 0,
    "shape [2, 4] takes one index for each axis, and gets 3": lambda i, j, x: x[0][i, j] > 0,
    "index must be an integer, got (0, a traced float)": lambda i, j, x: x[0, i / 2] > 0,
    "index must be an integer, got (slice": lambda i, j, x: x[:, i] > 0,
    "cannot be looped over": lambda i, j, x: i in x[0],
    "divides by zero": lambda i, j, x: i % 0 == 0,
    "i / 0 ... divides by zero": lambda i, j, x: i / 0 > 1,
    "not floats. Put comparisons in parentheses": lambda i, j, x: i > 0.5 & j,
    "~ takes a boolean or an integer": lambda i, j, x: ~(i / 2) > 0,
    "0 to 30 bits": lambda i, j, x: i << 31 > 0,
    "2147483648 does not fit 32 bits": lambda i, j, x: i < 2**31,
    "an integer of 66439 bits does not fit": lambda i, j, x: i < 10**20000,
    "None is no number": lambda i, j, x: i < None,
    "condition must be a boolean": lambda i, j, x: ops.where(i, j, 0) > 0,
    "KeyError: 'size'": lambda i, j, x: i < {}["size"],
    "i = i + 1 ... more than 4096 operations": runaway,
}


@pytest.mark.parametrize("message", REFUSED)
def test_untraceable_function_is_told_its_operation_and_line(message):
    inner = REFUSED[message]
    line = inner.__code__.co_firstlineno + 2 * (inner is runaway)
    words = ["masks.custom cannot trace", f"test_tracing.py, line {line} ", *message.split(" ... ")]
    with pytest.raises(SpecError, match=".*".join(map(re.escape, words))) as caught:
        masks.custom(functools.partial(lambda b, h, *rest: inner(*rest)), np.zeros((2, 4)))
    assert len(str(caught.value)) < 900


def much_shared(b, h, i, j):
    """Written out, it has 2^900 terms."""
    keep = i >= j
    for _ in range(900):
        keep = keep & (keep & (i // 2 != j))
    return keep


def test_graph_with_much_sharing_stays_cheap():
    mask = masks.custom(much_shared)
    graph = graph_of(mask)
    assert len(repr(graph)) < 500 and repr(mask) == "custom()"
    assert pickle.loads(pickle.dumps(mask)) == mask
    assert len(expr.conjuncts(graph)) == 2 and key_ranges(graph).rest is not None
    assert len(tile_intervals(graph).key_terms) == 1
    problem = problem_of(Spec(mask=mask), 4, 4)
    assert Host(problem, None, 0)([graph], {"i": 3, "j": np.arange(4)})[0].tolist() == [True, False, True, True]
