"""Checks a result against plain float32 attention, on a sample of whole (sequence, key head) pairs.

Such a pair owns its rows of out, dq, dk and dv, so the very result that is timed can be checked in both passes.
Nothing here is shared with a contender: sequences are cut out by their lengths, and masks are written afresh.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnhub.plugin import FP8
from attnhub_bench.inputs import Inputs

# On |result - reference| / |reference|, by q's dtype. Rounding the weights to fp8 alone costs 0.027.
TOLERANCE = {FP8: 6e-2, "bfloat16": 2e-2, "float16": 4e-3, "float32": 2e-3}
ROW_SLACK = 6  # a single row may be this many times further off
CHUNK_SCORES = 1 << 25
SAMPLE_SCORES = 1 << 29
MOST_PAIRS = 8
SUMMED = ("dsinks", "dbias")  # over every sequence

Index = tuple[int | slice | Tensor, ...]


class WrongResult(Exception):
    """A contender's result is not the case's function."""


@dataclass(frozen=True)
class _Pair:
    queries: Index  # selects [sq, G, d] from q
    keys: Index  # selects [sk, d] from k
    heads: slice
    sequence: int
    key_head: int


def check(inputs: Inputs, results: Sequence[Tensor]) -> dict[str, float]:
    """The relative error of each of a step's results. Raises `WrongResult` if one is too large."""
    case = inputs.case
    like = {"out": torch.empty((), dtype=getattr(torch, case.out_dtype)).expand(*inputs.q.shape[:-1], case.dv)}
    if inputs.dout is not None:
        like |= {f"d{name}": leaf for name, leaf in inputs.leaves.items()}
    got = dict(zip(like, results, strict=True))
    for name, result in got.items():
        if (result.shape, result.dtype) != (like[name].shape, like[name].dtype):
            expected = f"{like[name].dtype} {list(like[name].shape)}"
            raise WrongResult(f"{name} is {result.dtype} {list(result.shape)}, not {expected}")
        if not result.isfinite().all():
            raise WrongResult(f"{name} holds NaN or infinity")

    rows: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    sums: dict[str, Tensor] = {}
    pairs = _sample(inputs)
    for pair in pairs:
        for name, want in _attend(inputs, pair).items():
            if name in SUMMED:
                sums[name] = sums.get(name, 0) + want
            else:
                result = got[name][pair.keys if name in ("dk", "dv") else pair.queries]
                rows[name].append((result.flatten(0, -2), want.flatten(0, -2)))
    for name, want in sums.items():
        result = got[name][_places(pairs[0])[name.removeprefix("d")]]
        rows[name].append((result.reshape(-1, want.shape[-1]), want.reshape(-1, want.shape[-1])))
    return {name: _error(name, parts, TOLERANCE[case.dtype]) for name, parts in rows.items()}


def _error(name: str, parts: list[tuple[Tensor, Tensor]], tolerance: float) -> float:
    result, want = (torch.cat(side).float() for side in zip(*parts, strict=True))
    off, size = (result - want).norm(dim=-1), want.norm(dim=-1)
    typical = size.square().mean().sqrt().clamp(min=1e-6)
    error = float(off.square().mean().sqrt() / typical)
    worst_row = float((off / (size + typical)).max())
    if not (error <= tolerance and worst_row <= ROW_SLACK * tolerance):
        raise WrongResult(f"{name} is off by {error:.2g} overall and {worst_row:.2g} in its worst row")
    return error


def _sample(inputs: Inputs) -> list[_Pair]:
    """The last pair, the longest, a mixed case's last chunk, and then random ones while they are cheap."""
    case, lengths, queries = inputs.case, inputs.lengths, inputs.case.query_lengths()
    draw = random.Random(0)
    wanted = [(len(lengths) - 1, case.hk - 1), (lengths.index(max(lengths)), 0)]
    wanted += [(case.prefills - 1, 0)] if case.prefills else []
    wanted += [(draw.randrange(len(lengths)), draw.randrange(case.hk)) for _ in range(MOST_PAIRS - len(wanted))]
    if case.sinks or (case.bias and inputs.dout is not None):  # their gradients sum over every sequence
        return [_locate(inputs, sequence, case.hk - 1) for sequence in range(len(lengths))]
    pairs, scores = [], 0
    for sequence, head in dict.fromkeys(wanted):
        pairs.append(_locate(inputs, sequence, head))
        scores += queries[sequence] * lengths[sequence] * case.hq // case.hk
        if scores > SAMPLE_SCORES:
            break
    return pairs


def _locate(inputs: Inputs, sequence: int, head: int) -> _Pair:
    case, length = inputs.case, inputs.lengths[sequence]
    group = case.hq // case.hk
    heads = slice(head * group, (head + 1) * group)
    tokens: Index = (sequence, slice(None))
    if case.ragged or case.mixed:
        queries = case.query_lengths()
        span = slice(sum(queries[:sequence]), sum(queries[: sequence + 1]))
        tokens = (span,) if case.packed else (0, span)
    keys: Index = (sequence, slice(length)) if case.cached else tokens
    if inputs.page_table is not None:
        j = torch.arange(length, device=inputs.q.device)
        keys = (inputs.page_table[sequence, j // case.page].long(), j % case.page)
    return _Pair((*tokens, heads), (*keys, head), heads, sequence, head)


def _places(pair: _Pair) -> dict[str, Index]:
    """The pair's part of each of `Inputs.leaves`."""
    return {"q": pair.queries, "k": pair.keys, "v": pair.keys, "sinks": (pair.heads,), "bias": (0, pair.heads)}


def _attend(inputs: Inputs, pair: _Pair) -> dict[str, Tensor]:
    """One pair's out and gradients, a chunk of queries at a time."""
    case, train = inputs.case, inputs.dout is not None
    where = _places(pair)
    leaves = {name: leaf.detach()[where[name]].float().requires_grad_(train) for name, leaf in inputs.leaves.items()}
    scales = {"q": inputs.q_scale, "k": inputs.k_scale, "v": inputs.v_scale}
    q, k, v = (leaves[name] if x is None else leaves[name] * x[pair.key_head] for name, x in scales.items())
    sq, sk, group = len(q), len(k), q.shape[1]
    j = torch.arange(sk, device=q.device)
    outs = []
    for i in torch.split(torch.arange(sq, device=q.device), max(CHUNK_SCORES // (group * sk), 1)):
        s = (q[i] / math.sqrt(case.d)) @ k.T  # [queries, G, sk]
        if case.softcap:
            s = case.softcap * torch.tanh(s / case.softcap)
        if inputs.slopes is not None:
            s = s - inputs.slopes[pair.heads, None] * (i[:, None, None] + sk - sq - j).abs()
        if case.bias:
            s = s + leaves["bias"][:, i].transpose(0, 1)
        s = s.masked_fill(~_visible(inputs, pair, i[:, None, None], j, sq, sk), -math.inf)
        # Without a sink, this logit has no weight unless the row sees no key, and then it makes out zero.
        sink = leaves["sinks"][:, None] if case.sinks else s.new_full((), -1e30)
        out = torch.cat([s, sink.expand(len(i), group, 1)], -1).softmax(-1)[..., :sk] @ v
        if inputs.dout is not None:
            torch.autograd.backward(out, inputs.dout[pair.queries][i].float())
        outs.append(out.detach())
        if out.is_cuda:  # a paused worker must leave little queued on the GPU
            torch.cuda.synchronize()
    return {"out": torch.cat(outs)} | {f"d{name}": x.grad for name, x in leaves.items() if x.grad is not None}


def _visible(inputs: Inputs, pair: _Pair, i: Tensor, j: Tensor, sq: int, sk: int) -> Tensor:
    case, position = inputs.case, i + (sk - sq)
    match case.mask:
        case "causal" | "documents":
            return j <= position
        case "window":
            return (j <= position) & (j >= position - case.window)
        case "dilated":
            return (j <= i) & (j >= i - case.window) & (j % case.dilation == i % case.dilation)
        case "padded":
            return (j <= i) & (j >= sk - inputs.lengths[pair.sequence])
        case "selected":
            assert inputs.selection is not None
            listed = inputs.selection[pair.sequence, pair.key_head][i]
            return (j <= i) & (listed == j[:, None] // case.block).any(-1)
        case "prefix":
            return j <= position.clamp(min=case.prefix - 1)
        case "neighborhood":
            width = case.width
            return torch.maximum((i // width - j // width).abs(), (i % width - j % width).abs()) <= case.radius
        case "compressed":
            return j < (i + 1) // (sq // sk)
    return j >= 0
