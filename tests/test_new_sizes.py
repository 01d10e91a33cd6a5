"""A call with new sizes reuses its neighbours' binding, and launches what a binding of its own would have."""

import importlib.util
import random

import pytest
import torch
from dispatch_toys import Toy, install, qkv  # noqa: F401

pytest.importorskip("triton")

import attnhub
from attnhub import Dense, Dropout, Packed, Paged, Scales, Spec, SpecError, UnsupportedError, masks, scores
from attnhub.backends.common import storage
from attnhub.backends.cute import configs as cute_configs
from attnhub.backends.cute import walker as cute_walker
from attnhub.backends.triton import configs, schedule
from attnhub.dispatch import families, history
from attnhub.frameworks import torch as from_torch
from attnhub.frameworks import torch_eager, torch_key, torch_private
from attnhub.frameworks.buffers import Buffer, Call
from attnhub.frameworks.torch_runner import runner
from attnhub.frameworks.triton import from_torch as triton_from_torch
from attnhub.frameworks.triton import triton_private
from attnhub.plugin import Capabilities, Device

pytestmark = pytest.mark.filterwarnings("error:attnhub")
CAUSAL = masks.causal()


@pytest.fixture
def bindings(monkeypatch):
    """The problems that were bound one by one."""
    seen, commit = [], families.commit
    monkeypatch.setattr(families, "commit", lambda problem, name: seen.append(problem) or commit(problem, name))
    return seen


@pytest.fixture
def launches(monkeypatch):
    """Makes meta tensors stand for an H100's, and lists each allocation and launch. Guesses ignore the sizes."""
    log = []

    def empty(shape, strides, dtype):
        log.append((shape, strides, dtype))
        return torch.empty(shape, dtype=dtype, device="meta")

    def launcher(entry, kernel):
        compiled = entry.function, entry.types, entry.aligned, entry.launch.compiled_in
        arguments = [entry.launch.programs, *entry.reads, *entry.scalars, *entry.writes]
        return Call(lambda *given: log.append((compiled, given)), arguments)

    offered = configs.candidates
    monkeypatch.setattr(from_torch, "_needs_operator", lambda *_: False)
    monkeypatch.setattr(torch_key, "device_of", lambda _: Device("cuda", "test", "sm90", 10**9))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "zeros", lambda shape, dtype, device: empty(shape, "zeroed", dtype))
    monkeypatch.setattr(torch_private, "empty_on_gpu", empty)
    monkeypatch.setattr(torch_private, "current_stream", int)
    monkeypatch.setattr(triton_from_torch, "compile_all", lambda entries, *_: entries)
    monkeypatch.setattr(triton_private, "launcher", launcher)
    monkeypatch.setattr(configs, "candidates", lambda problem: offered(problem)[:1])
    monkeypatch.setattr(schedule, "_splits", lambda *_: 3)
    monkeypatch.setattr(storage, "_L2_SHARE", 2**60)
    if importlib.util.find_spec("cutlass"):
        ladders, real = cute_configs.candidates, cute_walker.schedule
        monkeypatch.setattr(cute_configs, "candidates", lambda problem: ladders(problem)[:1])
        monkeypatch.setattr(cute_walker, "schedule", lambda p, c: real(p, c)._replace(splits=1 + c.graphs.own_keys))
        monkeypatch.setattr("attnhub.frameworks.cute.from_torch._Thread.enter", lambda *_: None)
        monkeypatch.setattr("attnhub.frameworks.cute.from_torch.function_for", lambda x: lambda *a: log.append((x, a)))
    return log


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def dense(b, sq, sk):
    return meta(b, sq, 4, 16), meta(b, sk, 2, 16), meta(b, sk, 2, 16)


def ints(*shape):
    return meta(*shape, dtype=torch.int32)


STREAMS = {  # from a batch size and a length
    "view of a cache": lambda b, n: (
        Spec(mask=CAUSAL, align="end"),
        dense(2, 1, 1)[0],
        *[meta(2, 999, 2, 16)[:, :n]] * 2,
    ),
    "grown cache": lambda b, n: (Spec(mask=masks.sliding_window(64), q_offset=n - 1), *dense(2, 1, n)),
    "numbers": lambda b, n: (Spec(mask=masks.window(n, 3), scale=1 / n, softcap=n / 7), *dense(2, 300, 300)),
    "batch and length": lambda b, n: (Spec(layout=Dense(lengths=ints(b)), mask=CAUSAL, sinks=meta(4)), *dense(b, n, n)),
    "packed": lambda b, n: (Spec(layout=Packed(ints(b + 1)), mask=CAUSAL), *(x[0] for x in dense(1, n, n))),
    "segments": lambda b, n: (Spec(mask=masks.segments(ints(b, n)), dropout=Dropout(0.1, n)), *dense(b, n, n)),
    "selected": lambda b, n: (Spec(mask=masks.selected(ints(b, 2, n, 2), 16)), *dense(b, n, n)),
    "learned": lambda b, n: (
        Spec(bias=meta(1, 4, n, n).requires_grad_(), score=scores.alibi(meta(4).requires_grad_())),
        *dense(2, n, n),
    ),
    "copied": lambda b, n: (Spec(), *(x.mT.contiguous().mT for x in dense(2, n, n))),
    "batch axes": lambda b, n: (Spec(bias=meta(b, 1, 1, 1, n)), *(x.expand(b, 3, -1, -1, -1) for x in dense(3, n, n))),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(("triton", name) for name in STREAMS),
        *(("cute", name) for name in ("numbers", "batch and length", "packed", "segments")),
    ],
)
def test_both_passes_launch_what_a_fresh_binding_would(backend, name, launches, bindings):
    if backend == "cute":
        pytest.importorskip("cutlass")

    def step(sizes):
        spec, *inputs = STREAMS[name](*sizes)
        launches.clear()
        out = attnhub.attention(spec, *(x.detach().requires_grad_() for x in inputs), backend=backend)
        out.backward(torch.empty_like(out))
        return launches.copy()

    reuses_bindings(step, bindings)


def reuses_bindings(step, bindings):
    draw = random.Random(0)
    sizes = [(draw.choice((23, 23, 24)), n) for n in draw.sample(range(450, 560), 60)]
    reused = {}
    for one in sizes:
        bindings.clear()
        if (found := step(one)) and not bindings:
            reused[one] = found
    assert len(reused) >= 15
    for one, found in reused.items():
        torch_eager.forget()
        assert found == step(one)


def pools(dtype=torch.bfloat16):
    return [meta(5000, 16, 2, 16, dtype=dtype)] * 2


INFERENCE_STREAMS = {
    "table": lambda b, n: (Spec(layout=Paged(ints(b, n), ints(b))), dense(b, 1, 1)[0], *pools()),
    "mixed batch": lambda b, n: (
        Spec(layout=Paged(ints(b, 40), ints(b), ints(b + 1)), mask=CAUSAL, scales=Scales(k=meta(b, 2), v=1 / n)),
        meta(n, 4, 16),
        *pools(torch.float8_e4m3fn),
    ),
    "fp8 in pages": lambda b, n: (
        Spec(layout=Paged(ints(b, n), ints(b), ints(b + 1)), mask=CAUSAL),
        meta(n, 4, 16, dtype=torch.float8_e4m3fn),
        *pools(torch.float8_e4m3fn),
    ),
    "dilated": lambda b, n: (Spec(mask=masks.custom(lambda b, h, i, j: (i - j) % 2 == 0)), *dense(b, 2 * n, 2 * n)),
    "scales": lambda b, n: (Spec(scales=Scales(q=n / 7, k=-1 / n, v=n / 3, out=n - 500.5)), *dense(2, 300, 300)),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [*(("triton", name) for name in INFERENCE_STREAMS), *(("cute", x) for x in ("table", "fp8 in pages", "dilated"))],
)
def test_inference_launches_what_a_fresh_binding_would(backend, name, launches, bindings):
    if backend == "cute":
        pytest.importorskip("cutlass")

    def step(sizes):
        launches.clear()
        attnhub.attention(*INFERENCE_STREAMS[name](*sizes), backend=backend)
        return launches.copy()

    reuses_bindings(step, bindings)


def test_decoding_in_the_interpreter_gives_the_right_results(monkeypatch, bindings):
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    q, k, v = qkv(sq=1, sk=64, hq=1)
    for n in range(40, 64):
        call = Spec(layout=Dense(kv_lengths=torch.tensor([n - 2])), mask=CAUSAL, align="end"), q, k[:, :n], v[:, :n]
        bindings.clear()
        out = attnhub.attention(*call, backend="triton")
        reused = not bindings
        torch.testing.assert_close(out, attnhub.attention(*call, backend="portable"))
    assert reused
    with pytest.raises(SpecError, match=r"is 65.*\[0, 64\]"):
        attnhub.attention(call[0].replace(layout=Dense(kv_lengths=torch.tensor([65]))), q, k, v, backend="triton")


@pytest.mark.parametrize(
    ("call", "wrong", "error", "message"),
    [
        (lambda n: (Spec(), *dense(1, 1, n)[:2], meta(1, min(n, 1000), 2, 16)), 1001, SpecError, "agree in tokens"),
        (
            lambda n: (Spec(mask=masks.blocks(meta(1, 1, dtype=torch.bool), (8, 1000))), *dense(1, 8, n)),
            1001,
            SpecError,
            "shape",
        ),
        (lambda n: (Spec(), *dense(2**30 // 1000, 1, n)), 1001, SpecError, "the limit is 2"),
        (lambda n: (Spec(), *dense(536_000, n, 1)), 1002, UnsupportedError, "at most 2"),
        (
            lambda n: (Spec(mask=CAUSAL, q_offset=2**30 - 1001 + n, kv_offset=-(2**30) + 1), *dense(1, 1, 1)),
            1001,
            SpecError,
            "32 bits",
        ),
    ],
)
def test_a_check_that_fails_inside_a_bucket_still_raises(call, wrong, error, message, launches, bindings):
    for n in range(960, 999):
        bindings.clear()
        attnhub.attention(*call(n), backend="triton")
    assert not bindings
    with pytest.raises(error, match=message):
        attnhub.attention(*call(wrong), backend="triton")


class Counter(Toy):
    """Lists the configuration and the keys of each run."""

    symbolic_sizes = True

    def __init__(self, **options):
        super().__init__(**options)
        self.ran = []

    def forward(self, problem, config):
        out = Buffer(problem.out.shape, problem.out_dtype)
        launch = Call(lambda _, keys: self.ran.append((config, keys)), [out, self.keys(problem)])
        run = runner([], [launch], [out, None], problem.device)
        return lambda *_: tuple(run(()))

    def keys(self, problem):
        return problem.sk


def decode(lengths, spec=None):
    q, k, _ = qkv(sq=1, sk=1024, hq=1, d=1)
    for n in lengths:
        attnhub.attention(spec or Spec(), q, k[:, :n], k[:, :n], backend="toy")


def test_a_configuration_runs_only_where_it_is_offered(install, bindings):  # noqa: F811
    toy = install(Counter(estimates=lambda p: {"short" if p.sk < 950 else "long": p.sk / 3}))
    decode(range(900, 1000))
    assert toy.ran == [("short" if n < 950 else "long", n) for n in range(900, 1000)]
    assert len(bindings) < history.MANY_SHAPES + 4


def test_declared_sizes_hold_for_every_length(install):  # noqa: F811
    toy = install(Counter())
    toy.capabilities = (Capabilities(dtypes={"float32"}, sizes={"sk": range(0, 2**30, 2)}),)
    decode(range(900, 1000, 2))
    with pytest.raises(UnsupportedError, match="sk=999"):
        decode([999])


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_calls_and_other_backends_bind_each_size(install, bindings, deterministic):  # noqa: F811
    install(Counter() if deterministic else Toy())
    decode(range(900, 930), Spec(deterministic=deterministic))
    assert len(bindings) == 30


def test_host_code_that_cannot_take_symbols_warns_once_and_still_runs(install):  # noqa: F811
    toy = install(Counter())
    toy.keys = lambda problem: {int: problem.sk}[type(problem.sk)]
    with pytest.warns(RuntimeWarning, match="each new size") as caught:
        decode(range(900, 930))
    assert len(caught) == 1 and toy.ran == [(None, n) for n in range(900, 930)]
