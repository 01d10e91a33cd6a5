"""attention under torch.compile and torch.export, and on tensors that have no contents."""

import functools
import math

import pytest
import torch
from dispatch_toys import Toy, install, output, python  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, SpecError, masks, ops, scores
from attnhub.frameworks import torch_operators, torch_private

CAUSAL = Spec(mask=masks.causal())


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def inputs(tokens=6, b=2):
    """q, k, v and a float for each head."""
    generator = torch.Generator().manual_seed(tokens)
    shapes = [(b, tokens, 4, 8), (b, tokens, 2, 8), (b, tokens, 2, 8), (4,)]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def results(function, *sizes):
    leaves = inputs(*sizes)
    out, lse = function(*leaves)
    return out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), leaves, materialize_grads=True)


def model_of(build):
    return lambda q, k, v, x: attnhub.attention(build(q, x), q.sin(), k, v, return_lse=True)


def assert_compiles_once(function, shapes=((6, 3), (9, 5)), fullgraph=True):
    """And gives the eager results, at these lengths and batch sizes."""
    compiled = torch.compile(function, backend="aot_eager", fullgraph=fullgraph, dynamic=True)
    for n, sizes in enumerate(shapes):
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            torch.testing.assert_close(results(compiled, *sizes), results(function, *sizes))


def documents(q):
    return torch.arange(q.shape[1]) // 3


def near(b, h, i, j, ids, *, kv_len):
    keep = (ids[i] == ids[j]) & (abs(i - j) <= kv_len // 2)
    keep |= ~(5 > 1 + i) ^ (-divmod(j, 4)[1] != 1 - 2**h % len(ids))  # noqa: SIM300
    return keep


BUILT_INSIDE = {
    "built-in masks": lambda q, x: Spec(
        mask=masks.sliding_window(q.shape[1] // 2) & masks.segments(documents(q)) | ~masks.prefix(4), sinks=x
    ),
    "numbers": lambda q, x: CAUSAL.replace(q_offset=q.shape[1] - 3, scale=1 / math.sqrt(q.shape[-1]), softcap=2.0),
    "lengths and dropout": lambda q, x: Spec(
        layout=Dense(lengths=torch.full(q.shape[:1], q.shape[1])),
        dropout=Dropout(0.25, 2**63 + 5),
        out_dtype=torch.float64,
    ),
    "bias and alibi": lambda q, x: Spec(bias=q[:, None, None, :, 0, 0], score=scores.alibi(x)),
    "custom mask": lambda q, x: Spec(
        mask=masks.custom(near, documents(q)) | masks.custom(lambda b, h, i, j: j <= q.shape[1] - 5)
    ),
    "custom score": lambda q, x: Spec(
        score=scores.custom(
            lambda s, b, h, i, j, w, n: ops.where(i < n, ops.tanh(s) * w[h], if_false=s - ops.log(2.0)), x, 3
        )
    ),
}


@pytest.mark.parametrize("name", BUILT_INSIDE)
def test_a_spec_built_inside_takes_one_graph_for_all_shapes(name):
    assert_compiles_once(model_of(BUILT_INSIDE[name]))


def test_a_length_that_depends_on_data_compiles():
    def function(x, keep):
        kept = x[keep][None]
        return attnhub.attention(CAUSAL, kept, kept, kept)

    x = inputs()[0][0].detach()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, x[:, 0, 0] > -1), function(x, x[:, 0, 0] > -1))


def test_packed_and_batch_axes_compile():
    def packed(q, k, v, x):
        spec = Spec(layout=Packed(torch.arange(q.shape[0] + 1) * q.shape[1]), mask=masks.causal())
        return attnhub.attention(spec, *(x.flatten(0, 1) for x in (q, k, v)), return_lse=True)

    def axes(q, k, v, x):
        return attnhub.attention(Spec(layout="bhsd"), *(x.transpose(1, 2)[None] for x in (q, k, v)), return_lse=True)

    assert_compiles_once(packed)
    assert_compiles_once(axes)


def test_inductor_keeps_the_eager_strides():
    def function(q, k, v, x):
        return attnhub.attention(CAUSAL.replace(sinks=x, softcap=2.0), q, k, v, return_lse=True)

    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # Probing the C++ compiler takes a minute.
        found, expected = (results(one) for one in (torch.compile(function, fullgraph=True, dynamic=True), function))
    torch.testing.assert_close(found, expected, check_stride=True)


def test_a_spec_from_outside_is_guarded_and_its_integers_turn_dynamic():
    counter = CompileCounterWithBackend("eager")
    compiled, qkv = torch.compile(attnhub.attention, backend=counter, fullgraph=True), inputs()[:3]
    customs = [masks.custom(lambda b, h, i, j: i >= j), masks.custom(lambda b, h, i, j: i <= j)]
    for spec in [Spec(mask=mask) for mask in customs] + [CAUSAL.replace(q_offset=n) for n in range(2, 14)]:
        torch.testing.assert_close(compiled(spec, *qkv), attnhub.attention(spec, *qkv))
    assert counter.frame_count <= 4


def test_what_a_custom_function_captures_is_read_on_each_call():
    class Model(torch.nn.Module):
        reach = 1

        def forward(self, q, k, v):
            mask = masks.custom(lambda b, h, i, j: abs(i - j) <= self.reach)
            return attnhub.attention(Spec(mask=mask), q, k, v), mask

    model, qkv = Model(), inputs()[:3]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for model.reach in (1, 3):
        out, escaped = compiled(*qkv)
        torch.testing.assert_close([out, attnhub.attention(Spec(mask=escaped), *qkv)], [model(*qkv)[0]] * 2)


def test_a_custom_function_that_breaks_the_graph_still_runs_or_is_refused():
    def breaking(s, b, h, i, j):
        torch._dynamo.graph_break()
        return ops.tanh(s) * ops.exp(1.0)

    assert_compiles_once(model_of(lambda q, x: Spec(score=scores.custom(breaking))), [(6, 2)], fullgraph=False)
    wrong = model_of(lambda q, x: Spec(mask=masks.custom(lambda b, h, i, j: i > 0 and j > 0)))
    with pytest.raises(SpecError, match="Use & for `and`"):
        torch.compile(wrong, backend="eager")(*inputs())


def test_use_and_the_variable_name_a_compiled_calls_backend_in_both_passes(install, monkeypatch):  # noqa: F811
    toy = install(Toy(estimates={None: 1e9}))
    compiled = torch.compile(model_of(lambda q, x: CAUSAL), backend="aot_eager", fullgraph=True)
    results(compiled)
    assert not toy.bound
    with attnhub.use("toy"):
        out, _ = compiled(*inputs())
    out.sum().backward()
    assert [which for which, _ in toy.bound] == ["forward", "backward"]
    monkeypatch.setenv("ATTNHUB_BACKEND", "flash")
    with pytest.raises(SpecError, match="flash"):
        compiled(*inputs())


def test_compiled_autocast_and_drawn_seeds():
    def function(q, k, v):
        return attnhub.attention(Spec(dropout=Dropout(0.5)), q, k, v)

    compiled, qkv, outs = torch.compile(function, backend="aot_eager", fullgraph=True), inputs()[:3], []
    with torch.autocast("cpu", torch.bfloat16):
        for one in (function, compiled):
            torch.manual_seed(0)
            outs += [one(*qkv), one(*qkv)]
    torch.testing.assert_close(outs[2:], outs[:2])
    assert outs[2].dtype == torch.bfloat16 and not outs[2].equal(outs[3])


def test_attention_backward_and_torch_func_compile():
    def by_hand(q, k, v, x):
        spec = CAUSAL.replace(sinks=x)
        out, lse = attnhub.attention(spec, q, k, v, return_lse=True)
        return attnhub.attention_backward(spec, q, k, v, out, lse, 2 * out)[:4]

    loss = lambda q, k, v, x: attnhub.attention(CAUSAL.replace(sinks=x), q, k, v).square().sum()  # noqa: E731
    leaves = [x.detach() for x in inputs()]
    for function in (by_hand, torch.func.grad(loss, (0, 1, 2, 3))):
        torch.testing.assert_close(
            torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves), by_hand(*leaves)
        )
    mapped = torch.func.vmap(lambda x: attnhub.attention(CAUSAL, x, x, x))
    torch.testing.assert_close(torch.compile(mapped, backend="aot_eager", fullgraph=True)(leaves[0]), mapped(leaves[0]))


def test_a_wrong_call_names_its_cause_while_it_is_traced():
    q, k, v, _ = inputs()
    with pytest.raises(Exception, match="does not divide"):
        torch.compile(attnhub.attention, backend="eager", fullgraph=True)(CAUSAL, q[:, :, :3], k, v)


class Exported(torch.nn.Module):
    def forward(self, spec, q, k, v):
        mask = spec.mask & masks.custom(lambda b, h, i, j: j != 1)
        return attnhub.attention(spec.replace(mask=mask, q_offset=k.shape[1] - 3), q, k, v)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_new_lengths_and_is_differentiable(strict, tmp_path):
    def arguments(tokens):
        *qkv, sinks = inputs(tokens)
        return CAUSAL.replace(sinks=sinks, softcap=3.0), *qkv

    tokens = {1: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(Exported(), arguments(6), dynamic_shapes=([None], *[tokens] * 3), strict=strict)
    program.example_inputs = None
    torch.export.save(program, tmp_path / "saved.pt2")
    spec, *qkv = arguments(9)
    outs = [one(spec, *qkv) for one in (Exported(), torch.export.load(tmp_path / "saved.pt2").module())]
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.square().sum(), [*qkv, spec.sinks])) for out in outs])


def test_a_new_process_loads_a_saved_program_and_compiles_its_first_call(tmp_path):
    q = inputs()[0].detach()
    module = type("Plain", (torch.nn.Module,), {"forward": lambda _, x: attnhub.attention(Spec(), x, x, x)})()
    torch.export.save(torch.export.export(module, (q,)), tmp_path / "saved.pt2")
    code = """
        import sys, attnhub, torch
        x = torch.ones(2, 6, 4, 8)
        loaded = torch.export.load(sys.argv[1]).module()(x)
        compiled = torch.compile(attnhub.attention, backend="eager", fullgraph=True)(attnhub.Spec(), x, x, x)
        print(loaded.mean().item(), compiled.mean().item())
    """
    assert [*map(float, output(python(code, tmp_path / "saved.pt2")).split())] == pytest.approx([1, 1])


def test_operators_pass_opcheck():
    leaves = inputs()
    site = torch_operators.site_of(CAUSAL.replace(sinks=leaves[3], q_offset=2, softcap=2.0), None, None)
    torch.library.opcheck(torch.ops.attnhub.forward, (leaves, True, *site))
    plain = [x.detach() for x in leaves]
    out, lse = torch.ops.attnhub.forward(plain, True, *site)
    torch.library.opcheck(torch.ops.attnhub.backward, (plain, [out, lse, out.clone()], [True], *site))


def test_a_tracer_of_real_tensors_and_selective_checkpointing_see_the_operator():
    function, seen = model_of(lambda q, x: CAUSAL.replace(sinks=x)), []
    traced = make_fx(function)(*(x.detach().cos() for x in inputs()))
    assert "attnhub.forward" in traced.code
    torch.testing.assert_close(results(traced), results(function))

    def policy(_, operator, *args, **kwargs):
        seen.append(operator)
        return CheckpointPolicy.MUST_SAVE if operator.namespace == "attnhub" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    found = results(functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts))
    torch.testing.assert_close(found, results(function))
    assert torch.ops.attnhub.forward.default in seen


@pytest.mark.parametrize("mode", [functools.partial(torch.device, "meta"), FakeTensorMode])
def test_meta_and_fake_tensors_give_shapes_and_are_checked(mode):
    with mode():
        q, k, v = (torch.empty(2, 2**20, *rest, requires_grad=True) for rest in ((4, 8), (2, 8), (2, 16)))
        out, lse = attnhub.attention(CAUSAL.replace(out_dtype=torch.float16), q, k, v, return_lse=True)
        assert (out.shape, out.dtype, lse.shape) == ((2, 2**20, 4, 16), torch.float16, (2, 4, 2**20))
        assert torch.autograd.grad(out.sum(), v)[0].shape == v.shape
        with pytest.raises(SpecError, match="does not divide"):
            attnhub.attention(CAUSAL, k, q, q)


def test_private_kernel_is_next():
    seen = []
    with torch.library._scoped_library("attnhub_test", "DEF") as library:
        library.define("probe(Tensor x) -> ()")
        library.impl(
            "probe", lambda keys, x: seen.append(torch_private.kernel_is_next(keys)), "Autograd", with_keyset=True
        )
        for x in (torch.ones(1), torch.ones(1, device="meta"), FakeTensorMode().from_tensor(torch.ones(1))):
            torch.ops.attnhub_test.probe(x)
    assert seen == [True, False, False]


def test_private_hint():
    seen = []
    make_fx(lambda x: seen.append(x.shape[0]) or x, tracing_mode="symbolic")(torch.zeros(5))
    assert [type(seen[0]), *map(torch_private.hint, (seen[0], seen[0] / 2, 3))] == [torch.SymInt, 5, 2.5, 3]


def test_private_follow_operators_leaves_other_objects_alone():
    class Box:
        def __invert__(self):
            return 2

    assert torch.compile(lambda x: (~x, ~masks.causal()), backend="eager", fullgraph=True)(torch.tensor(0)) == (
        -1,
        ~masks.causal(),
    )
    assert torch.compile(lambda x: x * ~Box(), backend="eager")(torch.ones(())) == 2


def test_private_never_compile():
    def inner():
        return torch.ones(1) + torch.compiler.is_dynamo_compiling()

    def outer():
        torch._dynamo.graph_break()
        return inner()

    torch_private.never_compile(outer)
    assert torch.compile(lambda: outer(), backend="eager")() == 1
