"""`attnhub explain` and `attnhub tune`: a call described by options."""

from __future__ import annotations

import argparse
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import attnhub
from attnhub.cli.options import positive
from attnhub.dispatch.report import Report
from attnhub.errors import SpecError
from attnhub.spec.arguments import FLOAT_DTYPES, FP8
from attnhub.spec.layouts import Layout
from attnhub.spec.sizes import MAX_SEQUENCES, MAX_TOKENS

Action = Callable[..., Report]
Shapes = Sequence[tuple[tuple[int, ...], str]]  # of q, k and v, each with its dtype

_MOST_PAGES = 2**24  # Unlike the pools, the table takes memory.


def add_options(parser: argparse.ArgumentParser) -> None:
    add, size = parser.add_argument, positive(int)
    add("--b", type=size, default=1, help="sequences (default: 1)")
    add("--sq", type=size, required=True, help="queries in each")
    add("--sk", type=size, help="keys in each (default: sq)")
    add("--hq", type=size, required=True, help="query heads")
    add("--hk", type=size, help="key heads (default: hq)")
    add("--d", type=size, required=True, help="head size")
    add("--dv", type=size, help="v's head size (default: d)")
    add("--dtype", choices=(*FLOAT_DTYPES, FP8), default="bfloat16", help="(default: bfloat16)")
    add("--cache-dtype", choices=(*FLOAT_DTYPES, FP8), help="of k and v (default: q's). fp8 gets a scale a key head")
    add("--packed", action="store_true", help="the sequences lie end to end; with --page-size, only their queries")
    add("--page-size", type=size, metavar="TOKENS", help="k and v are a paged cache")
    mask = parser.add_mutually_exclusive_group().add_argument
    mask("--causal", action="store_true")
    mask("--sliding-window", type=size, metavar="SIZE")
    add("--align", choices=("start", "end"), help="needed for a mask when sq != sk, unless the cache is paged")
    add("--softcap", type=float)
    add("--sinks", action="store_true")
    add("--deterministic", action="store_true")
    add("--return-lse", action="store_true")
    add("--backend", metavar="NAME")
    add("--framework", choices=("torch", "jax"), help="(default: torch if it is installed)")
    add("--cpu", action="store_true", help="even if there is an accelerator")


def explain(args: argparse.Namespace) -> str:
    return _run(attnhub.explain, args).text(all_candidates=args.all)


def tune(args: argparse.Namespace) -> str:
    return _run(functools.partial(attnhub.tune, backward=not args.forward_only), args).text(all_candidates=True)


def _run(action: Action, args: argparse.Namespace) -> Report:
    """Neither action reads q, k or v, so they get no memory."""
    sk, hk, page = args.sk or args.sq, args.hk or args.hq, args.page_size or 1
    if (
        args.b > MAX_SEQUENCES
        or args.b * max(args.sq, sk, page) > MAX_TOKENS
        or max(args.hq, hk, args.d, args.dv or 0) > 2**16
    ):
        raise SpecError("The sizes are too large: the limits are 2^24 sequences, 2^30 tokens and 2^16 heads.")
    queries, keys = ((args.b * tokens,) if args.packed else (args.b, tokens) for tokens in (args.sq, sk))
    keys = (args.b * _pages_each(args), page) if args.page_size else keys
    kv_dtype = args.cache_dtype or args.dtype
    shapes = [
        ((*queries, args.hq, args.d), args.dtype),
        *(((*keys, hk, d), kv_dtype) for d in (args.d, args.dv or args.d)),
    ]
    action = functools.partial(action, return_lse=args.return_lse, backend=args.backend)
    framework = args.framework or ("torch" if importlib.util.find_spec("torch") else "jax")
    return (_from_torch if framework == "torch" else _from_jax)(action, args, shapes)


def _pages_each(args: argparse.Namespace) -> int:
    return int(-(-(args.sk or args.sq) // args.page_size))


def _layout(args: argparse.Namespace, convert: Callable[[Any], Any]) -> Layout:
    def offsets(length: int) -> Any:
        return convert(np.arange(args.b + 1, dtype=np.int32) * length)

    if not args.page_size:
        return attnhub.Packed(offsets(args.sq), args.sk and offsets(args.sk)) if args.packed else "bshd"
    if (pages := args.b * _pages_each(args)) > _MOST_PAGES:
        raise SpecError(f"The cache would have {pages} pages, and this command takes up to 2^24.")
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(args.b, -1)
    lengths = np.full(args.b, args.sk or args.sq, np.int32)
    return attnhub.Paged(convert(table), convert(lengths), offsets(args.sq) if args.packed else None)


def _spec(args: argparse.Namespace, convert: Callable[[Any], Any]) -> attnhub.Spec:
    quantised = "qkv" if args.dtype == FP8 else "kv" if args.cache_dtype == FP8 else ""
    scales = {name: convert(np.ones(args.hk or args.hq, np.float32)) for name in quantised}
    mask = attnhub.masks.causal() if args.causal else None
    return attnhub.Spec(
        layout=_layout(args, convert),
        mask=attnhub.masks.sliding_window(args.sliding_window) if args.sliding_window else mask,
        align=args.align,
        softcap=args.softcap,
        sinks=convert(np.zeros(args.hq, np.float32)) if args.sinks else None,
        scales=attnhub.Scales(**scales) if scales else None,
        deterministic=args.deterministic,
    )


def _from_torch(action: Action, args: argparse.Namespace, shapes: Shapes) -> Report:
    import torch

    device = None if args.cpu else torch.accelerator.current_accelerator(check_available=True)
    arrays = [
        torch.empty(shape[-1], dtype=getattr(torch, dtype), device=device).expand(shape) for shape, dtype in shapes
    ]
    return action(_spec(args, lambda array: torch.as_tensor(array, device=device)), *arrays)


def _from_jax(action: Action, args: argparse.Namespace, shapes: Shapes) -> Report:
    import jax

    spec, reports = _spec(args, np.asarray), []
    with jax.enable_x64(args.dtype == "float64"), jax.default_device(jax.devices("cpu" if args.cpu else None)[0]):
        abstract = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]  # type: ignore[no-untyped-call]
        jax.eval_shape(lambda *arrays: reports.append(action(spec, *arrays)), *abstract)
    return reports[0]
