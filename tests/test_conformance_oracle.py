"""The oracle against results that were worked out apart from it."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attnhub
import attnhub_conformance
from attnhub_conformance import Array, Call, Dropout, Noise, OneHot, Pages, Ramp, Scales, mask, score
from attnhub_conformance.arrays import contents
from attnhub_conformance.cases.faults import KNOWN
from attnhub_conformance.cases.pictures import PICTURES
from attnhub_conformance.dtypes import FP8, Stored, rounded
from attnhub_conformance.inputs import inputs, token_rows
from attnhub_conformance.oracle import Attention
from attnhub_conformance.reference import reference
from attnhub_conformance.sequences import batches

READ_TWICE = (((4,), "float64"), ((), "float64"), ((6,), "int32"), ((2,), "float64"))


@pytest.mark.parametrize("name", [name for name in KNOWN if "over_65535" not in name])
def test_oracle_gives_the_stated_results(name):
    call, stated = KNOWN[name]
    call = call.but(d=1) if "long_sums" in name else call  # All dims are alike, and 64 of them take seconds.
    for result, values in stated.items():
        got = reference(call)[result].values
        got = (got if result in ("lse", "dsinks", "dbias") else got[..., call.values.dim]).ravel()
        np.testing.assert_allclose(got, np.broadcast_to(values, got.shape), rtol=1e-6, atol=1e-6, err_msg=result)


@pytest.mark.parametrize(
    "picture", [picture for group in PICTURES.values() for picture in group], ids=lambda p: str(p[0].mask)
)
def test_oracle_draws_the_picture_and_allows_nothing_outside_it(picture):
    call, lines = picture
    out = reference(call)["out"]
    for image in (out.values, out.bound):
        assert ["".join(".#"[int(x > 0)] for x in row[: call.sk]) for row in image[0, :, 0]] == lines


def test_gradients_are_the_slopes_of_out_and_lse():
    call = Call(4, 6, hk=2, d=3, d_v=2, dtype="float64", softcap=1.5, scale=-0.7, loss="both")
    call = call.but(mask=mask("window", 2, 0), q_offset=-1, sinks=Array((0.3, -1.0), "float64"))
    rows, (batch,), step = token_rows(call), batches(call), 1e-6

    def loss(call, rows):
        part = Attention(call, batch, rows)
        results = part.results()
        return (results["out"] * part.dout).sum() + (results["lse"] * part.dlse).sum()

    for name in "qkv":
        direction = np.random.default_rng(0).standard_normal(rows[name].values.shape)
        up, down = (rows | {name: Stored(rows[name].values + h * direction, "float64")} for h in (step, -step))
        slope = (reference(call)[f"d{name}"].values[0] * direction).sum()
        assert slope == pytest.approx((loss(call, up) - loss(call, down)) / (2 * step), rel=1e-6)
    up, down = (call.but(sinks=Array((0.3 + h, -1.0), "float64")) for h in (step, -step))
    assert reference(call)["dsinks"].values[0] == pytest.approx(
        (loss(up, rows) - loss(down, rows)) / (2 * step), rel=1e-6
    )


@pytest.mark.parametrize(
    "function",
    [
        score("custom", "every_op", 0.7),
        score("custom", "undefined_ahead"),
        score("custom", "t5", Noise((12, 2), "float64")),
        score("alibi", Noise((1, 2), "float64")),
        score("custom", "reads_twice", *(Noise(n, dtype) for n, dtype in READ_TWICE)),
    ],
    ids=repr,
)
def test_gradients_through_a_score_a_bias_and_dropout_are_slopes(function):
    call = Call(6, 6, hk=2, d=3, dtype="float64", softcap=4.0, mask=mask("causal"), loss="both", score=function)
    call = call.but(bias=Noise((1, 2, 1, 6), "float64"), dropout=Dropout(0.3, 1))
    rows, (batch,) = token_rows(call), batches(call)

    def loss(name, change):
        moved, given = call, rows
        if name in rows:
            given = rows | {name: Stored(rows[name].values + change[0], "float64")}
        else:
            values = contents(call.learned()[name]) + change
            array = Array(tuple(values.ravel()), "float64", shape=values.shape)
            args = tuple(array if name == f"score.{n}" else arg for n, arg in enumerate(function.args))
            moved = call.but(score=score(function.kind, *args), bias=array if name == "bias" else call.bias)
        part = Attention(moved, batch, given)
        return (part.results()["out"] * part.dout).sum() + (part.results()["lse"] * part.dlse).sum()

    for name in (*"qkv", *call.learned()):
        gradient = reference(call)[f"d{name}"].values
        step = 1e-7 * np.random.default_rng(0).standard_normal(gradient.shape)
        assert (gradient * step).sum() == pytest.approx((loss(name, step) - loss(name, -step)) / 2, rel=1e-5), name


def test_tolerance_grows_with_a_scores_slope_and_its_rounding():
    plain = Call(1, 1, dtype="float32", scale=1.0, values=Ramp(q=1.0, k=(3,)))
    f, unit = 2**-22 * 4, 2**-22
    biased = reference(plain.but(bias=Array((1000.0,), "float32", rows=1)))["lse"]
    np.testing.assert_allclose(biased.bound, 2 * f + 2 * unit * 1003 + unit * 1003)
    zero = Array((0.0,), "float32")
    steep = plain.but(score=score("custom", "reads_twice", zero, Array(50.0, "float32"), Array((0,)), zero))
    np.testing.assert_allclose(reference(steep)["lse"].bound, 50 * 2 * f + 2 * unit * 150 + 3 * unit * 150)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_share_independently_along_every_axis(rate):
    call = Call(64, 64, b=8, hk=8, values=OneHot())
    kept, other_seed = (reference(call.but(dropout=Dropout(rate, n)))["out"].values > 0 for n in (0, 2**32))
    assert kept.mean() == pytest.approx(1 - rate, abs=0.004)
    for other in (other_seed, *(np.roll(kept, 1, axis) for axis in range(4))):
        assert (kept & other).mean() == pytest.approx((1 - rate) ** 2, abs=0.005)


def test_functions_use_every_op():
    source = Path(attnhub_conformance.__file__).with_name("functions.py").read_text()
    assert [name for name in attnhub.ops.__all__ if f"ops.{name}(" not in source] == []


def test_oracle_agrees_with_torchs_own_attention_on_grouped_heads():
    torch = pytest.importorskip("torch")
    call = Call(5, 7, b=2, hk=2, group=3, dtype="float64", layout="bhsd", mask=mask("causal"), align="start")
    q, k, v, dout = (torch.tensor(inputs(call)[name].values, requires_grad=True) for name in ("q", "k", "v", "dout"))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    for name, got in zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, (q, k, v), dout)), strict=True):
        np.testing.assert_allclose(got.detach(), reference(call)[name].values, atol=1e-12)


def test_rounding_to_bfloat16_is_torchs():
    torch = pytest.importorskip("torch")
    values = np.float32([*np.random.default_rng(0).standard_normal(999) * 1e3, 1 + 2**-8, 1 + 3 * 2**-8, 0, math.inf])
    np.testing.assert_array_equal(rounded(values, "bfloat16"), torch.tensor(values).bfloat16().double())


def test_rounding_to_fp8_is_torchs_and_saturates():
    torch = pytest.importorskip("torch")
    values = np.float32([*np.geomspace(1e-4, 448, 999), *np.arange(-64, 64) / 1024, *np.arange(16, 448)])
    np.testing.assert_array_equal(rounded(values, FP8), torch.tensor(values).to(torch.float8_e4m3fn).double())
    assert rounded(np.array([465, -1e9, math.inf]), FP8).tolist() == [448, -448, 448]


def test_fp8_tolerance_is_the_stated_formula():
    call = Call(1, 1, dtype=FP8, scale=1.0, values=Ramp(q=2.0, k=(3,), v=(4,)), scales=Scales(k=-0.5, v=8.0))
    f, logit = 2**-22 * (1 + 3), 8 * 2**-13 * 3
    weight = math.exp(2 * logit) * (1 + 2**-4) - 1
    np.testing.assert_allclose(reference(call)["lse"].bound, 2 * (f + 2**-22 * 3) + logit)
    np.testing.assert_allclose(reference(call)["out"].bound, 32 * (2 * (2**-7 + f) + weight))
    cache = call.but(dtype="float16", kv_dtype=FP8)
    np.testing.assert_allclose(reference(cache)["out"].bound, 32 * 2 * (2**-10 + f), rtol=1e-4)
    out = reference(cache.but(out_dtype=FP8, scales=Scales(out=-1e3)))["out"]
    assert (out.values == -448).all()
    assert (out.bound == 28).all()


def test_pool_holds_each_key_where_its_table_says_and_nothing_else():
    call = Call(1, 9, b=2, d=1, kv_lengths=(8, 2), values=Ramp(), mask=mask("sliding_window", 4))
    arrays = inputs(call.but(pages=Pages(3, freed=True)))
    table, pool = arrays["page_table"].values, arrays["v"].values[:, :, 0, 0]
    np.testing.assert_array_equal(pool[table[0, 1:]], [[4, 5, 6], [7, 8, math.nan]])
    np.testing.assert_array_equal(pool[table[1, 0]], [1, 2, math.nan])
    assert np.isfinite(pool).sum() == 7
    assert not 0 <= table[0, 0] < len(pool)


def test_tolerance_is_the_stated_formula():
    call = Call(1, 2, dtype="bfloat16", scale=1.0, values=Ramp(q=2.0, k=(-3, -3), v=(1, -3)))
    f, lse = 2**-22 * (1 + 6), math.log(2) - 6
    expected = reference(call)
    np.testing.assert_allclose(expected["out"].bound, 2 * (2**-7 + f) * 2)
    np.testing.assert_allclose(expected["lse"].bound, 2 * (f + 2**-22 * abs(lse)))


@pytest.mark.parametrize(("dtype", "allowed"), [("float16", True), ("bfloat16", True), ("float32", False)])
def test_only_16_bit_inputs_may_use_the_hardware_tanh(dtype, allowed):
    call = Call(1, 1, dtype=dtype, scale=1.0, softcap=8.0, values=Ramp(q=1.0, k=(8,)))
    lse = reference(call)["lse"]
    assert (lse.bound.item() > 2**-11 * lse.values.item()) == allowed
    assert lse.bound.item() < 1.01 * 2**-11 * lse.values.item()


def test_oracle_imports_nothing_from_attnhub_or_a_framework():
    package = Path(attnhub_conformance.__file__).parent
    code = (
        "import sys, types; bare = types.ModuleType('attnhub_conformance'); bare.__path__ = [sys.argv[1]];"
        "sys.modules[bare.__name__] = bare; import attnhub_conformance.reference;"
        "print(sorted({'attnhub', 'torch', 'jax'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, package], text=True).strip() == "[]"
