"""Every configuration that the backend offers compiles for each GPU, and fits its shared memory. No GPU is needed."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from attnhub import Dense, Dropout, Packed, Paged, Scales, Spec, masks, ops, scores
from attnhub.backends.triton import Triton, configs, launcher
from attnhub.backends.triton.schedule import Config
from attnhub.frameworks.triton.compiler import compile_all
from attnhub.frameworks.triton.entry import entries
from attnhub.plugin import FP8, ArrayInfo, Device, reasons_against
from attnhub.spec.check import Context, check, for_backward

DEVICES = {arch: Device("cuda", arch, arch, 108) for arch in ("sm80", "sm90", "sm100", "sm120")}
DEVICES["gfx942"] = Device("rocm", "gfx942", "gfx942", 304)
LIMITS_KB = {"sm80": 163, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}  # from the vendors' manuals


class Shaped:
    def __init__(self, *shape, dtype="int32"):
        self.shape, self.dtype = shape, dtype


def problem(arch, spec, *, d=64, d_v=None, dtype="bfloat16", b=4, sq=2048, sk=2048, hq=16, hk=4, tf32=False):
    batch = () if isinstance(spec.layout, Packed) else (b,)
    q, k, v = (ArrayInfo.contiguous((*batch, *x), dtype) for x in ((sq, hq, d), (sk, hk, d), (sk, hk, d_v or d)))
    arrays = [ArrayInfo.contiguous(array.shape, array.dtype) for array in spec.arrays]
    return check(spec, q, k, v, arrays, Context("torch", DEVICES[arch], tf32=tf32))


def launches(forward, *, every_candidate):
    backward = for_backward(forward, dlse=True, differentiated=forward.differentiable)
    for p, program in [(forward, launcher.forward_program), (backward, launcher.backward_program)][
        : 2 - bool(forward.pages)
    ]:
        candidates = sorted(configs.candidates(p), key=lambda candidate: candidate.microseconds)
        for candidate in candidates if every_candidate else candidates[:1]:
            yield from ((candidate.config, entry) for entry in entries(program(p, candidate.config)))


def compiled(forward, *, every_candidate=False):
    for config, entry in launches(forward, every_candidate=every_candidate):
        yield f"{entry.function.__name__} {config}", compile_all([entry], forward.device)[0]


def assert_fits(forward, *, every_candidate=False):
    used = {name: kernel.metadata.shared for name, kernel in compiled(forward, every_candidate=every_candidate)}
    assert len(used) >= 3
    assert {name: size for name, size in used.items() if size > 1024 * LIMITS_KB[forward.device.arch]} == {}


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(("dtype", "d"), [("float16", 64), ("bfloat16", 128), ("bfloat16", 256), ("float32", 256)])
def test_every_candidate_fits_shared_memory(arch, dtype, d):
    assert_fits(problem(arch, Spec(mask=masks.causal()), d=d, dtype=dtype), every_candidate=True)


@pytest.mark.parametrize("arch", DEVICES)
def test_every_feature_compiles(arch):
    layout = Packed(Shaped(9), Shaped(9, dtype="int64"), Shaped(8), Shaped(8))
    mask = (
        masks.chunks(100) & masks.segments(Shaped(2048, dtype="int64")) & masks.key_padding(Shaped(2048, dtype="bool"))
    )
    spec = Spec(
        layout=layout, mask=mask, align="end", softcap=30, sinks=Shaped(14, dtype="bfloat16"), out_dtype="float32"
    )
    assert_fits(problem(arch, spec, d=72, d_v=46, hq=14, hk=2))


def every_op(s, b, h, i, j, table, ids):
    x = ops.sin(s) * ops.cos(s) + ops.log(ops.sqrt(abs(s) + 1)) / ops.exp(ops.tanh(s)) + table[(i - j) // 3, h % 5]
    return ops.where((ids[j] ^ i | 1) & 7 == ops.to_int(ops.floor(i / 3)), ops.minimum(x, 2.5), ops.maximum(x, s))


ARRAYS = {
    "score": Spec(score=scores.custom(every_op, Shaped(32, 5, dtype="float32"), Shaped(2048, dtype="int64"))),
    "bias": Spec(
        bias=Shaped(1, 16, 2048, 2048, dtype="float32"),
        mask=masks.array(Shaped(4, 1, 2048, 2048, dtype="bool")),
        dropout=Dropout(0.1, Shaped(2)),
    ),
    "grid": Spec(mask=masks.neighborhood((32, 64), 3) & masks.blocks(Shaped(1, 4, 64, 64, dtype="bool"), 32)),
    "lists": Spec(mask=masks.selected(Shaped(4, 4, 2048, 4), 64)),
}


@pytest.mark.parametrize(
    ("arch", "kind"),
    [*(("sm90", kind) for kind in ARRAYS), ("sm80", "grid"), ("sm100", "bias"), ("sm120", "bias"), ("gfx942", "score")],
)
def test_masks_and_scores_with_arrays_compile(arch, kind):
    assert_fits(problem(arch, ARRAYS[kind], d=128))


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(("sq", "sk", "merge"), [(1, 32768, "combine"), (32768, 64, "add_splits")])
def test_split_walks_compile(arch, sq, sk, merge):
    split = problem(arch, Spec(layout=Dense(kv_lengths=Shaped(1)), scale=-1), b=1, sq=sq, sk=sk, d=32)
    assert f"attnhub_{merge}" in {entry.function.__name__ for _, entry in launches(split, every_candidate=False)}
    assert_fits(split)


@pytest.mark.parametrize("layout", ["bshd", Packed(Shaped(9))])
def test_hopper_kernels_copy_asynchronously_into_warpgroup_matmuls(layout):
    kernels = compiled(problem("sm90", Spec(layout=layout, mask=masks.causal()), d=128))
    main = {name: kernel.asm["ptx"] for name, kernel in kernels if name.split()[0].endswith(("forward", "gradients"))}
    assert len(main) == 3
    for ptx in main.values():
        assert "wgmma.mma_async" in ptx
        assert "cp.async.cg" in ptx  # 16 bytes a thread


def test_a_list_of_blocks_is_searched_once_for_each_row_of_a_tile():
    def comparisons(blocks):
        p = problem("sm90", Spec(mask=masks.selected(Shaped(4, 4, 2048, blocks), 64)), hq=4)
        *_, forward = entries(launcher.forward_program(p, Config(64, 64, 4, 3)))
        return compile_all([forward], p.device)[0].asm["ptx"].count("setp.")

    # A thread has 32 entries, in 2 rows. Each listed block costs a row one comparison, and perhaps a load's guard.
    assert 0 < comparisons(8) - comparisons(4) <= 4 * 2 * 2


@pytest.mark.parametrize(("narrow", "wide"), [(16, 32), (40, 64)])
def test_a_narrow_head_is_not_expected_to_be_faster_unless_memory_bounds_it(narrow, wide):
    def expected(d, sq):
        p = problem("sm90", Spec(), d=d, b=64, sq=sq, sk=16384)
        return min(candidate.microseconds for candidate in configs.candidates(p))

    assert expected(narrow, 2048) == pytest.approx(expected(wide, 2048), rel=0.02)
    assert expected(narrow, 1) < 0.8 * expected(wide, 1)


def paged(arch, dtype="bfloat16", cache="bfloat16", *, d=128, d_v=128, size=16, packed=False, **fields):
    spec = Spec(layout=Paged(Shaped(8, 64), Shaped(8), Shaped(9) if packed else None), **fields)
    q = ArrayInfo.contiguous((999, 16, d) if packed else (8, 1, 16, d), dtype)
    k, v = (ArrayInfo.contiguous((500, size, 4, width), cache) for width in (d, d_v))
    arrays = [ArrayInfo.contiguous(array.shape, array.dtype) for array in spec.arrays]
    return check(spec, q, k, v, arrays, Context("torch", DEVICES[arch]))


INFERENCE = {
    "mixed": {"packed": True, "size": 3, "mask": masks.sliding_window(9), "sinks": Shaped(16, dtype="float32")},
    "mla": {"d": 576, "d_v": 512},
    "fp8 cache": {"cache": FP8, "d": 256, "d_v": 256, "scales": Scales(k=Shaped(4, dtype="float32"))},
    "fp8": {"dtype": FP8, "cache": FP8, "out_dtype": FP8, "mask": masks.key_padding(Shaped(8, 1024, dtype="bool"))},
}


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("kind", INFERENCE)
def test_inference_compiles_or_is_declined(arch, kind):
    p = paged(arch, **INFERENCE[kind])
    if (arch, kind[:3]) == ("sm80", "fp8"):
        assert reasons_against(Triton.capabilities, p)
    else:
        assert_fits(p, every_candidate=True)


def test_lengths_batch_and_numbers_do_not_change_the_kernel():
    def kernels(b, length, window, scale):
        forward = problem("sm90", Spec(mask=masks.sliding_window(window), scale=scale), b=b, sq=length, sk=length)
        entry, *_ = entries(launcher.forward_program(forward, configs.Config(64, 64, 4, 3)))
        return entry.function, entry.types, entry.aligned, entry.static

    calls = [(1, 4096, 1, 1.0), (16, 4097, 16, 0.5), (3, 70001, 1000, 0.01), (4096, 1, 7, 2.0)]
    assert len({kernels(*call) for call in calls}) == 1


def test_disk_cache_keys_do_not_depend_on_the_order_of_calls():
    script = (
        "import sys, test_triton_compiles as t\n"
        "calls = {'dense': t.Spec(), 'packed': t.Spec(layout=t.Packed(t.Shaped(9)))}\n"
        "found = [t.launches(t.problem('sm90', calls[name]), every_candidate=False) for name in sys.argv[1:]]\n"
        "print(sorted(entry.function.cache_key for each in found for _, entry in each))"
    )
    here = os.path.dirname(__file__)
    first, second = (
        subprocess.run([sys.executable, "-c", script, *order], cwd=here, capture_output=True, check=True).stdout
        for order in (["dense", "packed"], ["packed", "dense"])
    )
    assert first == second != b"[]\n"
