"""The drop-ins for FlashAttention, whose kernels need a GPU, against what its documentation says."""

import itertools

import pytest
import torch

from attnhub import SpecError, UnsupportedError
from attnhub.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, step

HQ, HK, D, SLOTS, FP8 = 4, 2, 8, 12, torch.float8_e4m3fn
SLOPES, SINKS = torch.tensor([0.5, 0.25, 0.1, 0.05]), torch.tensor([1.0, -1.0, 0.0, 2.0])
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.9},
    {"window_size": (2, 1)},
    {"window_size": [-1, 0]},
    {"window_size": (1, None)},
    {"window_size": (2, 3), "causal": True},
    {"softcap": 0.7, "alibi_slopes": SLOPES},
    {"softcap": -1.0, "learnable_sink": SINKS, "causal": True, "num_splits": 4, "pack_gqa": True, "q_descale": None},
    {"attention_chunk": 3, "causal": True},
]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def documented(q, k, v, softmax_scale=D**-0.5, causal=False, window_size=(-1, -1), softcap=0.0, **more):
    """out `[sq, hq, d]` and lse `[hq, sq]`."""
    k, v = (x.repeat_interleave(HQ // HK, dim=1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q, k) * softmax_scale
    s = softcap * torch.tanh(s / softcap) if softcap > 0 else s
    at, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    s = s - more.get("alibi_slopes", torch.zeros(HQ))[:, None, None].double() * (at - j).abs()
    left, right = (99 if side in (-1, None) else side for side in window_size)
    keep = (j >= at - left) & (j <= at + (0 if causal else right))
    keep = keep & (j // more["attention_chunk"] == at // more["attention_chunk"]) if "attention_chunk" in more else keep
    weights = torch.where(keep, s.exp(), 0)
    total = weights.sum(-1) + more.get("learnable_sink", torch.full((HQ,), -torch.inf)).double().exp()[:, None]
    return torch.einsum("hij,jhd->ihd", weights / torch.where(total > 0, total, 1)[..., None], v), total.log()


def inputs(q, kv):
    return [randn(*shape, D, seed=n).requires_grad_() for n, shape in enumerate([(*q, HQ), (*kv, HK), (*kv, HK)])]


def assert_same(leaves, actual, expected):
    dout = randn(*expected[0].shape, seed=9)
    torch.testing.assert_close(
        *([*results, *torch.autograd.grad(results[0], leaves, dout)] for results in (actual, expected))
    )


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("sq", "sk"), [(3, 7), (7, 4)])
def test_dense_batch(sq, sk, options):
    leaves = inputs((2, sq), (2, sk))
    expected = [
        torch.stack(x) for x in zip(*(documented(*one, **options) for one in zip(*leaves, strict=True)), strict=True)
    ]
    assert_same(leaves, flash_attn_func(*leaves, return_lse=True, **options), expected)


def test_positional_arguments_are_in_flash_attention_2s_order():
    q, k, v = inputs((1, 5), (1, 7))
    out, lse, weights = flash_attn_func(q, k, v, 0.0, 0.3, True, (3, -1), 2.0, SLOPES[None], True, True)
    torch.testing.assert_close(
        (out[0], lse[0]), documented(q[0], k[0], v[0], 0.3, True, (3, -1), 2.0, alibi_slopes=SLOPES)
    )
    assert weights.numel() == 0
    torch.manual_seed(0)
    assert not torch.allclose(flash_attn_func(q, k, v, 0.5), flash_attn_func(q, k, v))
    with pytest.raises(SpecError, match="scale must be a Python number, got True"):  # FlashAttention-3's order
        flash_attn_func(q, k, v, 0.125, 1), flash_attn_func(q, k, v, 0.125, True)


def packed(q, k, v, cu_q, cu_k, used_q, used_k, options):
    out, lse = torch.zeros_like(q), torch.full((HQ, len(q)), -torch.inf, dtype=q.dtype)
    for n in range(len(cu_q) - 1):
        rows, keys = (
            slice(cu[n], cu[n + 1] if used is None else cu[n] + used[n])
            for cu, used in ((cu_q, used_q), (cu_k, used_k))
        )
        out[rows], lse[:, rows] = documented(q[rows], k[keys], v[keys], **options)
    return out, lse


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_sequences(options):
    leaves, cu_q, cu_k = inputs((9,), (11,)), ints(0, 2, 2, 9), ints(0, 6, 7, 11)
    actual = flash_attn_varlen_func(*leaves, cu_q, cu_k, 7, 6, return_lse=True, **options)
    assert_same(leaves, actual, packed(*leaves, cu_q, cu_k, None, None, options))


@pytest.mark.parametrize(("used_q", "used_k"), list(itertools.product([None, ints(2, 3)], [None, ints(3, 4)])))
@pytest.mark.parametrize("total_k", [9, 10])
def test_seqused_cuts_only_its_own_side(used_q, used_k, total_k):
    leaves, cu = inputs((9,), (total_k,)), ints(0, 4, 9)
    actual = flash_attn_varlen_func(
        *leaves, cu, cu, 5, 5, 0.0, None, True, seqused_q=used_q, seqused_k=used_k, return_lse=True
    )
    assert_same(leaves, actual, packed(*leaves, cu, cu, used_q, used_k, {"causal": True}))


def rotated(x, positions, angles, interleaved):
    """Each pair is a complex number."""
    n, x = angles.shape[1], x.clone()
    pairs = torch.arange(2 * n).view(n, 2) if interleaved else torch.arange(2 * n).view(2, n).T
    x[..., pairs] = torch.view_as_real(
        torch.view_as_complex(x[..., pairs].contiguous()) * (1j * angles[positions, None]).exp()
    )
    return x


@pytest.mark.parametrize("options", [{}, {"causal": True, "alibi_slopes": SLOPES}, {"window_size": (2, -1)}])
@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize(
    ("used", "rows", "pad"),
    [
        (ints(5, 0), None, None),
        (9, None, None),
        (ints(3, 9), ints(2, 0), None),
        (ints(6, 4), None, ints(2, 4)),
        (ints(6, 4), ints(1, 2), ints(1, 0)),
    ],
)
def test_cache_is_appended_to_and_read(used, rows, pad, rotary, options):
    q, k, v = (x.detach() for x in inputs((2, 3), (2, 3)))
    caches, angles = torch.full((2, 3, SLOTS, HK, D), torch.nan, dtype=q.dtype), randn(SLOTS, 3, seed=4)
    spans = [
        (n if rows is None else rows[n], 0 if pad is None else pad[n], used if type(used) is int else used[n])
        for n in range(2)
    ]
    for row, start, stop in spans:
        caches[:, row, start:stop] = randn(2, stop - start, HK, D, seed=int(row))
    after, expected = caches.clone(), []
    for n, (row, start, stop) in enumerate(spans):
        query, key, at = q[n], k[n], stop + torch.arange(3)
        if rotary:
            query = rotated(query, at if options else at[:1], angles, rotary == "interleaved")
            key = rotated(key, at, angles, rotary == "interleaved")
        after[:, row, at] = torch.stack([key, v[n]])
        expected.append(documented(query, *after[:, row, start : stop + 3], **options))
    tables = (angles.cos(), angles.sin()) if rotary else (None, None)
    actual = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        *tables,
        used,
        rows,
        pad,
        rotary_interleaved=rotary != "halves",
        return_softmax_lse=True,
        **options,
    )
    torch.testing.assert_close(list(actual), [torch.stack(x) for x in zip(*expected, strict=True)])
    torch.testing.assert_close(caches, after, equal_nan=True)


@pytest.mark.parametrize("used", [None, 5, ints(5, 5)])
@pytest.mark.parametrize("rows", [2, 3])
def test_cache_is_only_read_without_new_keys(used, rows):
    q, k, v = (x.detach() for x in inputs((2, 2), (rows, SLOTS)))
    stop = SLOTS if used is None else 5
    expected = [documented(q[n], k[n, :stop], v[n, :stop], causal=True)[0] for n in range(2)]
    torch.testing.assert_close(flash_attn_with_kvcache(q, k, v, cache_seqlens=used, causal=True), torch.stack(expected))


TABLE = ints([4, 0, 7, 2], [1, 6, 3, 5])  # of pages with three slots


def as_pool(cache):
    return cache.reshape(8, 3, HK, D)[TABLE.flatten().argsort()]


def as_rows(pool):
    return pool[TABLE].flatten(1, 2)


@pytest.mark.parametrize(("name", "rows"), [("block_table", None), ("page_table", ints(1, 0))])
@pytest.mark.parametrize(("used", "new"), [(ints(5, 0), 3), (ints(5, 9), 0), (7, 1), (None, 0)])
def test_paged_cache_is_the_dense_one(name, rows, used, new):
    q, k, v = (x.detach() for x in inputs((2, new or 2), (2, new)))
    caches, angles = [randn(2, SLOTS, HK, D, seed=n) for n in (5, 6)], randn(SLOTS, 3)
    pools, more = [*map(as_pool, caches)], (k, v, angles.cos(), angles.sin()) if new else ()
    options = {"cache_seqlens": used, "cache_batch_idx": rows, "window_size": (4, 0), "return_softmax_lse": True}
    actual = flash_attn_with_kvcache(q, *pools, *more, **options, **{name: TABLE})
    torch.testing.assert_close(actual, flash_attn_with_kvcache(q, *caches, *more, **options))
    torch.testing.assert_close([*map(as_rows, pools)], caches)


@pytest.mark.parametrize(
    "keys", [{"block_table": TABLE, "cu_seqlens_k": ints(0, 7, 18)}, {"page_table": TABLE, "seqused_k": ints(7, 11)}]
)
def test_packed_queries_read_a_paged_cache(keys):
    q, k, v = (x.detach() for x in inputs((5,), (2, SLOTS)))
    expected = [documented(x, k[n, :sk], v[n, :sk], causal=True)[0] for n, x, sk in ((0, q[:4], 7), (1, q[4:], 11))]
    actual = flash_attn_varlen_func(q, as_pool(k), as_pool(v), ints(0, 4, 5), causal=True, **keys)
    torch.testing.assert_close(actual, torch.cat(expected))


def test_descales_multiply_fp8_inputs():
    q, k, v = (x.detach().to(FP8) for x in inputs((2, 2), (2, SLOTS)))
    descales = {f"{name}_descale": randn(2, HK, seed=n).float().exp() for n, name in enumerate("qkv")}
    wide = [
        x.double() * descale.repeat_interleave(x.shape[2] // HK, 1)[:, None, :, None]
        for x, descale in zip((q, k, v), descales.values(), strict=True)
    ]
    expected = torch.stack([documented(*sequence)[0] for sequence in zip(*wide, strict=True)]).bfloat16()
    pools = [as_pool(torch.cat([x[:, :-2], torch.zeros_like(x[:, -2:])], 1)) for x in (k, v)]
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    for actual in (
        flash_attn_func(q, k, v, **descales),
        flash_attn_varlen_func(*packed, ints(0, 2, 4), ints(0, 12, 24), **descales).view(q.shape),
        flash_attn_with_kvcache(q, k, v, **descales),
        flash_attn_with_kvcache(q, *pools, k[:, -2:], v[:, -2:], cache_seqlens=10, page_table=TABLE, **descales),
    ):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_rotary_saturates_in_an_fp8_cache(dtype):
    q, k, turn = torch.zeros(1, 1, HQ, D).to(dtype), torch.full((1, 1, HK, D), 448.0).to(FP8), torch.full((2, 4), 0.7)
    keys, values = torch.zeros(2, 1, 2, HK, D, dtype=FP8)
    assert (flash_attn_with_kvcache(q, keys, values, k, k, turn, turn, 0) == 448).all()
    assert keys[0, 0].tolist() == [[0, 448] * 4] * HK


@pytest.mark.parametrize("table", [None, ints([0], [1])])
def test_decoding_step_compiles_to_one_graph(table):
    (q, k, v), angles, found = inputs((2, 1), (2, 1)), randn(SLOTS, 2), []
    for step_with in (flash_attn_with_kvcache, torch.compile(flash_attn_with_kvcache, backend="eager", fullgraph=True)):
        caches = randn(2, SLOTS, HK, D), randn(2, SLOTS, HK, D, seed=1)
        found.append((step_with(q, *caches, k, v, angles, angles, ints(3, 7), causal=True, block_table=table), caches))
    torch.testing.assert_close(*found)


BAD_INDICES = [
    ({"cache_seqlens": ints(3, 11)}, r"\[0, 10\], to leave the new tokens room.*got 11"),
    ({"cache_seqlens": ints(3, -1)}, "cache_seqlens must lie.*got -1"),
    ({"cache_batch_idx": ints(0, 2)}, "cache_batch_idx"),
    ({"cache_batch_idx": ints(0, -1)}, "cache_batch_idx"),
    ({"block_table": ints([0], [-1])}, r"page must lie in \[0, 1\], got -1"),
    ({"cache_leftpad": ints(0, 4)}, "cache_leftpad"),
    (
        {"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.zeros(4, 2), "cache_seqlens": ints(2, 3)},
        r"\[0, 2\].*rotary",
    ),
]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *BAD_INDICES,
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_seqlens": ints(3)}, r"\[b\] = \[2\]"),
        ({"cache_seqlens": torch.ones(2)}, "int32"),
        ({"block_table": ints([0])}, "table has 1 rows"),
        ({"block_table": [[0], [1]]}, "table must be a tensor"),
        ({"block_table": torch.ones(2, 1)}, "int32"),
        ({"block_table": TABLE, "page_table": TABLE}, "two names"),
        ({"v": None}, "all of k, v"),
        ({"v": randn(2, 1, HK, D)}, r"v is .*\[2, 1, 2, 8\]"),
        ({"rotary_cos": torch.ones(SLOTS, 2)}, "rotary_sin"),
        ({"softmax_scale": "big"}, "scale"),
    ],
)
def test_wrong_step_raises_before_anything_is_written(options, message):
    (q, k, v), caches = inputs((2, 2), (2, 2)), torch.zeros(2, 2, SLOTS, HK, D, dtype=torch.float64)
    with pytest.raises(SpecError, match=message):
        flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v, "cache_seqlens": ints(3, 3)} | options)
    assert not caches.any()


@pytest.mark.parametrize("options", [options for options, _ in BAD_INDICES])
def test_where_indices_are_not_read_a_bad_one_writes_nothing_and_gives_a_bad_length(options, monkeypatch):
    monkeypatch.setattr(step, "_readable", lambda _: False)
    (q, k, v), caches = inputs((2, 2), (2, 2)), torch.zeros(2, 2, SLOTS, HK, D, dtype=torch.float64)
    with pytest.raises(SpecError, match=r"kv_lengths\[1\] is -1"):  # which on a GPU makes that sequence NaN
        flash_attn_with_kvcache(q, *caches, k, v, **{"cache_seqlens": ints(3, 3)} | options)
    assert caches[:, 0].any() and not caches[:, 1].any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scales", "q_descale"),
        ("qv", "second query"),
        ("mask_mod", "custom"),
    ],
)
def test_what_attnhub_lacks_is_refused(name, message):
    (q, k, v), cu = inputs((1, 2), (1, 2)), ints(0, 2)
    calls = {
        flash_attn_func: (q, k, v),
        flash_attn_with_kvcache: (q, k, v),
        flash_attn_varlen_func: (q[0], k[0], v[0], cu, cu),
    }
    for function, args in calls.items():
        with pytest.raises(UnsupportedError, match=f"{name}.*{message}"):
            function(*args, **{name: cu})
        with pytest.raises(TypeError, match="casual"):
            function(*args, casual=True)


def test_weights_and_what_is_no_tensor_are_refused():
    q, k, v = inputs((1, 2), (1, 2))
    with pytest.raises(UnsupportedError, match="return_lse"):
        flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    with pytest.raises(UnsupportedError, match="cache_leftpad"):
        flash_attn_with_kvcache(q, k, v, cache_leftpad=ints(0), block_table=ints([0]))
    with pytest.raises(SpecError, match="seqused_k"):
        flash_attn_varlen_func(q[0], k, v, ints(0, 2), page_table=ints([0]))
    with pytest.raises(SpecError, match=r"cu_seqlens must be a torch tensor.*list"):
        flash_attn_varlen_func(q[0], k[0], v[0], [0, 2], [0, 2])
