"""Masks and scores that people publish for FlexAttention, with its eager mode in float64 as the oracle."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest

import attnhub
from attnhub import Spec, masks, ops, scores

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

B, HQ, HK, S, D = 2, 4, 2, 144, 16
SIDE = 12
RANDOM = torch.Generator().manual_seed(0)

DOCUMENTS = torch.repeat_interleave(torch.tensor([3, 70, 1, 50, 20]))
PREFIXES = torch.tensor([17, 100])
PARENTS = [int(torch.randint(max(node - 9, 0), max(node, 1), (), generator=RANDOM)) for node in range(S)]
ANCESTORS = torch.eye(S, dtype=torch.bool)
for node, parent in enumerate(PARENTS):
    ANCESTORS[node] |= ANCESTORS[parent]


class Variant(NamedTuple):
    """`mask` and `score` take a namespace of functions, torch or attnhub.ops, and the score takes `learned` last."""

    mask: Callable[..., Any] | None = None
    data: tuple = ()
    score: Callable[..., Any] | None = None
    learned: Any = None
    built_in: Callable[..., Spec] | None = None  # the same without custom functions, given `learned`


def causal(m, b, h, i, j):
    return i >= j


def natten(m, b, h, i, j):
    """A 5 x 5 window that slides inwards at the borders, so every pixel sees 25."""
    row, column = m.clip(i // SIDE, 2, SIDE - 3), m.clip(i % SIDE, 2, SIDE - 3)
    return (m.abs(row - j // SIDE) <= 2) & (m.abs(column - j % SIDE) <= 2)


def sliding_tiles(m, b, h, i, j):
    """Tokens come in tiles of 9 on a 4 x 4 canvas, and a tile sees the 3 x 3 tiles nearest to it."""
    own, other = i // 9, j // 9
    return (m.abs(m.clip(own // 4, 1, 2) - other // 4) <= 1) & (m.abs(m.clip(own % 4, 1, 2) - other % 4) <= 1)


def shifted_windows(m, b, h, i, j):
    def window(token):
        return (token // SIDE + 2) // 4 * SIDE + (token % SIDE + 2) // 4

    return window(i) == window(j)


def block_diffusion(m, b, h, i, j):
    """A noised copy, then a clean one. Noised blocks see themselves and earlier clean ones, clean ones are causal."""
    own, other, clean, clean_key = i % (S // 2) // 8, j % (S // 2) // 8, i >= S // 2, j >= S // 2
    return ((own == other) & (clean == clean_key)) | (clean_key & (own > other))


VARIANTS = {
    "sliding window": Variant(
        lambda m, b, h, i, j: (i >= j) & (i - j <= 30), built_in=lambda: Spec(mask=masks.window(30, 0))
    ),
    "prefix-LM": Variant(
        lambda m, b, h, i, j, n: (j < n[b]) | (i >= j),
        (PREFIXES,),
        built_in=lambda: Spec(mask=masks.causal() | masks.prefix(PREFIXES)),
    ),
    "documents": Variant(
        lambda m, b, h, i, j, ids: (ids[i] == ids[j]) & (i >= j),
        (DOCUMENTS,),
        built_in=lambda: Spec(mask=masks.causal() & masks.segments(DOCUMENTS)),
    ),
    "dilated window": Variant(lambda m, b, h, i, j: (m.abs(i - j) <= 40) & (m.abs(i - j) % 3 == 0)),
    "streaming": Variant(lambda m, b, h, i, j: (i >= j) & ((j < 4) | (i - j < 25))),
    "natten": Variant(natten),
    "sliding tiles": Variant(sliding_tiles),
    "shifted windows": Variant(shifted_windows),
    "block diffusion": Variant(block_diffusion),
    "speculative tree": Variant(
        lambda m, b, h, i, j, tree: tree[i, j], (ANCESTORS,), built_in=lambda: Spec(mask=masks.array(ANCESTORS))
    ),
    "alibi": Variant(
        causal,
        score=lambda m, s, b, h, i, j, slopes: s + slopes[h] * (j - i),
        learned=2.0 ** -torch.arange(2.0, 10, 2),
        built_in=lambda slopes: Spec(mask=masks.causal(), score=scores.alibi(slopes)),
    ),
    "softcap": Variant(score=lambda m, s, b, h, i, j: 2 * m.tanh(s / 2), built_in=lambda: Spec(softcap=2.0)),
    "relative positions": Variant(
        score=lambda m, s, b, h, i, j, table: s + table[h, m.clip(i - j, -20, 20) + 20],
        learned=torch.randn(HQ, 41, generator=RANDOM),
    ),
    "forgetting gates": Variant(
        causal,
        score=lambda m, s, b, h, i, j, decay: s + decay[b, h, i] - decay[b, h, j],
        learned=-torch.rand(B, HQ, S, generator=RANDOM).cumsum(-1) / 8,
    ),
    "pair bias": Variant(
        score=lambda m, s, b, h, i, j, bias: s + bias[0, h, i, j],
        learned=torch.randn(1, HQ, S, S, generator=RANDOM),
        built_in=lambda bias: Spec(bias=bias),
    ),
}
INTERPRETED = ("documents", "natten", "relative positions")


def results(variant, dtype, attend):
    """out, lse and every gradient, of `attend(q, k, v, *learned)`."""
    generator = torch.Generator().manual_seed(1)
    q, k, v, dout = (torch.randn(B, heads, S, D, generator=generator) for heads in (HQ, HK, HK, HQ))
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (2 * q, k, v, variant.learned) if x is not None]
    out, lse = attend(*leaves)
    gradients = torch.autograd.grad((out, lse), leaves, (dout.to(dtype), dout[..., 0].to(dtype)))
    return [x.detach().double() for x in (out, lse, *gradients)]


def by_flex(variant, q, k, v, *learned):
    def mask_mod(b, h, i, j):
        return variant.mask(torch, b, h, i, j, *variant.data)

    def score_mod(s, b, h, i, j):
        return variant.score(torch, s, b, h, i, j, *learned)

    block_mask = variant.mask and flex.create_block_mask(mask_mod, B, HQ, S, S, device="cpu")
    out, aux = flex.flex_attention(
        q, k, v, variant.score and score_mod, block_mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
    )
    return out, aux.lse


def custom_spec(variant, *learned):
    return Spec(
        mask=variant.mask and masks.custom(partial(variant.mask, ops), *variant.data),
        score=variant.score and scores.custom(partial(variant.score, ops), *learned),
    )


def by_attnhub(make_spec, backend, q, k, v, *learned):
    return attnhub.attention(make_spec(*learned).replace(layout="bhsd"), q, k, v, return_lse=True, backend=backend)


@pytest.mark.parametrize("name", VARIANTS)
def test_results_and_gradients_are_flex_attentions(name, monkeypatch):
    # flex refuses gradients on a CPU for want of a compiled kernel. Its eager backward pass runs anywhere.
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setenv("ATTNHUB_INTERPRET", "1")
    torch.compiler.reset()  # Eager flex traces each function with Dynamo, which allows only so many.
    variant = VARIANTS[name]
    expected = results(variant, torch.float64, partial(by_flex, variant))
    runs = [(make, "portable") for make in (partial(custom_spec, variant), variant.built_in) if make]
    if name in INTERPRETED and not isinstance(attnhub.backends()["triton"], str):
        runs.append((partial(custom_spec, variant), "triton"))
    for make_spec, backend in runs:
        got = results(variant, torch.float32, partial(by_attnhub, make_spec, backend))
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours - theirs).abs().max() < 2e-5 * theirs.abs().max(), backend
