"""Every SpecError names the argument, what it got and what fits."""

import functools
import operator
import re

import numpy as np
import pytest
import torch
from torch import tensor

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, SpecError, masks, scores

FAR = 2**30
CAUSAL = masks.causal()
Q, LONGER, PACKED = (2, 4, 2, 8), (2, 6, 2, 8), (4, 2, 8)
OFFSETS = tensor([0, 1, 4])


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def bools(*shape):
    return ints(*shape).bool()


def custom(fn, *data):
    return masks.custom(lambda b, h, i, j, *data: fn(i, *data), *data)


def call(q=Q, k=None, v=None, dtypes=(torch.float32,) * 3, **fields):
    """k is like q, and v like k, unless given. The tensors take no memory."""
    shapes = q, k or q, v or k or q
    inputs = (torch.zeros((), dtype=dtype).expand(shape) for shape, dtype in zip(shapes, dtypes, strict=True))
    return attnhub.attention(Spec(**fields), *inputs)


def backward(**given):
    x = torch.zeros(Q)
    return attnhub.attention_backward(Spec(), x, x, x, **{"out": x, "lse": torch.zeros(2, 2, 4), "dout": x} | given)


def chain(mask, count):
    return functools.reduce(operator.and_, [mask] * count)


# The message holds these words in this order, with anything at each "...".
MISTAKES = {
    # building a Spec or a layout
    "layout ... 'bshd', 'bhsd', a Dense, a Packed or a Paged, got 'sbhd'": lambda: Spec(layout="sbhd"),
    "mask ... masks.causal(), got 'causal'": lambda: Spec(mask="causal"),
    "mask ... attnhub.masks ... got array[4, 4]": lambda: Spec(mask=torch.ones(4, 4)),
    "mask ... masks.causal(), got <function causal": lambda: Spec(mask=masks.causal),
    "align must be 'start' or 'end', got 'left'": lambda: Spec(align="left"),
    "q_offset ... align ... not both": lambda: Spec(align="end", q_offset=0),
    "kv_offset ... align ... not both": lambda: Spec(align="end", kv_offset=0),
    "q_offset must be an integer or an integer array, got 1.0": lambda: Spec(q_offset=1.0),
    "q_offset must be an integer ... got True": lambda: Spec(q_offset=True),
    "kv_offset must be an integer ... True": lambda: Spec(kv_offset=np.True_),
    "q_offset must be at most 2^30, got 1073741825": lambda: Spec(q_offset=FAR + 1),
    "kv_offset must be at least -1073741824, got -1073741825": lambda: Spec(kv_offset=-FAR - 1),
    "scale must be finite, got nan": lambda: Spec(scale=float("nan")),
    "scale must be finite, got 1000": lambda: Spec(scale=10**400),
    "scale must be a Python number, got array[]": lambda: Spec(scale=tensor(1.0)),
    "scale must be a Python number, got False": lambda: Spec(scale=False),
    "softcap must be positive ... None ... got -1.0": lambda: Spec(softcap=-1),
    "softcap must be finite ... inf": lambda: Spec(softcap=np.float32("inf")),
    "sinks must be a torch tensor or a JAX array, got [0.0]": lambda: Spec(sinks=[0.0]),
    "out_dtype must be ... 'float32' ... got 'int8'": lambda: Spec(out_dtype=torch.int8),
    "deterministic must be True or False, got 1": lambda: Spec(deterministic=1),
    "spec holds 33 arrays; the limit is 32": lambda: Spec(mask=chain(masks.prefix(ints(2)), 33)),
    "order must be 'bshd' or 'bhsd', got array[2]": lambda: Dense(ints(2)),
    "lengths must be a torch tensor or a JAX array, got 3": lambda: Dense(lengths=3),
    "cu_seqlens must be a torch tensor or a JAX array, got None": lambda: Packed(None),
    "score must be built with attnhub.scores ... got <function": lambda: Spec(score=lambda s: s),
    "score must be built with attnhub.scores ... got causal()": lambda: Spec(score=CAUSAL),
    "bias must be a torch tensor or a JAX array, got 0.0": lambda: Spec(bias=0.0),
    "dropout must be an attnhub.Dropout ... got 0.1": lambda: Spec(dropout=0.1),
    "rate must lie in [0, 1), got 1.0": lambda: Dropout(1),
    "seed must fit 64 bits": lambda: Dropout(0.1, 2**64),
    "seed must be an integer ... got 0.5": lambda: Dropout(0.1, 0.5),
    # building a mask or a score
    "grid must be 1 or 2 or 3 integers, got (2, 2, 2, 2)": lambda: masks.neighborhood((2, 2, 2, 2), 1),
    "radius must be 1 or 3 integers, got (1, 1)": lambda: masks.neighborhood((2, 2, 2), (1, 1)),
    "radius must be at least 0, got -1": lambda: masks.neighborhood(4, -1),
    "grid of [65536, 65536] has more than 2^29": lambda: masks.neighborhood((2**16, 2**16), 1),
    "blocks' size must be a Python integer, got array[]": lambda: masks.blocks(bools(2, 2), tensor(2)),
    "selected's block must be at least 1, got 0": lambda: masks.selected(ints(1), 0),
    "lists 1001 blocks a query; the limit is 1000. Use masks.blocks": lambda: masks.selected(ints(1, 1001), 2),
    "alibi's slopes must be a torch tensor ... got 0.5": lambda: scores.alibi(0.5),
    "masks.custom takes a function, got array[4]": lambda: masks.custom(ints(4)),
    "test_errors.py, line ... TypeError ... takes 2 positional": lambda: masks.custom(lambda i, j: i > j),
    "returns a traced int, and a mask is a boolean": lambda: custom(lambda i: i),
    "returns a boolean ... masks.custom": lambda: scores.custom(lambda s, b, h, i, j: s > 0),
    "[1, 2] is no number": lambda: custom(lambda i, x: i > 0, [1, 2]),
    "array of data has dtype complex64": lambda: custom(lambda i, x: i > 0, ints(2).cfloat()),
    "it has ... expression nodes; the limit is 4096": lambda: custom(
        lambda i: sum(2 ** (i + n) for n in range(200)) > 0
    ),
    "window's left must be at least 0, got -1. Use None": lambda: masks.window(-1),
    "window's right must be at least 0, got -1. Use None": lambda: masks.window(1, np.int64(-1)),
    "window's left must be an integer ... got (1, 2)": lambda: masks.window((1, 2)),
    "sliding_window's size must be at least 1, got 0": lambda: masks.sliding_window(0),
    "sliding_window's size must be an integer ... 2.5": lambda: masks.sliding_window(np.float32(2.5)),
    "prefix's n must be at least 0, got -1": lambda: masks.prefix(-1),
    "chunks' size must be an integer ... got None": lambda: masks.chunks(None),
    "segments' ids must be a torch tensor ... got [0, 1]": lambda: masks.segments([0, 1]),
    "key_padding's keep must be a torch tensor ... got None": lambda: masks.key_padding(None),
    "compressed's block must be at least 1, got 0": lambda: masks.compressed(0),
    "compressed's stride must be at least 1, got 0": lambda: masks.compressed(2, 0),
    "no truth value ... & for `and`": lambda: CAUSAL and CAUSAL,
    "& joins two masks ... got None": lambda: CAUSAL & None,
    "| joins two masks ... got array[4]": lambda: ints(4) | CAUSAL,
    "mask has more than 4096 terms": lambda: chain(CAUSAL, 2049),
    # q, k and v
    "first argument must be an attnhub.Spec ... got array[2]": lambda: attnhub.attention(*[ints(2)] * 4),
    "first argument must be an attnhub.Spec ... got causal()": lambda: attnhub.explain(CAUSAL, *[ints(2)] * 3),
    "q has shape [2, 8] ... bshd ... [batch, tokens, heads, head size]": lambda: call((2, 8)),
    "q has shape [2, 4, 2, 8] ... packed ... [tokens, heads, head size]": lambda: call(layout=Packed(OFFSETS)),
    "q and k must agree in batch, got 2 and 1": lambda: call(k=(1, 4, 2, 8)),
    "q and k must agree in head size, got 8 and 4": lambda: call(k=(2, 4, 2, 4)),
    "k and v must agree in tokens, got 4 and 6": lambda: call(v=LONGER),
    "k and v must agree in heads, got 4 and 6 ... read as bhsd": lambda: call(v=LONGER, layout="bhsd"),
    "at least one head ... k is [2, 4, 0, 8]": lambda: call(k=(2, 4, 0, 8)),
    "k has 4 heads ... q's 6. Use 1, 2, 3, 6 key heads": lambda: call((2, 4, 6, 8), (2, 4, 4, 8)),
    "q has head size 0 ... [1, 1024]": lambda: call((2, 4, 2, 0)),
    "v has head size 1025 ... [1, 1024]": lambda: call(v=(2, 4, 2, 1025)),
    "16777217 sequences; the limit is 2^24": lambda: call((2**24 + 1, 1, 1, 8)),
    "1073741826 tokens; the limit is 2^30": lambda: call(k=(2, 2**29 + 1, 2, 8)),
    "one dtype, got float32, float16 and float16": lambda: call(dtypes=(torch.float32, torch.half, torch.half)),
    "dtype int32. Use float16": lambda: call(dtypes=(torch.int32,) * 3),
    "lse is float32[2, 4, 2], but this call's is float32[2, 2, 4]": lambda: backward(lse=torch.zeros(2, 4, 2)),
    "dout is int32[2, 4, 2, 8], but this call's is float32": lambda: backward(dout=ints(*Q)),
    # the spec against q, k and v
    "cu_seqlens has shape [0]. Use [b + 1]": lambda: call(PACKED, layout=Packed(ints(0))),
    "cu_seqlens has dtype float32. Use int32 or int64": lambda: call(PACKED, layout=Packed(OFFSETS.float())),
    "cu_seqlens_k has shape [2]. Use [b + 1] = [3]": lambda: call(PACKED, layout=Packed(OFFSETS, ints(2))),
    "cu_seqlens_k is required ... 4 tokens ... 6": lambda: call(PACKED, (6, 2, 8), layout=Packed(OFFSETS)),
    "kv_lengths has shape [3]. Use [b] = [2]": lambda: call(layout=Dense(kv_lengths=ints(3))),
    "sinks has shape [1]. Use [hq] = [2]": lambda: call(sinks=torch.zeros(1)),
    "sinks has dtype int32. Use float16": lambda: call(sinks=ints(2)),
    "q_offset has shape [3]. Use a 0-d array ... [b] = [2]": lambda: call(q_offset=ints(3)),
    "prefix's n has dtype bool. Use int32 or int64": lambda: call(mask=masks.prefix(tensor(True))),
    "sq is 4 and sk is 6 ... align='start' ... align='end' ... q_offset": lambda: call(k=LONGER, mask=CAUSAL),
    "keys have lengths ... align='start'": lambda: call(layout=Dense(kv_lengths=ints(2)), mask=masks.chunks(2)),
    "offsets of their own ... align='end'": lambda: call(PACKED, layout=Packed(OFFSETS, OFFSETS), mask=CAUSAL),
    "segments needs kv_ids ... 4 ... 6": lambda: call(k=LONGER, mask=masks.segments(ints(4))),
    "segments' ids has dtype float32 ... int64": lambda: call(mask=masks.segments(torch.zeros(4))),
    "segments' kv_ids has shape [5] ... [b, sk] = [2, 4]": lambda: call(mask=masks.segments(ints(4), ints(5))),
    "keep has shape [1, 4]. Use [total_k] = [4]": lambda: call(
        PACKED, layout=Packed(OFFSETS), mask=masks.key_padding(ints(1, 4))
    ),
    "keep has no gradient. Detach it": lambda: call(mask=masks.key_padding(torch.ones(4, requires_grad=True))),
    "compressed needs its block and the spec's q_offset ... (4) ... (6)": lambda: call(
        k=LONGER, mask=masks.compressed(2)
    ),
    "stride of 536870912 ... 4 keys past position 2^30": lambda: call(mask=masks.compressed(2**29)),
    "stride of 1073741824 ... 4 keys past position 2^30": lambda: call(
        PACKED, layout=Packed(OFFSETS), mask=masks.compressed(1, 2**40)
    ),
    "32 bits ... from 0 to 1073741824 ... less than 2^31": lambda: call(q_offset=FAR, mask=masks.window(2**40)),
    "32 bits ... from -1073741824 to 1073741824": lambda: call(q_offset=FAR, kv_offset=-FAR, mask=CAUSAL),
    "expression nodes; the limit is 4096": lambda: call(mask=chain(masks.window(1, 1), 500)),
    "scale is 1e+39, and scores are float32 ... 2^126": lambda: call(scale=1e39),
    "scale is -1e+30 ... scale / softcap": lambda: call(scale=-1e30, softcap=1e-10),
    "bias has shape [2, 4, 4]. Use [sq, sk] = [4, 4] or [b, hq, sq, sk] = [2, 2, 4, 4]": lambda: call(
        bias=torch.zeros(2, 4, 4)
    ),
    "bias has shape [2, 3, 4, 4]. Use [b, hq, sq, sk] = [2, 2, 4, 4], with 1 to broadcast": lambda: call(
        bias=torch.zeros(2, 3, 4, 4)
    ),
    "bias has shape [6, 2, 4, 4] ... [b, hq, sq, sk] = [2, 3, 2, 4, 4]": lambda: call(
        (2, 3, 4, 2, 8), bias=torch.zeros(6, 2, 4, 4)
    ),
    "prefix's n has shape [3, 2]. Use [b] = [2, 3]": lambda: call((2, 3, 4, 2, 8), mask=masks.prefix(ints(3, 2))),
    "bias has dtype bool. Use float16": lambda: call(bias=bools(4, 4)),
    "array's keep has dtype float32. Use bool": lambda: call(mask=masks.array(torch.zeros(4, 4))),
    "bias is indexed by (i, j) ... Packed ... q_start + i": lambda: call(
        PACKED, layout=Packed(OFFSETS), bias=torch.zeros(4, 4)
    ),
    "array's keep is indexed by (i, j)": lambda: call(PACKED, layout=Packed(OFFSETS), mask=masks.array(bools(4, 4))),
    "blocks' keep is indexed by": lambda: call(PACKED, layout=Packed(OFFSETS), mask=masks.blocks(bools(2, 2), 2)),
    "blocks' keep has shape [1, 1] ... query blocks, key blocks] = [2, 2, 2]": lambda: call(
        mask=masks.blocks(bools(1, 1), 3)
    ),
    "blocks' keep has shape [2, 2, 2]. Use ... [2, 2, 2, 2]": lambda: call(mask=masks.blocks(bools(2, 2, 2), 2)),
    "indices has shape [2, 4, 2, 3]. Use [b, hk, sq, n] = [2, 2, 4, 3]": lambda: call(
        mask=masks.selected(ints(2, 4, 2, 3), 2)
    ),
    "indices has shape [2, 4, 3]. Use [b, hk, sq, n]": lambda: call(mask=masks.selected(ints(2, 4, 3), 2)),
    "indices has shape [4, 2, 3]. Use [hk, total, n] = [2, 4, 3]": lambda: call(
        PACKED, layout=Packed(OFFSETS), mask=masks.selected(ints(4, 2, 3), 2)
    ),
    "slopes has shape [3]. Use [b, hq] = [2, 2]": lambda: call(score=scores.alibi(torch.zeros(3))),
    "score reads query positions ... align='end'": lambda: call(k=LONGER, score=scores.alibi(torch.zeros(2))),
    "array 0 has shape [0], so there is nothing in it": lambda: call(mask=custom(lambda i, x: x[i], bools(0))),
    "array 0 is int32[4], unlike the array that it was traced with": lambda: call(
        mask=custom(lambda i, x: x[i], bools(4)).with_arrays([ints(4)])
    ),
    "custom mask's array 0 has no gradient": lambda: call(
        mask=custom(lambda i, x: x[i] > 0, torch.ones(4, requires_grad=True))
    ),
    # contents, which are read on a CPU
    "lengths[1] is 5. It must lie in [0, 4]": lambda: call(layout=Dense(lengths=tensor([4, 5]))),
    "kv_lengths[0] is 2. It must lie in [0, 1]": lambda: call(PACKED, layout=Packed(OFFSETS, kv_lengths=ints(2) + 2)),
    "cu_seqlens[2] is 1. Offsets must not fall": lambda: call(PACKED, layout=Packed(tensor([0, 2, 1]))),
    "cu_seqlens_k[2] is 5 ... [0, 4]": lambda: call(PACKED, layout=Packed(OFFSETS, tensor([0, 2, 5]))),
    "sequence 1: window's left must be at least 0, got -1": lambda: call(mask=masks.window(tensor([3, -1]))),
    "sequence 0: chunks' size must be at least 1, got 0": lambda: call(mask=masks.chunks(tensor(0))),
    "q_offset must be at most 1073741824, got 4294967296": lambda: call(q_offset=tensor([2**32]), mask=CAUSAL),
    "sequence 1: Positions must fit 32 bits": lambda: call(q_offset=tensor([0, FAR]), mask=masks.window(FAR)),
    "sequence 1: compressed's stride of 1073741824": lambda: call(mask=masks.compressed(1, tensor([2, 2**40]))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_explained(message):
    with pytest.raises(SpecError, match=".*".join(map(re.escape, message.split(" ... ")))):
        MISTAKES[message]()


def test_errors_extend_pythons_own():
    assert issubclass(SpecError, ValueError) and issubclass(attnhub.UnsupportedError, NotImplementedError)


def test_contents_are_checked_on_every_call():
    size = tensor(2)
    assert call(mask=masks.chunks(size)).shape == Q
    with pytest.raises(SpecError, match="got -3"):
        call(mask=masks.chunks(size.fill_(-3)))
