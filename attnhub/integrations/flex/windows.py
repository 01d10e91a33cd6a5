"""Recognises the mask functions that are causal or a window. More kernels take those than take a function."""

from __future__ import annotations

from typing import Any

from attnhub.integrations.parts import window
from attnhub.masks import Mask

Linear = tuple[int, int, int]  # the factors of i, j and 1

_SUMS = {"__add__": (1, 1), "__radd__": (1, 1), "__sub__": (1, -1), "__rsub__": (-1, 1)}
# x <= y is x - y <= 0, and so on: the places of the smaller and the larger, and the least gap between them.
_COMPARISONS = {"__le__": (0, 1, 0), "__lt__": (0, 1, 1), "__ge__": (1, 0, 0), "__gt__": (1, 0, 1)}


def simplified(custom: Mask) -> Mask | None:
    """What a noted function keeps, under `align="start"`: a built-in mask if it only bounds i - j, or else itself."""
    _, text, *inputs = custom.key[1][1:]
    if (limits := _limits(text, inputs)) is None:
        return custom
    lefts, rights = ([-c for i, j, c in limits if i == sign and j == -sign] for sign in (1, -1))
    if len(lefts) + len(rights) < len(limits) or min([0, *lefts, *rights]) < 0:
        return custom
    return window(min(lefts) if lefts else None, min(rights) if rights else None)


def _limits(text: str, inputs: list[Any]) -> list[Linear] | None:
    """The sums that are all at most 0 where the function is true. An integer is the largest of its own sums."""
    integers: dict[str, list[Linear]] = {"i": [(1, 0, 0)], "j": [(0, 1, 0)]}
    integers.update({f"input{n}": [(0, 0, x)] for n, x in enumerate(inputs) if isinstance(x, int)})
    truths: dict[str, list[Linear]] = {}
    *steps, result = text.split(";")
    for n, step in enumerate(steps):
        name, *labels = step.removeprefix("torch.").split()
        known = [integers[label] for label in labels if label in integers]
        if name == "new_ones":  # which `and_masks` starts from
            truths[f"step{n}"] = []
        elif name == "__and__" and labels[0] in truths and labels[1] in truths:
            truths[f"step{n}"] = truths[labels[0]] + truths[labels[1]]
        elif len(known) < len(labels):
            continue
        elif name in _COMPARISONS and len(known[_COMPARISONS[name][1]]) == 1:
            smaller, larger, gap = _COMPARISONS[name]
            truths[f"step{n}"] = [_sum(x, known[larger][0], 1, -1, gap) for x in known[smaller]]
        elif name in _SUMS and len(known[0]) == len(known[1]) == 1:
            integers[f"step{n}"] = [_sum(known[0][0], known[1][0], *_SUMS[name], 0)]
        elif name in ("abs", "__abs__") and len(known[0]) == 1:
            integers[f"step{n}"] = [known[0][0], _sum(known[0][0], (0, 0, 0), -1, 0, 0)]
    return truths.get(result)


def _sum(x: Linear, y: Linear, a: int, b: int, c: int) -> Linear:
    return a * x[0] + b * y[0], a * x[1] + b * y[1], a * x[2] + b * y[2] + c
