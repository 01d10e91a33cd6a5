"""A replay gives what the traced code would have, or declines."""

import math
import operator
import random

import numpy as np
import pytest

from attnhub.dispatch.families import _bounds, _bucket
from attnhub.dispatch.pattern import Pattern, skeleton
from attnhub.spec.symbolic import Symbol, Trace, typical, untraced

STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, min, max),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge),
    lambda a, b: a // (b or 1),
    lambda a, b: a % (b or 1),
    lambda a, b: -(-a // max(b, 1)),
    lambda a, b: a >> abs(b) % 7,
    lambda a, b: a << abs(b).bit_length() % 5,
    lambda a, b: divmod(a, 7)[0] + a.bit_length(),
    lambda a, b: math.gcd(a, 16),
    lambda a, b: {3: 5}.get(a % 4, b),
    lambda a, b: len(f"{a}") + len(range(abs(b) % 3)),
    lambda a, b: math.ceil(a / 3) + int(np.int64(2) * (b % 2)),
    lambda a, b: a * 1 + 0 - b % 1,
]


def replay_of(function, values, bounds):
    """From parameters to the function's results, or None."""
    trace = Trace()
    results = function(*map(trace.parameter, values, bounds))
    token = trace.export([x for x in results if type(x) is Symbol])
    replay = trace.finish()

    def replayed(*parameters):
        if (found := replay(*parameters)) is None:
            return None
        exported = iter(found[token])
        return [next(exported) if type(x) is Symbol else x for x in results]

    return replayed


def test_random_programs_replay_exactly_within_their_bounds():
    draw, replayed = random.Random(0), 0
    for _ in range(600):
        steps = [(draw.choice(STEPS), draw.randrange(5 + n), draw.randrange(5 + n)) for n in range(6)]

        def program(*values, steps=steps):
            values = [*values, 1, 24, -3]
            for step, left, right in steps:
                values.append(step(values[left], values[right]))
            return values

        bounds = [sorted(draw.randint(-30, 60) for _ in range(2)) for _ in range(2)]
        points = [[draw.randint(*bound) for bound in bounds] for _ in range(20)]
        replay = replay_of(program, points[0], bounds)
        assert replay(*points[0]) == program(*points[0])
        found = [(replay(*point), point) for point in points[1:]]
        assert all(result in (None, program(*point)) for result, point in found)
        replayed += sum(result is not None for result, _ in found)
    assert replayed > 3000


def test_floats_replay():
    replay = replay_of(lambda x, n: [min(x, math.inf) * n / 2, x * 1, x < 0], [0.5, 3], [None, (1, 9)])
    assert (replay(0.25, 4), replay(-0.25, 4)) == ([0.5, 0.25, False], None)


def test_typical_untraced_and_estimates_guard_nothing():
    factor = untraced(lambda n: next(x for x in (5, 3, 2, 1) if n % x == 0))

    def program(n):
        with n.trace.estimating():
            guess = math.sqrt(n / 4) + math.log2(n)
        return [factor(n), typical((n, 1)), guess]

    assert replay_of(program, [16], [(1, 99)])(9) == [3, (16, 1), 6.0]


def test_a_symbol_is_an_int_to_python_and_useless_after_its_trace():
    trace = Trace()
    kept, pinned = trace.parameter(5, None), trace.parameter(6, None)
    assert isinstance(kept, int) and not hasattr(kept, "shape") and hash(pinned) == hash(6)
    trace.finish()
    assert pinned + 1 == 7
    for use in (operator.index, operator.neg, bool):
        with pytest.raises(RuntimeError, match="after binding"):
            use(kept)


def test_bounds_hold_the_whole_bucket():
    bounds = {}
    for n in (*range(-5000, 5000), 2**30 - 1, 2**30, 2**30 + 1):
        low, high = bounds.setdefault(_bucket(n), _bounds(n))
        assert low <= n <= high


def test_a_pattern_matches_only_keys_like_those_it_took_in():
    def key(a, b, scale=0.5, rest=("bshd", (7, None))):
        return (a, (b, 3, True), scale, rest)

    pattern = Pattern(key(1, 1))
    assert skeleton(key(1, 1)) == skeleton(key(2, 5, 0.1)) != skeleton(key(1.0, 1))
    assert pattern.widen(key(2, 2)) and not pattern.widen(key(3, 3))
    match = pattern.matcher()
    assert match(key(9, 9)) == (9,) and pattern.fill([9]) == key(9, 9)
    misfits = [
        key(9, 8),
        key(9, 9, 0.25),
        key(9, 9, rest=None),
        key(9.0, 9.0),
        key(None, None),
        (9, 9),
        (9, "abc", 1, 1),
    ]
    assert [*map(match, misfits)] == [None] * len(misfits)
    assert pattern.widen(key(4, 5, 0.25))
    assert pattern.matcher()(key(9, 8, 2.0)) == (9, 8, 2.0)
