"""Calls for the tests of context parallelism. As a script, it checks them on four gloo processes."""

import functools
import os
import sys

import numpy as np
import torch
import torch.distributed as dist

import attnhub
from attnhub import Spec, masks
from attnhub.integrations import context_parallel as cp
from attnhub.integrations.context_parallel import all_to_all, ring, torch_ranks

RANKS, TOKENS = 4, 32
_random = np.random.default_rng(0)
IDS = np.arange(TOKENS, dtype=np.int32) // np.array([[11], [5]], np.int32)
KEEP = np.arange(TOKENS) > 5  # The first rows see no key.

SPECS = {
    "full": lambda x: Spec(softcap=3.0),
    "causal": lambda x: Spec(mask=masks.causal(), sinks=x["sinks"]),
    "documents": lambda x: Spec(mask=masks.causal() & masks.segments(x["ids"]), sinks=x["sinks"], layout="bhsd"),
    "window": lambda x: Spec(mask=masks.sliding_window(7) & masks.key_padding(x["keep"]), scale=0.3),
    "both_sides": lambda x: Spec(mask=~masks.window(9, 4), sinks=x["sinks"]),
    "prefix": lambda x: Spec(mask=(masks.causal() | masks.prefix(13)) & masks.segments(x["ids"] // 2)),
}
METHODS = {
    "zigzag": cp.ring_attention,
    "contiguous": functools.partial(cp.ring_attention, order="contiguous"),
    "all_to_all": cp.all_to_all_attention,
}


@functools.cache
def arrays(hq=8, hk=2):
    shapes = {"q": (2, TOKENS, hq, 4), "k": (2, TOKENS, hk, 4), "v": (2, TOKENS, hk, 3), "sinks": (hq,)}
    return {name: _random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def loss(attend, name, x):
    """With out and lse, both with tokens on axis 1."""
    spec = SPECS[name](x)

    def swap(y):
        return y.swapaxes(1, 2) if spec.layout == "bhsd" else y

    out, lse = attend(spec, *(swap(x[name]) for name in "qkv"), return_lse=True)
    return (out**2).sum() + (lse.clip(-9) ** 2).sum() + 0 * x["sinks"].sum(), (swap(out), lse.swapaxes(1, 2))


def in_torch(attend, name, floats):
    leaves = {name: torch.as_tensor(x).clone().requires_grad_() for name, x in floats.items()}
    total, (out, lse) = loss(attend, name, leaves | {"ids": torch.tensor(IDS), "keep": torch.tensor(KEEP)})
    total.backward()
    return {"out": out.detach(), "lse": lse.detach()} | {name: x.grad for name, x in leaves.items()}


def _share(results, method, group=None):
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)

    def own(x):
        x = torch.as_tensor(x)
        return (cp.zigzag(x, ranks) if method == "zigzag" else x).chunk(ranks, 1)[rank]

    return {name: x if name == "sinks" else own(x) for name, x in results.items()}


def _check(method, name, heads=(), group=None):
    floats = arrays(*heads)
    got = in_torch(functools.partial(METHODS[method], group=group), name, _share(floats, method, group))
    dist.all_reduce(got["sinks"], group=group)
    wanted = _share(in_torch(attnhub.attention, name, floats), method, group)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, msg=lambda text: f"{method} {name}: {text}")


def _check_autocast(method):
    """The loss reads out alone, and no gradient is asked of k."""
    results = []
    for attend, given in ((METHODS[method], _share(arrays(), method)), (attnhub.attention, arrays())):
        q, k, v = (torch.as_tensor(given[name]).clone().requires_grad_(name != "k") for name in "qkv")
        with torch.autocast("cpu", torch.bfloat16):
            out = attend(Spec(mask=masks.causal()), q, k, v)
        out.sum().backward()
        results.append({"out": out.detach(), "q": q.grad, "v": v.grad})
    torch.testing.assert_close(results[0], _share(results[1], method), rtol=2**-6, atol=2**-5)


def _events(method):
    """S for a transfer's start, W for the wait for one, and c for a block's computation."""
    events = []

    def noting(letter, function):
        def noted(*args, **options):
            if function is _ORIGINALS["pass_on"] and args[-1] == 0:  # hops
                return function(*args)
            events.append(letter)
            result = function(*args, **options)
            return noting("W", result) if letter == "S" else result

        return noted

    for name in ("pass_on", "exchange"):
        setattr(torch_ranks.Group, name, noting("S", _ORIGINALS[name]))
    for module in (ring, all_to_all):
        module.attention = noting("c", attnhub.attention)
        module.attention_backward = noting("c", attnhub.attention_backward)
    in_torch(METHODS[method], "causal", _share(arrays(), method))
    return "".join(events)


_ORIGINALS = dict(vars(torch_ranks.Group))


def _rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for method in METHODS:
        for name in SPECS:
            _check(method, name)
        _check_autocast(method)
    _check("all_to_all", "causal", (8, 8))
    _check("all_to_all", "causal", (12, 6))
    for size in (1, 2):
        group = dist.new_subgroups(size)[0]
        _check("zigzag", "documents", group=group)
        _check("all_to_all", "documents", group=group)
    lines = [f"{method} {rank} {_events(method)}\n" for method in ("zigzag", "all_to_all")]
    os.write(1, "".join(lines).encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    for heads in ((), (8, 8), (12, 6)):
        arrays(*heads)
    torch.multiprocessing.start_processes(_rank, (sys.argv[1],), RANKS, start_method="fork")
