"""For tests of the spec: checked calls on numpy arrays, and random custom masks with their plain-Python twins."""

import math
import random
import types

import numpy as np
from hypothesis import HealthCheck, seed, settings

from attnhub import Packed, masks, ops
from attnhub.plugin import ArrayInfo, Device
from attnhub.spec.check import Context, check
from attnhub.spec.host import Host


def seeded(examples):
    options = settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(0)(options(test))


def problem_of(spec, sq, sk, batch=(2,), hq=1, hk=1, dtype="float64"):
    packed = isinstance(spec.layout, Packed)
    lead = () if packed else (math.prod(batch),)
    q, k = (ArrayInfo.contiguous((*lead, tokens, heads, 8), dtype) for tokens, heads in ((sq, hq), (sk, hk)))
    arrays = [ArrayInfo.contiguous(array.shape, array.dtype.name) for array in spec.arrays]
    return check(spec, q, k, k, arrays, Context("torch", Device("cpu"), batch=None if packed else batch))


def everywhere(spec, problem, graph, s=0.0):
    """The graph's values, `[b, hq, sq, sk]`."""
    shape = problem.b, problem.hq, problem.sq, problem.sk
    b, h, i, j = np.indices(shape, np.int32, sparse=True)
    return np.broadcast_to(
        Host(problem, spec.arrays.__getitem__, b)([graph], {"h": h, "i": i, "j": j, "s": s})[0], shape
    )


PLAIN_OPS = types.SimpleNamespace(
    where=lambda condition, x, y: x if condition else y,
    minimum=lambda x, y: math.nan if x != x or y != y else min(x, y),
    maximum=lambda x, y: math.nan if x != x or y != y else max(x, y),
    sqrt=lambda x: math.sqrt(x) if x >= 0 else math.nan,
    floor=lambda x: float(math.floor(x)) if math.isfinite(x) else x,
    to_float=float,
)


class PlainArray:
    """A negative index wraps once, then all are clamped."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, key):
        pairs = zip(key if isinstance(key, tuple) else (key,), self.array.shape, strict=True)
        return self.array[tuple(min(max(at + size * (at < 0), 0), size - 1) for at, size in pairs)].item()


class RandomMask:
    """`mask` is a random function, traced. `keeps` runs it on Python's numbers, and raises if an integer overflows."""

    def __init__(self, number, huge):
        self._random, self._huge = random.Random(number), huge
        values = np.random.default_rng(number)
        self._data = {
            "ids": np.sort(values.integers(-2, 4, 9)).astype(np.int32),
            "times": values.integers(-5, 6, 2) * (2**33 if huge else 1),
            "floats": values.choice([-1.5, 0.0, 0.25, 2.0, 7.0, 3.0, math.nan, math.inf, -math.inf], 9),
            "table": values.random((4, 4)) < values.choice([0.1, 0.5, 0.9]),
        }
        body = self._boolean(self._random.choice([0, 0, 1, 2]))
        self._source = f"lambda b, h, i, j, {', '.join(self._data)}, *, q_pos, kv_pos, q_len, kv_len: {body}"
        self.mask = masks.custom(eval(self._source, {"ops": ops, "fit": lambda x, _: x}), *self._data.values())
        self._plain = eval(self._source, {"ops": PLAIN_OPS, "fit": _fit})

    def keeps(self, b, h, i, j, **named):
        return self._plain(b, h, i, j, *map(PlainArray, self._data.values()), **named)

    def __repr__(self):
        return f"{self._source} on {self._data}"

    def _boolean(self, depth):
        pick, compare = self._random.choice, self._random.choice(["<", "<=", ">", ">=", "==", "!="])
        if depth:
            a, b = self._boolean(depth - 1), self._boolean(depth - 1)
            return pick([f"({a} & {b})", f"({a} | {b})", f"({a} ^ {b})", f"({a} ^ True)", f"({a} == {b})"])
        match pick(["solvable"] * 3 + ["int"] * 3 + ["float", "float", "table", "stride"]):
            case "solvable":
                sides = [self._integer(pick([0, 1, 2, 3]), side)[0] for side in (["i", "q_pos"], ["j", "kv_pos"])]
                return "({} {} {})".format(sides.pop(pick([0, 1])), compare, *sides)
            case "int":
                return f"({self._integer(pick([1, 2, 3]))[0]} {compare} {self._integer(pick([0, 1]))[0]})"
            case "float":
                return f"({self._float(pick([1, 2, 3]))} {compare} {self._float(0)})"
            case "table":
                return f"table[{self._integer(1)[0]} // {pick([1, 2, 3])}, {self._integer(0)[0]} // {pick([1, 2, 3])}]"
        return f"({pick(['', 'abs'])}(i - j) % {pick([1, 2, 3, -3])} == 0)"

    def _integer(self, depth, tokens=("i", "j", "i", "j", "q_pos", "kv_pos", "h", "ids[i]", "ids[j]")):
        """The text, and its bits."""
        pick = self._random.choice
        if not depth:
            return pick(tokens), 32
        a, bits = self._integer(depth - 1, tokens)
        large = [2**31 - 1, 2**31 - 12, 12 - 2**31, 2**30, 2**27 + 1] * self._huge
        fixed = [(str(pick([-3, -1, 0, 1, 2, 5, *large])), 32)] * 3 + [("times[b]", 64), ("q_len", 32), ("b", 32)]
        b, b_bits = self._integer(depth - 1, tokens) if pick([0, 1]) else pick(fixed)
        n = pick([1, 2, 3, 4, -2, *large[-1:]])
        if pick([0, 1, 1]):
            bits = max(bits, b_bits)
            forms = [f"{a} + {b}", f"{a} - {b}", f"{b} - {a}"] * 3 + [f"{a} * {b}", f"{a} ^ {b}", f"{a} & {b}"]
            forms += [f"ops.minimum({a}, {b})", f"ops.maximum({a}, {b})", f"ops.where({a} < 2, {a}, {b})"]
        else:
            forms = [f"{a} // {n}", f"{a} * {n}"] * 2 + [f"{a} % {n}", f"abs({a})", f"-{a}", f"{a} ** 2"]
        return f"fit({pick(forms)}, {bits})", bits

    def _float(self, depth):
        pick = self._random.choice
        if not depth:
            return pick(["floats[i]", "floats[j]", "ops.to_float(i - j)", "ops.to_float(j)", "floats[b]", "1.5"])
        a, b = self._float(depth - 1), self._float(depth - 1)
        forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * {a}", f"{a} / {pick([4, -0.5])}", f"abs({a})"]
        forms += [f"ops.sqrt({a})", f"ops.floor({a})", f"ops.maximum({a}, {b})", f"ops.where({a} < 1, {a}, {b})"]
        return f"({pick(forms)})"


def _fit(value, bits):
    if abs(value) >= 2 ** (bits - 1) - 1:
        raise OverflowError
    return value
