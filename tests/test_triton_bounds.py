"""Every access that a kernel makes lies inside a buffer of its launch, whatever offsets, lengths and indices hold.

Calls go to the launcher itself, which as on a GPU refuses no array's contents.
"""

import collections
import random
import types

import pytest

pytest.importorskip("triton")

import numpy as np
import torch
from triton.runtime import interpreter as interpreted

from attnhub import Dense, Dropout, Packed, Paged, Scales, Spec, masks, scores
from attnhub.backends.common import jobs
from attnhub.backends.triton import launcher, preparation
from attnhub.backends.triton.configs import BackwardConfig, Config
from attnhub.frameworks.torch import describe
from attnhub.frameworks.triton import Buffer, bind, triton_private
from attnhub.spec import expr, sequences
from attnhub.spec.check import for_backward

SPACING = 2**44
WILD = (-(2**31), -7, -1, 0, 1000, 2**31 - 1)


class OutOfBoundsError(Exception):
    pass


class Fence:
    """Shows a kernel its buffers `SPACING` bytes apart, so that no stray access can land in a neighbour."""

    def __init__(self, monkeypatch):
        self.accesses = collections.Counter()
        self._entry, self._addresses = None, []
        interpreter, tensor = triton_private.interpreter, triton_private._tensor

        def fenced(entry):
            call = interpreter(entry)

            def launch(*arguments):
                self._entry, self._addresses = entry, []
                try:
                    call.function(*arguments)
                except interpreted.InterpreterError as error:
                    raise error.__cause__ from None

            return call._replace(function=launch)

        def spaced(value, type_name):
            if type_name.startswith("*"):
                self._addresses.append(value)
                value = len(self._addresses) * SPACING
            return tensor(value, type_name)

        monkeypatch.setattr(triton_private, "interpreter", fenced)
        monkeypatch.setattr(triton_private, "_tensor", spaced)
        self._guard(monkeypatch, "load", "create_masked_load", pointers_at=0, mask_at=1)
        self._guard(monkeypatch, "store", "create_masked_store", pointers_at=0, mask_at=2)
        self._guard(monkeypatch, "atomic", "create_atomic_rmw", pointers_at=1, mask_at=3)

    def _guard(self, monkeypatch, kind, name, *, pointers_at, mask_at):
        access = getattr(interpreted.InterpreterBuilder, name)

        def guarded(builder, *arguments):
            arguments = list(arguments)
            arguments[pointers_at] = self._real(kind, arguments[pointers_at], arguments[mask_at].data)
            return access(builder, *arguments)

        monkeypatch.setattr(interpreted.InterpreterBuilder, name, guarded)

    def _real(self, kind, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.astype(bool), pointers.data.shape)]
        if not used.size:
            return pointers
        self.accesses[kind] += 1
        entry, item = self._entry, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        buffers, (place, first) = (*entry.reads, *entry.writes), divmod(int(used.min()), SPACING)
        allowed = [n for n, x in enumerate(buffers) if kind == "load" or x in (*entry.writes, *entry.launch.updates)]
        stop = int(used.max()) + item - place * SPACING
        if place - 1 not in allowed or stop > buffers[place - 1].size:
            raise OutOfBoundsError(f"{entry.function.__name__}: {kind} of bytes {first} to {stop} of buffer {place}")
        real = pointers.data - np.uint64(place * SPACING) + np.uint64(self._addresses[place - 1])
        return interpreted.TensorHandle(real, pointers.dtype)


@pytest.fixture
def fence(monkeypatch):
    return Fence(monkeypatch)


def run(spec, q, k, v, config, *, flip=False):
    """Both passes, with every gradient."""
    p, _ = describe(spec, q, k, v, True)
    out, lse = bind(launcher.forward_program(p, config, flip=flip), "torch", p.device)((q, k, v, *spec.arrays))
    p = for_backward(p, dlse=True, differentiated=p.differentiable)
    program = launcher.backward_program(p, BackwardConfig(config, config), flip=flip)
    bind(program, "torch", p.device)((q, k, v, *spec.arrays, out, lse, out, lse))


class Draw:
    """Ragged sizes, and arrays for them. With `bad`, every array of integers has entries that are out of range."""

    def __init__(self, seed, *, bad):
        self.random, self.generator, self.bad = random.Random(seed), torch.Generator().manual_seed(seed), bad
        self.sq, self.sk = self.random.randint(5, 21), self.random.randint(17, 45)
        self.hk, self.hq = self.random.choice([(1, 1), (2, 2), (1, 2), (1, 3)])

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, most, *shape, rising=False):
        values = torch.randint(most + 1, shape, generator=self.generator)
        values = values.sort().values if rising else values
        for _ in range(self.bad * (1 + values.numel() // 4)):
            values.view(-1)[self.random.randrange(values.numel())] = self.random.choice(WILD)
        return values.to(self.random.choice([torch.int32, torch.int64]))

    def dense(self):
        return Dense(lengths=self.integers(self.sq, 2), kv_lengths=self.integers(self.sk, 2))

    def packed(self, *, gaps):
        offsets = [self.integers(tokens, 5, rising=True) for tokens in (self.sq, self.sk)]
        lengths = [self.integers(9, 4) if self.bad else x.diff() * 2 // 3 for x in offsets] if gaps else []
        return Packed(*offsets, *lengths)

    def inputs(self, spec):
        batch = () if isinstance(spec.layout, Packed) else (2,)
        shapes = ((self.sq, self.hq, 5), (self.sk, self.hk, 5), (self.sk, self.hk, 33))
        return [self.floats(*batch, *shape) for shape in shapes]


def window(x):
    mask = masks.window(x.integers(9, 2), 3)
    return Spec(layout=x.dense(), mask=mask, q_offset=x.integers(30, 2), sinks=x.floats(x.hq), out_dtype="float16")


def packed(x):
    return Spec(layout=x.packed(gaps=False), mask=masks.causal(), align="end", dropout=Dropout(0.5, torch.tensor(1)))


def packed_with_gaps(x):
    return Spec(layout=x.packed(gaps=True), mask=masks.selected(x.integers(3, x.hk, x.sq, 2), 4))


def selected(x):
    return Spec(layout=x.dense(), mask=masks.selected(x.integers(5, 2, x.hk, x.sq, 2), 7))


def blocks(x):
    keep = x.floats(2, x.hq, -(-x.sq // 5), -(-x.sk // 6)) > 0
    return Spec(layout=x.dense(), mask=masks.blocks(keep, (5, 6)))


def arrays(x):
    keep = x.floats(2, 1, x.sq, x.sk) > 0
    return Spec(layout=x.dense(), mask=masks.array(keep), bias=x.floats(1, x.hq, x.sq, x.sk))


def gathers(x):
    score = scores.custom(lambda s, b, h, i, j, table, at: s * table[h, at[j] - i], x.floats(2, 9), x.integers(9, x.sk))
    return Spec(score=score, bias=x.floats(2, 1, 1, x.sk))


def neighbourhood(x):
    x.sq, x.sk, x.hq = 21, 21, x.hk
    return Spec(layout=x.dense(), mask=masks.neighborhood((3, 7), 1), align="start", bias=x.floats(21, 21))


def dilation(x):
    x.sq, x.hq, x.hk = 65, 1, 1
    return Spec(layout=x.dense(), mask=masks.custom(lambda b, h, i, j: i % 2 == j % 2))


KINDS = (window, packed, packed_with_gaps, selected, blocks, arrays, gathers, neighbourhood, dilation)


@pytest.mark.parametrize("bad", [False, True], ids=["sound", "bad"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_access_is_in_bounds(fence, monkeypatch, kind, bad):
    x = Draw(2 * KINDS.index(kind) + bad, bad=bad)
    monkeypatch.setattr(preparation, "LIST_SIZE", x.random.choice([1, 2, 128]))
    spec = kind(x)
    config = Config(x.random.choice([16, 32]), x.random.choice([16, 32]), 4, 2)
    run(spec, *x.inputs(spec), config, flip=x.random.random() < 0.5)
    assert fence.accesses["load"] > 0
    assert fence.accesses["store"] > 0
    assert (fence.accesses["atomic"] > 0) == (kind in (selected, gathers))


@pytest.mark.parametrize("seed", range(12))
def test_every_access_to_pages_is_in_bounds_and_every_row_is_written(fence, monkeypatch, seed):
    monkeypatch.setattr(jobs, "_SHORTEST_SPLIT", 16)
    x, packed, size = Draw(seed, bad=seed > 2), seed % 3 > 0, seed % 4 + 1
    offsets = x.integers(x.sq, 5, rising=True) if packed else None
    layout = Paged(x.integers(6, 4, x.sk), x.integers(x.sk * size, 4), offsets)
    spec = Spec(layout=layout, mask=masks.sliding_window(50), scales=Scales(q=x.floats(4, x.hq)))
    q, k, v = x.floats(*[4] * (not packed), x.sq, x.hq, 5), x.floats(7, size, x.hk, 5), x.floats(7, size, x.hk, 33)
    p, _ = describe(spec, q, k, v, True)
    _, lse = bind(launcher.forward_program(p, Config(16, 16, 4, 2, jobs=4)), "torch", p.device)((q, k, v, *spec.arrays))
    assert (lse.view(torch.int32) != -1).all()  # the interpreter's mark for what no kernel wrote
    assert x.bad or not lse.isnan().any()


@pytest.mark.parametrize(
    ("access", "shape"), [("load", (1, 7, 1, 5)), ("store", (1, 3, 1, 6)), ("atomic", (32, 1, 7))], ids=str
)
def test_an_overrun_of_one_byte_is_caught(fence, monkeypatch, access, shape):
    size = Buffer.size.fget
    short = 31 * 7 * 4 + 1 if access == "atomic" else 1  # The only block adds to the first of 32 copies.
    monkeypatch.setattr(Buffer, "size", property(lambda buffer: size(buffer) - short * (buffer.shape == shape)))
    x = Draw(0, bad=False)
    q, k, v = x.floats(1, 3, 1, 5), x.floats(1, 7, 1, 5), x.floats(1, 7, 1, 6)
    with pytest.raises(OutOfBoundsError, match=f": {access} of"):
        run(Spec(bias=x.floats(1, 7)), q, k, v, Config(16, 16, 4, 2))


def test_a_length_that_is_not_clamped_is_caught(fence, monkeypatch):
    unclamped = types.SimpleNamespace(**vars(expr) | {"clamp": lambda value, low, high: value})
    monkeypatch.setattr(sequences, "expr", unclamped)
    spec = Spec(layout=Dense(kv_lengths=torch.tensor([1000, 3], dtype=torch.int32)))
    with pytest.raises(OutOfBoundsError, match="forward: load of"):
        run(spec, *Draw(0, bad=False).inputs(spec), Config(16, 16, 4, 2))
