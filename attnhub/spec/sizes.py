"""Reads a call's sizes from the shapes of q, k and v."""

from __future__ import annotations

from attnhub.errors import SpecError
from attnhub.spec.data import Sizes
from attnhub.spec.problem import ArrayInfo, Pages
from attnhub.spec.symbolic import typical

MAX_HEAD_SIZE = 1024
MAX_TOKENS = 2**30
MAX_SEQUENCES = 2**24

_WORDS = {"b": "batch", "s": "tokens", "h": "heads", "d": "head size", "n": "pages", "p": "page size"}


def sizes_of(
    layout: str, q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, sequences: int = 0, paging: tuple[str, int] | None = None
) -> Sizes:
    """`sequences` counts packed ones. Under Paged, `paging` is the pools' order and the entries in a table's row."""
    axes = "shd" if layout == "packed" else layout
    kv_axes, read_as = axes, layout
    if paging is not None:
        kv_axes, read_as = paging[0].replace("b", "n").replace("s", "p"), f"paged {layout}"
    given = (q, axes), (k, kv_axes), (v, kv_axes)
    for name, (info, letters) in zip("qkv", given, strict=True):
        if len(info.shape) != len(letters):
            wanted = ", ".join(_WORDS[axis] for axis in letters)
            raise SpecError(f"{name} has shape {list(info.shape)}, but the {read_as} layout needs [{wanted}].")
    of_q, of_k, of_v = ({"b": sequences} | dict(zip(letters, x.shape, strict=True)) for x, letters in given)
    shown = [list(typical(x.shape)) for x in (q, k, v)]
    shapes = f"q is {shown[0]}, k is {shown[1]} and v is {shown[2]}, read as {read_as}"
    with_q, with_v = ("bd", "bsh") if paging is None else ("d", "nph")
    for first, second, names, shared in ((of_q, of_k, "q and k", with_q), (of_k, of_v, "k and v", with_v)):
        for axis in shared:
            if first[axis] != second[axis]:
                raise SpecError(
                    f"{names} must agree in {_WORDS[axis]}, got {first[axis]} and {second[axis]}: {shapes}."
                )
    pages = None
    if paging is not None:
        pages = Pages(paging[0], of_k["n"], of_k["p"])
        of_k["s"] = paging[1] * pages.size if pages.total else 0
    b = of_q["b"]
    sizes = Sizes(layout, (b,), b, of_q["s"], of_k["s"], of_q["h"], of_k["h"], of_q["d"], of_v["d"], pages)
    _check_limits(sizes, shapes)
    return sizes


def _check_limits(sizes: Sizes, shapes: str) -> None:
    if 0 in (sizes.hq, sizes.hk):
        raise SpecError(f"q and k need at least one head each: {shapes}.")
    if sizes.hq % sizes.hk:
        fits = ", ".join(str(count) for count in range(1, min(sizes.hq, 256) + 1) if sizes.hq % count == 0)
        raise SpecError(
            f"k has {sizes.hk} heads, which does not divide q's {sizes.hq}. Use {fits} key heads: {shapes}."
        )
    for name, size in (("q", sizes.d), ("v", sizes.d_v)):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise SpecError(f"{name} has head size {size}. It must lie in [1, {MAX_HEAD_SIZE}]: {shapes}.")
    if sizes.b > MAX_SEQUENCES:
        raise SpecError(f"The call has {sizes.b} sequences; the limit is 2^24.")
    slots = 1 if sizes.layout == "packed" else sizes.b
    if (tokens := max(sizes.sq * slots, sizes.sk * (1 if sizes.pages else slots))) > MAX_TOKENS:
        raise SpecError(f"The call has {tokens} tokens; the limit is 2^30.")
    if sizes.pages and not (sizes.pages.total <= MAX_TOKENS and 1 <= sizes.pages.size <= MAX_TOKENS):
        raise SpecError(f"A pool may have up to 2^30 pages, of 1 to 2^30 tokens each: {shapes}.")
