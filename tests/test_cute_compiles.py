"""The CuTe kernels compile for sm_90a, from torch and from JAX, and are kept on disk. No GPU is needed."""

import dataclasses
import re
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("cutlass")

import jax
import jax.numpy as jnp
import numpy as np
import triton
from cute_calls import CALLS
from cutlass.cutlass_dsl import CuTeDSL

import attnhub
from attnhub import Spec, masks, scores
from attnhub.backends.common.graphs import has_lists
from attnhub.backends.cute import Cute, configs, launcher
from attnhub.backends.cute.dilation import by_remainder
from attnhub.backends.cute.kernels.graph import kind_of
from attnhub.backends.cute.kernels.steps import NUMBER
from attnhub.backends.cute.schedule import static_for
from attnhub.backends.cute.strips import in_strips
from attnhub.dispatch import store
from attnhub.dispatch.choice import choose
from attnhub.frameworks.cute import compiler
from attnhub.frameworks.cute.outline import outline
from attnhub.plugin import FP8, ArrayInfo, Device, Host, key_ranges, reasons_against
from attnhub.spec.check import Context, check, for_backward
from attnhub_conformance.drivers import load_driver
from attnhub_conformance.drivers.base import Form
from attnhub_conformance.trial import Trial

H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "sm90", 132)
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def problem(d=64, d_v=None, b=64, s=2048, device=H100, dtype="bfloat16", mask=None, hk=8):
    shapes = (8, d), (hk, d), (hk, d_v or d)
    q, k, v = (ArrayInfo.contiguous((b, s, *shape), dtype) for shape in shapes)
    return check(Spec(mask=masks.causal() if mask is None else mask), q, k, v, [], Context("torch", device, lse=True))


def programs(forward):
    backward = for_backward(forward, dlse=False, differentiated=(), own_residuals=True)
    passes = (forward, launcher.forward_program), (backward, launcher.backward_program)
    for p, program in passes[: 1 if forward.without_gradients else 2]:
        yield from ((x.config, program(p, x.config)) for x in configs.candidates(p))


@pytest.mark.parametrize(
    "call",
    [
        {"d": 32, "s": 49},
        {"s": 200},
        {"d": 128},
        {"d": 192, "d_v": 128},
        {"d": 256},
        {"d": 128, "dtype": FP8},
        {"hk": 1, "mask": masks.sliding_window(128)},
        {"mask": masks.neighborhood((32, 64), 6)},
    ],
    ids=lambda call: " ".join(f"{name}={value}" for name, value in call.items()),
)
def test_no_candidate_waits_for_each_matmul(call, tmp_path):
    """ptxas does that, with no more than a remark, when it runs short of registers."""
    for config, program in programs(problem(**call)):
        compiler.compiled(outline(program.launches)[0], f"--keep-cubin --dump-dir {tmp_path}")
        (cubin,) = tmp_path.glob("*.cubin")
        sass = subprocess.run([CUOBJDUMP, "-sass", cubin], capture_output=True, text=True, check=True).stdout
        cubin.unlink()
        matmuls, waits = sass.count("GMMA."), len(re.findall(r"WARPGROUP\.DEPBAR", sass))
        assert 0 < waits < matmuls / 2, config


def test_every_pair_of_head_sizes_fits_shared_memory():
    for d in range(8, 257, 24):
        for d_v in (8, 72, 128, 200, 256):
            for config, program in programs(problem(d, d_v, s=60)):
                used = max((x.kernel.shared + 1024) * x.kernel.resident for x in program.launches)
                assert used <= 228 * 1024, (d, d_v, config)


@pytest.mark.parametrize("own", [False, True])
def test_delta_comes_from_the_weights_only_if_out_and_lse_are_the_calls_own(own):
    backward = for_backward(problem(s=197), dlse=False, own_residuals=own)
    assert any(x.config.dkv.crew for x in configs.candidates(backward)) == own


@pytest.mark.parametrize(("sq", "offered"), [(2**19 - 64, True), (2**19 + 64, False)])
def test_a_chains_steps_can_be_numbered_in_their_flags(sq, offered):
    q, k = (ArrayInfo.contiguous((132, *shape, 8), "bfloat16") for shape in ((sq, 16), (100, 1)))
    backward = for_backward(check(Spec(), q, k, k, [], Context("torch", H100, lse=True)), dlse=False)
    chains = [x.config.dkv for x in configs.candidates(backward) if x.config.dkv.chained]
    assert bool(chains) == offered
    assert all((sq * 16 // chain.step - 1) << NUMBER < 2**31 for chain in chains)


@pytest.mark.parametrize("makes", [("out",), ("dk", "dv")])
def test_strips_see_the_rows_that_the_grid_does_and_keep_the_rest_of_the_mask(makes):
    height, width, radius = 9, 21, 2
    p = problem(b=2, s=height * width, mask=masks.neighborhood((height, width), (radius, 4)) & masks.causal())
    config = next(x.config for x in configs.candidates(p) if x.config.strip)
    cut = in_strips(p, makes, config)
    assert cut.b == 2 * 3
    for slot in range(cut.b):
        tokens = np.arange(cut.sq, dtype=np.int32)[:, None], np.arange(cut.sk, dtype=np.int32)
        (seen,) = Host(cut, ().__getitem__, slot)([cut.mask], dict(zip("ij", tokens, strict=True)))
        (y, x), (key_y, key_x) = (
            (each // across, slot % 3 * 8 + each % across - (across - 8) // 2)
            for each, across in zip(tokens, (cut.sq // height, cut.sk // height), strict=True)
        )
        np.testing.assert_array_equal(seen, (abs(y - key_y) <= radius) & (key_y * width + key_x <= y * width + x))


@pytest.mark.parametrize(("n", "tokens", "period"), [(3, 300, 3), (4, 300, 4), (6, 300, 6), (3, 301, 1), (12, 300, 1)])
def test_a_dilated_window_becomes_a_plain_one_over_each_remainder(n, tokens, period):
    p = problem(b=2, s=tokens, mask=masks.sliding_window(100) & masks.custom(lambda b, h, i, j, n: (i - j) % n == 0, n))
    cut = by_remainder(p)
    assert (cut.b, cut.sq, key_ranges(cut.mask).rest is None) == (2 * period, tokens // period, period > 1)
    i, j = np.arange(cut.sq, dtype=np.int32)[:, None], np.arange(cut.sk, dtype=np.int32)
    (seen,) = Host(cut, ().__getitem__, cut.b - 1)([cut.mask], {"i": i, "j": j})
    far = (i - j) * period
    np.testing.assert_array_equal(seen, (far >= 0) & (far < 100) & (far % n == 0))


def test_lengths_and_batch_sizes_are_not_compiled_in():
    outlines = [[outline(x.launches)[0] for _, x in programs(problem(b=b, s=s))] for b, s in ((64, 2048), (99, 3001))]
    assert outlines[0] == outlines[1]


def test_int64_segment_ids_keep_their_high_bits_in_the_table_of_extremes():
    q, ids = ArrayInfo.contiguous((1, 300, 1, 64), "bfloat16"), ArrayInfo.contiguous((300,), "int64")
    p = check(Spec(mask=masks.segments(jnp.zeros(300))), q, q, q, [ids], Context("torch", H100))
    graphs = static_for(p, ("out",), configs.candidates(p)[0].config).graphs
    assert [kind_of(term).width for term in (*graphs.own_terms, *graphs.other_terms)] == [64, 64]


def described(spec):
    q = ArrayInfo.contiguous((1, 256, 2, 64), "bfloat16")
    infos = [ArrayInfo.contiguous(x.shape, x.dtype.name) for x in spec.arrays]
    return check(spec, q, q, q, infos, Context("torch", H100))


IDS, LISTS = jnp.zeros(256, int), jnp.zeros((1, 2, 256, 3), int)


@pytest.mark.parametrize(
    ("mask", "block", "plateaus"),
    [
        (masks.segments(IDS) & masks.causal(), 1, True),
        (masks.selected(LISTS, 64) & masks.causal(), 64, True),
        (masks.selected(LISTS, 48), 1, True),
        (masks.selected(LISTS, 64) & masks.segments(IDS), 1, True),
        (masks.selected(LISTS, 64) | masks.causal(), 1, False),
        (masks.custom(lambda b, h, i, j, x: x[i] == x[j], IDS * 1.0), 1, False),
    ],
)
def test_columns_share_a_masks_value_only_where_it_cannot_tell_them_apart(mask, block, plateaus):
    p = described(Spec(mask=mask))
    graphs = static_for(p, ("out",), configs.candidates(p)[0].config).graphs
    assert (graphs.key_block, graphs.has_plateaus) == (block, plateaus)


@pytest.mark.parametrize(
    ("score", "bends"),
    [
        (scores.alibi(jnp.ones(2)), 1),
        (scores.custom(lambda s, b, h, i, j: s + (j - i) * 0.25), 0),
        (scores.custom(lambda s, b, h, i, j: s * 2 + j), None),
        (scores.custom(lambda s, b, h, i, j: s + (j - i) * j), None),
        (scores.custom(lambda s, b, h, i, j: s + j // 8), None),
        (scores.custom(lambda s, b, h, i, j: abs(s) + j), None),
        (scores.custom(lambda s, b, h, i, j, x: s + x[j], IDS * 1.0), None),
    ],
)
def test_only_a_linear_score_is_worked_out_from_its_ends(score, bends):
    p = described(Spec(score=score))
    found = static_for(p, ("out",), configs.candidates(p)[0].config).graphs.bends
    assert (None if found is None else len(found)) == bends


@pytest.mark.parametrize("group", [1, 4, 16])
def test_long_calls_with_short_lists_stay_with_the_fused_kernels(group):
    """Every backend's time there grows with the range of keys, and an estimate that did not would win."""
    q, k = (ArrayInfo.contiguous((1, 2**17, heads, 128), "bfloat16") for heads in (group, 1))
    lists = ArrayInfo.contiguous((1, 1, 2**17, 3), "int32")
    p = check(Spec(mask=masks.selected(LISTS, 32)), q, k, k, [lists], Context("jax", H100, lse=True))
    for each in (p, for_backward(p, dlse=False)):
        assert choose(each, None).backend.name in ("triton", "cute")


def test_a_neighbourhood_off_its_grid_is_not_costed_as_lists():
    assert not has_lists(described(Spec(mask=masks.neighborhood((20, 20), 2))))
    assert has_lists(described(Spec(mask=masks.selected(LISTS, 64))))


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr("attnhub.frameworks.jax.described", lambda _: H100)
    monkeypatch.setattr("attnhub.frameworks.jax_devices.target", lambda *_: H100)
    # From 4.9 on, the DSL lowers from JAX only for the GPU that it believes to be present.
    monkeypatch.setattr(CuTeDSL._get_dsl().envar, "arch", "sm_90a")


@pytest.mark.parametrize(
    "name",
    [
        "few_keys",
        "packed_with_gaps",
        "mask_by_head",
        "every_hook",
        "dilated",
        "dilated_by_three",
        "small_pages",
        "fp8_in_pages",
        "few_queries",
        "short_sequences",
        "bias_in_tiles",
        "fp8_cache",
        "image",
        "short_window",
        "learned_bias",
        "listed_blocks",
    ],
)
def test_calls_lower_from_jax(name, on_an_h100):
    """This fails if what `mlir_private.py` uses of the DSL moves."""
    call, driver = CALLS[name], load_driver("jax", "cpu")
    with driver.settings([call]):
        bound = driver.bind(call, "cute", Form.GRADIENTS if call.loss else Form.OUT)
        text = bound.trace(Trial(driver, "cute").put(call)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @CuteDSL") == 1 + bool(call.loss)


def test_it_lowers_for_one_shard_under_shard_map(on_an_h100):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("b",))
    local = jax.shard_map(
        lambda x: attnhub.attention(Spec(), x, x, x, backend="cute"),
        mesh=mesh,
        in_specs=jax.P("b"),
        out_specs=jax.P("b"),
    )
    text = jax.jit(local).trace(jnp.ones((2, 8, 1, 8), jnp.bfloat16)).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"@CuteDSL.*tensor<1x8x1x8xbf16>", text)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"device": H100._replace(arch="sm100")}, "does not run on sm100"),
        ({"dtype": "float32"}, "does not take float32"),
        ({"d": 60}, "does not take head size 60"),
    ],
)
def test_it_declines_with_the_reason(changes, reason):
    assert reasons_against(Cute.capabilities, problem(**changes)) == [reason]


def test_a_missing_package_is_named_with_its_command():
    declared = dataclasses.replace(Cute.capabilities[0], packages={"absent": Cute.capabilities[0].packages["cutlass"]})
    assert declared.reasons(problem()) == ["needs absent: pip install 'attnhub[cute]'"]


def test_the_disk_cache_is_reused_and_survives_damage(monkeypatch, tmp_path):
    fixed = outline(next(programs(problem()))[1].launches)[0]
    once, compiles = compiler.compiled(fixed), []
    monkeypatch.setattr(compiler, "compiled", lambda _: compiles.append(1) or once)

    def compiles_in_a_new_process():
        compiles.clear()
        assert callable(compiler.function_for.__wrapped__(fixed))
        return len(compiles)

    monkeypatch.setenv("ATTNHUB_CACHE_DIR", str(tmp_path))
    assert [compiles_in_a_new_process(), compiles_in_a_new_process()] == [1, 0]
    (path,) = store.kernels_folder().iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert [compiles_in_a_new_process(), compiles_in_a_new_process()] == [1, 0]
    monkeypatch.setenv("ATTNHUB_CACHE_DIR", str(path))  # a file, under which nothing can be made
    assert compiles_in_a_new_process() == 1
