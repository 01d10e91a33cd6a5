"""What a backend supports, as data."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence, Set
from typing import Literal

from attnhub.spec.problem import FEATURES, INFERENCE_FEATURES, Feature, Pass, Problem
from attnhub.spec.sizes import MAX_HEAD_SIZE
from attnhub.spec.symbolic import typical


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capabilities:
    """A set of problems. A backend lists one or more, and must run any problem that lies in one of them.

    Attributes:
        passes: "forward", "backward" or both.
        frameworks: "torch", "jax" or both.
        platforms: "cpu", "cuda", "rocm", "mps", "tpu", ...; None for all.
        archs: on "cuda", the compute capabilities, such as `range(80, 1000)` or `[90]`; None for all.
        dtypes: of q, which k and v share but for the feature "fp8_cache".
        features: all that a problem may use; see `Feature`.
        head_sizes: for q and k, and for v.
        sizes: the values allowed for any other of `Problem`'s sizes, by name: `{"b": range(2**16)}`.
        packages: the modules needed, each with the command that installs it.
        interpreted: for tests: runs only when named, and with ATTNHUB_INTERPRET=1.
        named_only: runs only when named.
        capturable: False if, from torch, it raises UnsupportedError while a CUDA graph is being captured.
    """

    passes: Set[Pass] = frozenset({"forward", "backward"})
    frameworks: Set[str] = frozenset({"torch", "jax"})
    platforms: Set[str] | None = None
    archs: Sequence[int] | None = None
    dtypes: Set[str]
    features: Set[Feature] = frozenset()
    head_sizes: Sequence[int] = range(1, MAX_HEAD_SIZE + 1)
    sizes: Mapping[Literal["b", "sq", "sk", "hq", "hk", "page_size"], Sequence[int]] = dataclasses.field(
        default_factory=dict
    )
    packages: Mapping[str, str] = dataclasses.field(default_factory=dict)
    interpreted: bool = False
    named_only: bool = False
    capturable: bool = True

    def __post_init__(self) -> None:
        known = FEATURES | INFERENCE_FEATURES
        if unknown := sorted(set(self.features) - known):
            raise ValueError(f"Unknown features {unknown}. The known ones are {sorted(known)}.")
        if not (self.capturable or self.named_only):
            raise ValueError("What is not capturable must be named_only: a call may be captured after it is chosen.")

    def missing_packages(self) -> list[str]:
        return [f"needs {module}: {install}" for module, install in self.packages.items() if not _installed(module)]

    def wrong_place(self, problem: Problem) -> list[str]:
        """The reasons against that concern the pass, framework or device, whatever the call."""
        device, reasons = problem.device, []
        if problem.which not in self.passes:
            reasons.append(f"has no {problem.which} pass")
        elif problem.which == "backward" and (causes := problem.without_gradients):
            reasons.append(f"has no gradients through {causes}")
        if problem.framework not in self.frameworks:
            reasons.append(f"does not run from {problem.framework}")
        if self.platforms is not None and device.platform not in self.platforms:
            reasons.append(f"does not run on {device.platform}")
        elif device.platform == "cuda" and self.archs is not None and int(device.arch[2:]) not in self.archs:
            reasons.append(f"does not run on {device.arch}")
        return reasons

    def reasons(self, problem: Problem, *, named: bool = True) -> list[str]:
        """Every reason why `problem` is not in this set; none if it is."""
        reasons = self.wrong_place(problem) + self.missing_packages()
        if self.interpreted and not (named and interpreting()):
            reasons.append(f"runs on {problem.device.platform} only when named and ATTNHUB_INTERPRET=1 is set")
        if self.named_only and not named:
            reasons.append(f"runs from {problem.framework} only when named")
        if problem.dtype not in self.dtypes:
            reasons.append(f"does not take {problem.dtype}")
        sizes = dict.fromkeys((problem.d, problem.d_v))
        reasons += [f"does not take head size {size}" for size in sizes if size not in self.head_sizes]
        for name, allowed in self.sizes.items():
            if not _among(size := getattr(problem, name), allowed):
                reasons.append(f"does not take {name}={typical(size)}, only {allowed}")
        return reasons + [f"does not support {feature}" for feature in sorted(problem.features - self.features)]


def reasons_against(declared: Sequence[Capabilities], problem: Problem, *, named: bool = True) -> list[str]:
    """Why no declaration covers `problem`, from the one that comes closest; none if one does."""
    found = [(len(one.wrong_place(problem)), one.reasons(problem, named=named)) for one in declared]
    return min(found, key=lambda pair: (pair[0], len(pair[1])), default=(0, ["declares no capabilities"]))[1]


def interpreting() -> bool:
    return os.environ.get("ATTNHUB_INTERPRET") == "1"


def _among(size: int, allowed: Sequence[int]) -> bool:
    """A range would search itself for a symbolic size."""
    if isinstance(allowed, range) and allowed.step > 0:
        return allowed.start <= size < allowed.stop and (size - allowed.start) % allowed.step == 0
    return int(size) in allowed


@functools.cache
def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # from the parent of a dotted name
        return False
