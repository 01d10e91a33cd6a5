"""Paged caches in torch and JAX: wrong calls, compilers, vmap, sharding, and the calls besides `attention`."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dispatch_toys import Toy, install  # noqa: F401
from jax import P
from torch.utils import _pytree as pytree

import attnhub
from attnhub import Dense, Paged, Scales, Spec, SpecError, UnsupportedError, attention, masks
from attnhub.plugin import FEATURES, INFERENCE_FEATURES, Capabilities

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.filterwarnings("error:attnhub")]
FP8 = torch.float8_e4m3fn
BOTH_KINDS_OF_QUERIES = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])


def arrays(packed=False, seed=0, pages=11, tokens=2):
    """Two sequences, with room for four pages of 3 keys each."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"q": (2 * tokens + 1, 4, 8) if packed else (2, tokens, 4, 8), "k": (pages, 3, 2, 8), "sinks": (4,)}
    shapes |= {"v": shapes["k"], "scale": (2, 2)}
    x = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    x["table"] = torch.randperm(pages, generator=generator)[:8].view(2, 4).int()
    x["kv_lengths"] = torch.randint(3, 13, (2,), generator=generator).int()
    return x | ({"offsets": torch.tensor([0, 1 + seed % 3, 2 * tokens]).int()} if packed else {})


def spec_of(x):
    layout = Paged(x["table"], x["kv_lengths"], x.get("offsets"))
    return Spec(layout=layout, mask=masks.causal(), sinks=x["sinks"], scales=Scales(k=x["scale"], out=0.5))


def call_of(x):
    return spec_of(x), x["q"], x["k"], x["v"]


def run(x, **options):
    return attention(*call_of(x), return_lse=True, **options)


def in_jax(x):
    return {name: jnp.asarray(array.numpy()) for name, array in x.items()}


def close(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(np.asarray(mine), np.asarray(theirs), atol=1e-5, strict=True)


def test_sequences_may_share_pages_and_equal_their_gathered_cache():
    x = arrays()
    x["table"][1, :2] = x["table"][0, :2]
    dense = spec_of(x).replace(layout=Dense(kv_lengths=x["kv_lengths"]), align="end")
    close(run(x), attention(dense, x["q"], *(x[name][x["table"]].flatten(1, 2) for name in "kv"), return_lse=True))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("table", lambda x: x[0], r"page_table has shape \[4\]. Use \[b, pages\]"),
        ("table", lambda x: x[:1], r"page_table has shape \[1, 4\].*\[2, 4\]"),
        ("table", lambda x: x.float(), "page_table has dtype float32.*int32"),
        ("table", lambda x: x * 0 + 11, r"page_table\[0, 0\] is 11, and in use.*\[0, 10\]"),
        ("table", lambda x: x.long() + 2**32, r"page_table\[0, 0\] is 42949673"),
        ("table", lambda x: x.tolist(), "page_table must be"),
        ("kv_lengths", lambda x: None, "kv_lengths must be"),
        ("kv_lengths", lambda x: x[:1], r"kv_lengths has shape \[1\]"),
        ("kv_lengths", lambda x: x * 0 + 13, r"kv_lengths\[0\] is 13.*\[0, 12\]"),
        ("k", lambda x: x[0], r"k has shape \[3, 2, 8\].*\[pages, page size, heads, head size\]"),
        ("v", lambda x: x[:5], "k and v must agree in pages, got 11 and 5"),
        ("v", lambda x: x[:, :2], "k and v must agree in page size"),
        ("q", lambda x: x[0], r"q has shape \[2, 4, 8\].*paged bshd"),
        ("q", lambda x: x[None], r"q has shape \[1, 2, 2, 4, 8\]"),
    ],
)
def test_wrong_call_is_named(name, change, message):
    x = arrays()
    with pytest.raises(SpecError, match=message):
        run(x | {name: change(x[name])})


@pytest.mark.parametrize(
    ("packed", "fields", "message"),
    [
        (False, {"mask": masks.compressed()}, "block"),
        (False, {"mask": masks.compressed(4)}, "q_offset"),
        (False, {"bias": torch.zeros(2, 33)}, r"bias has shape \[2, 33\].*12"),
        (True, {"bias": torch.zeros(5, 12)}, "bias"),
    ],
)
def test_field_that_does_not_fit_a_cache_is_named(packed, fields, message):
    spec, *qkv = call_of(arrays(packed))
    with pytest.raises(SpecError, match=message):
        attention(spec.replace(**fields), *qkv)


def test_new_contents_of_a_table_are_checked_on_a_repeated_call():
    x = arrays()
    planned = attnhub.plan(*call_of(x))
    for _ in range(3):
        planned(*call_of(x))
    x["table"][1, 0] = -1
    with pytest.raises(SpecError, match=r"page_table\[1, 0\] is -1"):
        planned(*call_of(x))


@BOTH_KINDS_OF_QUERIES
def test_spec_is_a_pytree_and_pickles(packed):
    x = arrays(packed)
    spec, *qkv = call_of(x)
    assert [*map(id, pytree.tree_leaves(spec))] == [*map(id, spec.arrays)]
    assert pytree.tree_map(torch.neg, spec.layout).page_table.equal(-x["table"])
    assert jax.tree.map(torch.neg, spec.scales).k.equal(-x["scale"])
    for copy in (pickle.loads(pickle.dumps(spec)), pytree.tree_map(torch.clone, spec), jax.tree.map(torch.clone, spec)):
        close(attention(copy, *qkv, return_lse=True), run(x))


@BOTH_KINDS_OF_QUERIES
def test_one_compiled_graph_builds_its_spec_and_takes_new_sizes(packed):
    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, x in enumerate((arrays(packed, 0, 11, 6), arrays(packed, 1, 17, 7))):
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            close(compiled(x), run(x))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_is_saved_and_takes_new_contents(strict, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, spec, q, k, v):
            return attention(spec, q, k, v, return_lse=True)

    program = torch.export.export(Layer(), call_of(arrays(True)), strict=strict)
    program.example_inputs = None
    torch.export.save(program, tmp_path / "saved.pt2")
    x = arrays(True, seed=1)
    close(torch.export.load(tmp_path / "saved.pt2").module()(*call_of(x)), run(x))


@BOTH_KINDS_OF_QUERIES
def test_meta_tensors_give_shapes_and_a_plan(packed):
    x = arrays(packed)
    meta = {name: array.to("meta") for name, array in x.items()}
    assert [(y.shape, y.dtype) for y in run(meta)] == [(y.shape, y.dtype) for y in run(x)]
    planned, out = attnhub.plan(*call_of(meta)), torch.empty_like(x["q"])
    assert planned(*call_of(x), out=out) is out
    close([out], run(x)[:1])


MAPPED = [("q",), ("q", "table", "kv_lengths", "offsets", "scale"), ("sinks",), ("k", "v", "table"), ("v",)]


@BOTH_KINDS_OF_QUERIES
@pytest.mark.parametrize("names", MAPPED, ids="+".join)
def test_vmap_equals_a_loop(packed, names):
    shared = arrays(packed)
    examples = [{name: x for name, x in arrays(packed, n).items() if name in names} for n in range(3)]
    expected = [torch.stack(results) for results in zip(*(run(shared | x) for x in examples), strict=True)]
    stacked = pytree.tree_map(lambda *x: torch.stack(x), *examples)
    close(torch.vmap(lambda x: run(shared | x))(stacked), expected)
    close(jax.jit(jax.vmap(lambda x: run(in_jax(shared) | x)))(in_jax(stacked)), expected)


@BOTH_KINDS_OF_QUERIES
def test_nested_vmaps_over_pools_and_over_queries(packed):
    x = arrays(packed)
    qs, ks, vs = (torch.stack([arrays(packed, n)[name] for n in range(2)]) for name in "qkv")
    expected = torch.stack(
        [torch.stack([run(x | {"q": q, "k": k, "v": v})[0] for k, v in zip(ks, vs, strict=True)]) for q in qs]
    )
    over_pools = jax.vmap(lambda q, k, v: run(in_jax(x) | {"q": q, "k": k, "v": v})[0], (None, 0, 0))
    close([jax.vmap(over_pools, (0, None, None))(qs.numpy(), ks.numpy(), vs.numpy())], [expected])


def test_page_past_a_mapped_pool_spoils_its_sequence_and_is_not_the_next_pools():
    x = in_jax(arrays())
    pools = {name: jnp.stack([x[name]] * 2) for name in "kv"}
    out, _ = jax.vmap(lambda y: run(x | y))(pools | {"table": jnp.stack([x["table"].at[1, 0].set(11), x["table"]])})
    assert np.isnan(out).all((2, 3, 4)).tolist() == np.isnan(out).any((2, 3, 4)).tolist() == [[0, 1], [0, 0]]


@BOTH_KINDS_OF_QUERIES
def test_jax_vmap_does_not_broadcast_a_shared_pool(packed):
    x = in_jax(arrays(packed, pages=4096))
    function = jax.jit(lambda x, qs: jax.vmap(lambda q: run(x | {"q": q}))(qs))
    memory = function.lower(x, jnp.stack([x["q"]] * 8)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x["k"].nbytes


@BOTH_KINDS_OF_QUERIES
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_heads_and_batch_run_in_place(packed, kind):
    x, mesh = arrays(packed), jax.make_mesh((2, 2), ("b", "h"), (kind, kind))
    parts = {"q": P(None, "h") if packed else P("b", None, "h"), "k": P(None, None, "h"), "v": P(None, None, "h")}
    placed = {name: jax.device_put(y, jax.NamedSharding(mesh, parts.get(name, P()))) for name, y in in_jax(x).items()}
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(placed).compile()
        close(compiled(placed), run(x))
    assert not any(word in compiled.as_text() for word in ("all-gather", "all-to-all", "all-reduce"))


@pytest.mark.parametrize("name", ["q", "k", "sinks"])
def test_gradients_are_refused(name):
    x = arrays()

    def loss(x, leaf):
        return run(x | {name: leaf})[0].sum()

    for attempt in (
        lambda: loss(x, x[name].clone().requires_grad_()).backward(),
        lambda: torch.func.grad(loss, 1)(x, x[name]),
        lambda: jax.grad(loss, 1)(in_jax(x), in_jax(x)[name]),
    ):
        with pytest.raises(UnsupportedError, match="no gradients through Paged"):
            attempt()
    with torch.no_grad():
        assert loss(x, x[name].clone().requires_grad_()) == loss(x, x[name])


@pytest.mark.parametrize("convert", [dict, in_jax])
@pytest.mark.parametrize("tokens", [2, 0])
def test_attention_backward_is_refused(convert, tokens):
    x = convert(arrays(tokens=tokens))
    out, lse = run(x)
    with pytest.raises(UnsupportedError, match="no gradients through Paged"):
        attnhub.attention_backward(*call_of(x), out, lse, out)


@pytest.mark.parametrize(
    ("pool", "result"), [(torch.float16, torch.float16), (torch.float32, torch.float32), (FP8, torch.bfloat16)]
)
def test_under_autocast_q_follows_the_pool_which_is_never_cast_or_copied(install, pool, result):  # noqa: F811
    given = []
    toy = install(Toy(faults={("forward", None): lambda right, *operands: given.extend(operands) or right(*operands)}))
    toy.capabilities = [
        Capabilities(dtypes={"float16", "bfloat16", "float32"}, features=FEATURES | INFERENCE_FEATURES),
    ]
    x = arrays()
    x["k"], x["v"] = torch.stack([x["k"], x["v"]], -1).to(pool).unbind(-1)
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = run(x, backend="toy")
    assert [(y.data_ptr(), y.stride()) for y in given[1:3]] == [(x[n].data_ptr(), x[n].stride()) for n in "kv"]
    torch.testing.assert_close(out, run(x | {"q": x["q"].to(result)})[0], atol=0, rtol=0)


def test_explain_reads_the_cache_and_says_why_there_is_no_backward_pass():
    report = attnhub.explain(*call_of(arrays()))
    assert (report.problem.sk, report.problem.pages.size, report.problem.pages.total) == (12, 3, 11)
    assert "does not support scales" in str(report.rejected["native"])
    assert report.backward is None
    assert "no gradients through Paged" in str(report)


@pytest.mark.parametrize("convert", [dict, in_jax])
def test_tune_remembers_the_forward_pass(install, convert):  # noqa: F811
    toy = install(Toy(estimates={"first": 1e-9, "second": 1.0}))
    toy.capabilities = [Capabilities(dtypes={"float32"}, features=FEATURES | INFERENCE_FEATURES)]
    call = call_of(convert(arrays(True)))
    before = str(attnhub.explain(*call))
    attnhub.tune(*call)
    assert {*toy.bound} == {("forward", "first"), ("forward", "second")}
    assert "this machine" in str(attnhub.explain(*call))
    assert "this machine" not in before


@pytest.mark.parametrize(("packed", "order"), [(False, "bshd"), (False, "bhsd"), (True, "bhsd")])
def test_results_over_parts_of_a_table_merge(packed, order):
    x = arrays(packed)
    q, k, v = (x[name].transpose(1, 2) if order == "bhsd" and x[name].ndim == 4 else x[name] for name in "qkv")
    table, lengths = x["table"], torch.tensor([11, 4])
    layouts = [
        Paged(*part, x.get("offsets"), order=order)
        for part in ((table, lengths), (table[:, :2], lengths.clamp(max=6)), (table[:, 2:], (lengths - 6).clamp(0)))
    ]
    whole, *parts = (attention(Spec(layout=layout), q, k, v, return_lse=True) for layout in layouts)
    close(attnhub.merge(*zip(*parts, strict=True), layout=layouts[0]), whole)


@pytest.mark.parametrize("backend", ["portable", "triton"])
@pytest.mark.parametrize("convert", [dict, in_jax])
@pytest.mark.parametrize(
    ("b", "sq", "entries", "pages"), [(0, 2, 4, 11), (2, 0, 4, 11), (2, 2, 0, 11), (2, 2, 4, 0), (2, 2, 4, 11)]
)
@BOTH_KINDS_OF_QUERIES
def test_empty_batches_tables_pools_and_sequences(monkeypatch, packed, b, sq, entries, pages, convert, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    x = arrays()
    x |= {"q": x["q"][:b, :sq], "table": x["table"][:b, :entries], "kv_lengths": torch.zeros(b).int()}
    x |= {"k": x["k"][:pages] * math.nan, "v": x["v"][:pages] * math.nan, "scale": x["scale"][:b]}
    lse = x["sinks"][:, None].expand(4, b * sq) if packed else x["sinks"][:, None].expand(b, 4, sq)
    if packed:
        x |= {"q": x["q"].flatten(0, 1), "offsets": torch.arange(b + 1).int() * sq}
    close(run(convert(x), backend=backend), (torch.zeros_like(x["q"]), lse))


@pytest.mark.parametrize(("entries", "pages"), [(0, 11), (4, 0)])
def test_length_in_an_empty_table_or_pool_is_out_of_range(entries, pages):
    x = arrays()
    x |= {"table": x["table"][:, :entries], "k": x["k"][:pages], "v": x["v"][:pages]}
    x["kv_lengths"] = torch.tensor([0, 1]).int()
    with pytest.raises(SpecError, match=r"kv_lengths\[1\] is 1"):
        run(x)
    assert np.isnan(jax.jit(run)(in_jax(x))[0]).all((1, 2, 3)).tolist() == [False, True]
