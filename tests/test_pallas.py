"""The Mosaic GPU kernels: run in the interpreter against the conformance suite's oracle, and lowered for an H100.

Each interpreted call compiles for seconds, so these few stand in for the suite's cases, with many features each.
"""

import dataclasses
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnhub
from attnhub import Packed, Spec, masks
from attnhub.backends.pallas import Pallas, configs, launcher
from attnhub.backends.pallas.walks import Walks
from attnhub.plugin import Capabilities, Device, reasons_against
from attnhub.spec.check import for_backward
from attnhub_conformance import Array, Call, Dropout, Noise, mask, reproduce, score
from attnhub_conformance.cases.parts import CAUSAL, packed, runs, sinks
from attnhub_conformance.drivers import load_driver
from attnhub_conformance.drivers.base import Form
from attnhub_conformance.trial import Trial

H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "sm90", 132)
CALLS = {
    "one_tile_of_keys": Call(520, 77, d=46, scale=-0.3, out_dtype="float32", layout="bhsd"),
    "packed_with_gaps": packed(
        Call(0, 0, group=2, d=72, dtype="bfloat16", mask=CAUSAL, sinks=sinks(2), loss="both"), (3, 0, 150, 60), spare=9
    ).but(lengths=(2, 0, 141, 60), index_dtype="int64"),
    "wide_heads": Call(100, 140, d=256, d_v=136, mask=mask("window", 50, 3), align="end", softcap=4.0),
    "listed_tiles": Call(
        140,
        140,
        d=32,
        mask=mask("segments", runs([(4, 128), (1, 12)])),
        score=score("custom", "every_op", 0.7),
        bias=Noise((140, 140), "float16", fills=(-65504.0,), patch=30),
        dropout=Dropout(0.25, 7),
    ),
}


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr("attnhub.frameworks.jax.described", lambda _: H100)
    monkeypatch.setattr("attnhub.frameworks.jax_devices.target", lambda *_: H100)


@pytest.mark.parametrize("name", CALLS)
def test_interpreted_kernels_match_the_oracle(name, quick_compiles):
    assert 0 < reproduce(CALLS[name], "pallas", "torch" if name == "packed_with_gaps" else "jax", "cpu") <= 1


def test_an_interpreter_with_too_few_threads_raises_and_does_not_hang():
    code = (
        "import attnhub, jax; x = jax.numpy.ones((1, 1, 1, 8), 'float16'); attnhub.attention(attnhub.Spec(), x, x, x)"
    )
    variables = {"PJRT_NPROC": "2", "JAX_NUM_CPU_DEVICES": "1", "ATTNHUB_INTERPRET": "1", "ATTNHUB_BACKEND": "pallas"}
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, timeout=120)
    assert b"Set PJRT_NPROC=8" in result.stderr


@pytest.mark.parametrize(
    "call",
    [
        *CALLS.values(),
        Call(
            20, 20, mask=mask("array", Noise((20, 20), "bool", 0, 2)), score=score("alibi", Array((0.5,), "float32"))
        ).but(frozen=True),
    ],
    ids=[*CALLS, "boolean_array"],
)
def test_both_passes_lower_for_hopper(call, on_an_h100):
    """This fails if what `mosaic_private.py` uses of JAX moves."""
    driver = load_driver("jax", "cpu")
    with driver.settings([call]):
        traced = driver.bind(call, "pallas", Form.GRADIENTS).trace(Trial(driver, "pallas").put(call))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu_v2") == 2


def test_it_lowers_for_one_shard_under_shard_map(on_an_h100):
    def loss(x):
        return attnhub.attention(Spec(mask=masks.causal()), x, x, x, backend="pallas").sum(dtype=jnp.float32)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("b",))
    local = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=jax.P("b"), out_specs=jax.P("b"))
    text = jax.jit(local).trace(jnp.ones((2, 8, 1, 8), jnp.bfloat16)).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"@mosaic_gpu_v2.*tensor<1x8x1x8xbf16>", text)) == 2


def problem(spec, s=512, d=64, d_v=None):
    q, v = (jnp.zeros((*[1] * (not isinstance(spec.layout, Packed)), s, 1, n), jnp.bfloat16) for n in (d, d_v or d))
    return dataclasses.replace(attnhub.explain(spec, q, q, v).problem, device=H100)


@pytest.mark.parametrize(("d", "d_v"), [(64, 64), (128, 128), (192, 192), (256, 192), (256, 256)])
def test_the_largest_tiles_fit_shared_memory(d, d_v):
    """Mosaic refuses to lower a kernel that takes more."""
    forward = problem(Spec(layout=Packed(np.array([0, 512], np.int32))), d=d, d_v=d_v)
    backward = for_backward(forward, dlse=False, differentiated=())
    q, k, v, out, lse, offsets = (
        jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in (forward.q, forward.k, forward.v, forward.out, forward.lse, *forward.arrays)
    )
    for p, run, more in ((forward, launcher.run_forward, ()), (backward, launcher.run_backward, (out, lse, out, None))):
        traced = jax.jit(functools.partial(run, p, configs.candidates(p)[0].config)).trace(q, k, v, [offsets], *more)
        assert "@mosaic_gpu_v2" in traced.lower(lowering_platforms=("cuda",)).as_text()


def tables(spec, backward=False):
    p = problem(spec)
    p = for_backward(p, dlse=False, differentiated=()) if backward else p
    return jax.jit(lambda arrays: Walks(p, arrays, 128, 128).tables())(list(spec.arrays))


def test_a_walk_starts_at_the_first_visible_token(quick_compiles):
    spec = Spec(mask=masks.window(60, 0))
    assert tables(spec).walks[0, :, :2].tolist() == [[0, 1], [64, 2], [192, 2], [256, 2]]  # The last may not overrun.
    assert tables(spec, backward=True).walks[0, :, :2].tolist() == [[0, 2], [128, 2], [256, 2], [384, 1]]


def test_a_list_leaves_out_hidden_tiles_and_marks_partial_ones(quick_compiles):
    found = tables(Spec(mask=masks.segments(np.repeat(np.int32([7, 1, 2, 7]), [128, 128, 192, 64]))))
    lists = [
        [divmod(x, 2) for x in row[:steps]]
        for row, steps in zip(found.lists[0].tolist(), found.walks[0, :, 1], strict=True)
    ]
    assert lists == [[(0, 0), (3, 1)], [(1, 0)], [(2, 0), (3, 1)], [(0, 1), (2, 1), (3, 1)]]


def test_from_torch_it_runs_only_when_named(monkeypatch):
    monkeypatch.setattr("attnhub.dispatch.capabilities._installed", lambda module: True)
    from_torch = dataclasses.replace(problem(Spec()), framework="torch")
    assert reasons_against(Pallas.capabilities, from_torch, named=True) == []
    assert reasons_against(Pallas.capabilities, from_torch, named=False) == ["runs from torch only when named"]


def test_what_cannot_be_captured_cannot_be_chosen():
    with pytest.raises(ValueError, match="must be named_only"):
        Capabilities(dtypes={"float16"}, capturable=False)
