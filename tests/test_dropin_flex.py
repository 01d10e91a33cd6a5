"""The drop-in for FlexAttention. The same functions, written with torch, run on it and on real tensors."""

import functools
import gc
import math
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as original

import attnhub
from attnhub import Spec, SpecError, UnsupportedError, masks
from attnhub.integrations import flex
from attnhub.integrations.flex import mods

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

B, HQ, HK, S = 2, 4, 2, 12


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


Q, K, V = (randn(B, heads, S, 16, seed=n) for n, heads in enumerate((HQ, HK, HK)))
DOCS, LENGTHS = torch.arange(S) // 5, torch.tensor([4, 9])
TABLE, GAIN = randn(HQ, 2 * S).requires_grad_(), randn().requires_grad_()
WINDOW = 3


def causal(b, h, i, j):
    return i >= j


def dense(score_mod=None, mask_mod=None):
    at = torch.cartesian_prod(*map(torch.arange, (B, HQ, S, S))).T
    s = (Q @ K.repeat_interleave(2, 1).mT / 4).flatten()
    s = s if score_mod is None else torch.vmap(score_mod)(s, *at)
    s = s if mask_mod is None else torch.where(torch.vmap(mask_mod)(*at).flatten(), s, -math.inf)
    return s.view(B, HQ, S, S).softmax(-1).nan_to_num() @ V.repeat_interleave(2, 1)


def ours(score_mod=None, mask_mod=None):
    return flex.flex_attention(Q, K, V, score_mod, enable_gqa=True, mask_mod=mask_mod)


MASKS = [
    lambda b, h, i, j: (DOCS[i] == DOCS[j]) & (i - j <= WINDOW),
    lambda b, h, i, j: torch.logical_or(j < LENGTHS[b], torch.logical_not(j > i)),
    lambda b, h, i, j: torch.logical_and((i - j).abs() < 5, i % 2).logical_xor(h.eq(1)),
    lambda b, h, i, j: (torch.tensor(3) <= j) | (LENGTHS[0] - i > j) | (torch.tensor([2]) // (j + 1) == 1),
    lambda b, h, i, j: torch.where(i > 5, j.clamp(2, 7) == j, torch.maximum(i, j).remainder(3).bool()),
    lambda b, h, i, j: torch.div(i - j, 3, rounding_mode="trunc") == torch.fmod(j - 6, 4).long(),
    lambda b, h, i, j: (i > 2) * (j < 9) + (i == j),
    lambda b, h, i, j: ~torch.zeros_like(i, dtype=torch.bool) ^ ((i >> 1) & 1 == j & 1),
    lambda b, h, i, j: DOCS.view(3, 4)[i // 4][i % 4].to(torch.int32) >= DOCS[-j],
    lambda b, h, i, j: torch.tensor(True),
    flex.and_masks(causal, flex.or_masks(lambda b, h, i, j: j < 2, lambda b, h, i, j: DOCS[i] == DOCS[j])),
]
SCORES = [
    lambda s, b, h, i, j: (i - j).to((s * 2).dtype) / 4 + (3 * s).to((i + 1).dtype) + s.to(DOCS[j].dtype),
    lambda s, b, h, i, j: s * GAIN + TABLE[h, i - j],
    lambda s, b, h, i, j: GAIN - s + (j - i) * torch.exp2(-((h + 1) * 8.0 / HQ)),
    lambda s, b, h, i, j: torch.where(i >= j, 3 * torch.tanh(s / 3), -float("inf")),
    lambda s, b, h, i, j: s.masked_fill(j > i + 1, torch.finfo(s.dtype).min),
    lambda s, b, h, i, j: s.where(i > j, TABLE[h][j].to(s.dtype)) + GAIN.where(j > 3, s),
    lambda s, b, h, i, j: F.logsigmoid(s) + F.softplus(s * GAIN) + F.relu(s).square() + s.sigmoid().rsqrt(),
    lambda s, b, h, i, j: torch.add(s, (i - j).double().abs().log1p(), alpha=-2).clamp(min=-3) + s.sign() * s.trunc(),
    lambda s, b, h, i, j: torch.min(s, s.new_full((), 0.5)).sub(j, alpha=0.25) + GAIN / (s.cos() + 2).reciprocal(),
    lambda s, b, h, i, j: torch.zeros_like(s) + 2**s + torch.pow(s.type_as(s), 2).clamp_max(1).neg(),
]


@pytest.mark.parametrize("mask_mod", MASKS)
def test_mask_function_keeps_what_it_keeps_on_tensors(mask_mod):
    for _ in range(2):  # traced, and then perhaps remembered
        torch.testing.assert_close(ours(None, mask_mod), dense(None, mask_mod))


@pytest.mark.parametrize("score_mod", SCORES)
def test_score_function_gives_what_it_gives_on_tensors_with_gradients(score_mod):
    found = []
    for attend in (ours, dense):
        out = attend(score_mod)
        loss = (out * Q).sum() + 0 * (GAIN + TABLE.sum())
        found.append([out, *torch.autograd.grad(loss, (GAIN, TABLE))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("create", [flex.create_block_mask, original.create_block_mask])
def test_call_matches_the_original(create):
    q = Q.transpose(1, 2).contiguous().transpose(1, 2)[:, :, :9]

    def run(attend, create):
        block_mask = create(MASKS[0], B, None, 9, S, "cpu", BLOCK_SIZE=4)
        request = flex.AuxRequest(lse=True)
        return attend(q, K[:1], V[:1], SCORES[3], block_mask, 0.3, True, False, {"BLOCK_M": 16}, return_aux=request)

    (out, aux), (expected, expected_aux) = (
        run(flex.flex_attention, create),
        run(original.flex_attention, original.create_block_mask),
    )
    torch.testing.assert_close((out, aux.lse), (expected, expected_aux.lse))
    assert out.transpose(1, 2).is_contiguous() and aux.max_scores is None


def test_what_is_returned_follows_the_request():
    out, lse = flex.flex_attention(Q, Q, Q, return_lse=True)
    torch.testing.assert_close(lse, (Q @ Q.mT / 4).logsumexp(-1))
    torch.testing.assert_close(flex.flex_attention(Q, Q, Q, return_aux=flex.AuxRequest()), (out, (None, None)))


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_blocks_that_are_not_listed_are_hidden(mask_mod):
    counts, indices = torch.tensor([[[1, 1, 0]]]), torch.tensor([[[[0, 2, 1], [1, 0, 0], [0, 1, 2]]]])
    full = torch.tensor([[[0, 0, 1]]]), torch.ones_like(indices)
    block_mask = original.BlockMask.from_kv_blocks(counts, indices, *full, BLOCK_SIZE=4, mask_mod=mask_mod)
    listed = block_mask.to_dense()[0, 0].bool()
    expected = dense(None, lambda b, h, i, j: listed[i // 4, j // 4] & ((i >= j) | (mask_mod is None)))
    torch.testing.assert_close(flex.flex_attention(Q, K, V, None, block_mask, enable_gqa=True), expected)


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], mods._run
    monkeypatch.setattr(mods, "_run", lambda *args: seen.append(None) or trace(*args))
    return seen


def test_new_closure_over_like_tensors_is_not_traced_again_and_reads_its_own(traces):
    def same_document(first, second):
        return flex.and_masks(causal, lambda b, h, i, j: first[i] == second[j])

    for size in (2, 3, 4):
        mask_mod = same_document(torch.arange(S) // size, torch.arange(S) // (size + 1))
        torch.testing.assert_close(ours(None, mask_mod), dense(None, mask_mod))
    assert len(traces) == 1
    for mask_mod in (same_document(DOCS, DOCS), same_document(DOCS.flip(0), DOCS)):
        torch.testing.assert_close(ours(None, mask_mod), dense(None, mask_mod))


def test_whatever_a_function_captures_is_read_in_every_call(monkeypatch):
    number, listed, named, holder = 1, [1], {"n": 1}, types.SimpleNamespace(n=1)
    scalar, array, module = torch.tensor(1), torch.tensor([1, 1]), types.ModuleType("settings")
    module.n = 1

    def by_default(b, h, i, j, n=1):
        return j < n

    def helper():
        return WINDOW

    def by_import(b, h, i, j):
        import sys

        return j < sys.modules[__name__].WINDOW

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sizes", array)
            self.holder = holder

        def direct(self, b, h, i, j):
            return j < self.sizes[b]

        def by_method(self, b, h, i, j):
            return j < self.size()

        def by_closure(self, b, h, i, j):
            return j < sum(self.holder.n for _ in range(1))

        def by_property(self, b, h, i, j):
            return j < self.computed

        def size(self):
            return self.holder.n

        computed = property(size)

    layer, other = Layer(), types.SimpleNamespace(n=0, inner=holder)
    functions = [
        *(layer.direct, layer.by_method, layer.by_closure, layer.by_property),
        lambda b, h, i, j: j < layer.holder.n,
        lambda b, h, i, j: j < other.n + getattr(other, "inner").n,  # noqa: B009
        lambda b, h, i, j: j < (other.inner if other.n == 0 else other).n,
        lambda b, h, i, j: j < number,
        lambda b, h, i, j: j < listed[0],
        lambda b, h, i, j: j < named["n"],
        lambda b, h, i, j: j < holder.n,
        lambda b, h, i, j: j < module.n,
        lambda b, h, i, j: j < scalar,
        lambda b, h, i, j: j < array[b],
        lambda b, h, i, j: j < (array + 1)[b],
        lambda b, h, i, j: j < array.tolist()[0],
        lambda b, h, i, j: j < helper(),
        lambda b, h, i, j: j < sum(WINDOW for _ in range(1)),
        by_default,
        by_import,
        functools.partial(lambda sizes, b, h, i, j: j < sizes[0], listed),
    ]
    for number in (2, 5):
        listed[0] = named["n"] = holder.n = module.n = number
        by_default.__defaults__ = (number,)
        scalar.fill_(number), array.fill_(number), monkeypatch.setitem(globals(), "WINDOW", number)
        for mask_mod in functions:
            torch.testing.assert_close(ours(None, mask_mod), dense(None, mask_mod))


def test_function_that_reads_attributes_is_traced_again_only_when_they_change(traces):
    class Layer(torch.nn.Module):
        def score(self, s, b, h, i, j):
            return s * self.config.gain + self.table[h, j]

    layer = Layer()
    for seed, gain in enumerate((2.0, 2.0, 2.0, 3.0)):
        layer.table, layer.config = torch.nn.Parameter(randn(HQ, S, seed=seed)), types.SimpleNamespace(gain=gain)
        torch.testing.assert_close(ours(layer.score), dense(layer.score))
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("mask_mod", "features"),
    [
        (causal, {"causal"}),
        (lambda b, h, i, j: j < 1 + i, {"causal"}),
        (flex.and_masks(causal, lambda b, h, i, j: i - j <= WINDOW), {"window"}),
        (lambda b, h, i, j: (torch.abs(i - j) < 3) & (4 - j > 2 - i) & (i + 7 >= j), {"window"}),
        (lambda b, h, i, j: abs(j - i - 1) <= 2, {"window"}),
        (lambda b, h, i, j: j < i, {"any_mask"}),
        (lambda b, h, i, j: abs(i - j) >= 2, {"any_mask"}),
        (lambda b, h, i, j: 3 - abs(i - j) <= 1, {"any_mask"}),
        (lambda b, h, i, j: (j <= i) & (i + j <= 9), {"any_mask"}),
        (lambda b, h, i, j: (j <= i) & (h < 2), {"any_mask"}),
        (lambda b, h, i, j: (j <= i) | (j - i > 4), {"any_mask"}),
        (lambda b, h, i, j: i - j <= 1.5, {"any_mask"}),
    ],
)
def test_function_that_only_bounds_the_distance_is_a_built_in_mask(mask_mod, features, monkeypatch):
    def spy(spec, q, k, v):
        assert attnhub.explain(spec, q, k, v).problem.features - {"grouped_heads", "align_start"} == features
        return attnhub.attention(spec, q, k, v)

    monkeypatch.setattr(flex.call, "attention", spy)
    out = flex.flex_attention(Q[:, :, :9], K, V, enable_gqa=True, mask_mod=mask_mod)
    torch.testing.assert_close(out, dense(None, mask_mod)[:, :, :9])


def test_compiled_window_follows_its_size():
    def run(size):
        return flex.and_masks(causal, lambda b, h, i, j: abs(i - j) <= size)

    torch.compiler.reset()
    compiled = torch.compile(lambda size: ours(None, run(size)), backend="eager", fullgraph=True)
    for size in (2, 3, 5, -1):
        torch.testing.assert_close(compiled(size), dense(None, run(size)))


def test_captured_tensor_is_not_kept_alive():
    def run(ids):
        ours(None, lambda b, h, i, j: ids[i] <= ids[j])
        return weakref.ref(ids)

    reference = run(DOCS.clone())
    gc.collect()
    assert reference() is None


def test_functions_serve_in_a_spec():
    spec = Spec(layout="bhsd", mask=flex.as_mask(MASKS[0]) & masks.causal(), score=flex.as_score(SCORES[1]))
    torch.testing.assert_close(attnhub.attention(spec, Q, K, V), dense(SCORES[1], flex.and_masks(MASKS[0], causal)))


@pytest.mark.parametrize("n", [0, 3, 5, 7, 10])
def test_call_compiles_to_one_graph(n):
    score_mod, mask_mod = SCORES[n % len(SCORES)], MASKS[n]
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(score_mod, mask_mod), dense(score_mod, mask_mod))


@pytest.mark.parametrize("create", [flex.create_block_mask, original.create_block_mask])
def test_compiled_function_takes_each_calls_block_mask(create):
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, backend="eager", fullgraph=True)
    for size in (2, 3, 5):
        ids = torch.arange(S) // size
        block_mask = create(lambda b, h, i, j: (ids[i] == ids[j]) | (i - j == size), None, None, S, S, "cpu")  # noqa: B023
        torch.testing.assert_close(
            compiled(Q, K, V, None, block_mask, enable_gqa=True), dense(None, block_mask.mask_mod)
        )


def test_function_that_breaks_the_graph_still_runs():
    def mask_mod(b, h, i, j):
        near = i - j < LENGTHS.tolist()[0]
        torch._dynamo.graph_break()
        return near & (DOCS[i] >= DOCS[j])

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(ours, backend="eager")(None, mask_mod), dense(None, mask_mod))


def test_integer_and_equal_float_are_different_calls():
    ours(None, lambda b, h, i, j: DOCS[i // 2] > j)
    with pytest.raises(SpecError, match="index must be an integer"):
        ours(None, lambda b, h, i, j: DOCS[i // 2.0] > j)


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, i, j: i > j or j < 2, "torch.where"),
        (lambda b, h, i, j: torch.erf(i) > j, "torch's erf"),
        (lambda b, h, i, j: i.erf() > j, "`erf`"),
        (lambda b, h, i, j: i.to(i.exp().dtype) > j, "dtype of a computed"),
        (lambda b, h, i, j: [1, 2][b] > j, "index only tensors"),
        (lambda b, h, i, j: TABLE[:, i] > 0, "slice"),
        (lambda b, h, i, j: TABLE[None, h, i] > 0, "index must be an integer"),
        (lambda b, h, i, j: j < DOCS, "one index for each axis"),
        (lambda b, h, i, j: i.to(torch.uint8) > j, "uint8"),
        (lambda b, h, i, j: i - j, "a mask is a boolean"),
    ],
)
def test_function_that_cannot_be_traced_says_why(mask_mod, message):
    with pytest.raises((SpecError, AttributeError), match=message):
        ours(None, mask_mod)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"return_aux": flex.AuxRequest(max_scores=True)}, UnsupportedError, "max_scores"),
        ({"return_aux": flex.AuxRequest(), "return_lse": True}, SpecError, "not both"),
        ({"block_mask": flex.create_block_mask(causal, 1, 1, S, S), "mask_mod": causal}, SpecError, "not both"),
        ({"block_mask": flex.create_block_mask(causal, 1, 1, S, 16)}, SpecError, r"\(12, 16\)"),
        ({"query": Q[0]}, SpecError, r"\[b, h, s, d\]"),
        ({"enable_gqa": False}, SpecError, "enable_gqa"),
    ],
)
def test_wrong_call_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        flex.flex_attention(**{"query": Q, "key": K, "value": V, "enable_gqa": True} | options)
