"""The protocol between attnhub and a backend."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from attnhub.dispatch.capabilities import Capabilities
from attnhub.spec.problem import Problem
from attnhub.spec.record import Array

API_VERSION = 1


class Gradients(NamedTuple):
    """Each in the shape and dtype of its input. `dsinks` is None without sinks.

    `darrays` has one for each of `Problem.differentiated`: of the score's float arrays, in order, and then the bias.
    """

    dq: Array
    dk: Array
    dv: Array
    dsinks: Array | None = None
    darrays: tuple[Array, ...] = ()


class Candidate(NamedTuple):
    """One way to run a pass, with a guess at its time for when nothing has been measured.

    Measurements know a configuration by `str(config)`, so that must be stable, and free of lengths and batch sizes.
    """

    config: Hashable
    microseconds: float


# (q, k, v, arrays) -> (out, lse). lse may be None unless the problem has the feature "lse".
Forward: TypeAlias = Callable[[Array, Array, Array, Sequence[Array]], tuple[Array, Array | None]]
# (q, k, v, arrays, out, lse, dout, dlse) -> gradients. dlse is None unless the problem has "lse_gradient".
Backward: TypeAlias = Callable[[Array, Array, Array, Sequence[Array], Array, Array, Array, Array | None], Gradients]


class Backend(abc.ABC):
    """A way to compute attention. Its methods are given only non-empty problems that its capabilities cover.

    `forward` and `backward` do the slow work, compiling included, and return a function that attnhub keeps and calls
    for each run of that problem, with the framework's own arrays and outside its autograd.
    """

    name: str
    api_version: int  # the `API_VERSION` that the backend was written for, as a literal
    capabilities: Sequence[Capabilities]
    approximate: bool = False  # runs only when named
    symbolic_sizes: bool = False  # its sizes reach a run only through attnhub's runner: see docs/dispatch.md
    version: str = "1"  # change it when the kernels change: users' tuning results for another version are not used
    measurements: Sequence[Path] = ()  # files of shipped measurements

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        """The configurations worth timing for `problem.which` pass: at least one."""
        return [Candidate(None, estimate(problem, efficiency=0.3))]

    def compiles_per_shape(self, problem: Problem, config: Any) -> bool:
        """Whether every new length or batch size compiles again. If so, it is avoided for calls whose lengths vary."""
        return False

    @abc.abstractmethod
    def forward(self, problem: Problem, config: Any) -> Forward: ...

    def backward(self, problem: Problem, config: Any) -> Backward:
        raise NotImplementedError(f"Backend {self.name!r} declares a backward pass but does not define one.")


def estimate(problem: Problem, efficiency: float) -> float:
    """Microseconds for a kernel that reaches this share of the device's limits. Good for ranking, and no more."""
    # Per multiprocessor of an H100, in FLOPs and bytes a microsecond; per core of a CPU, roughly. Then an empty call.
    flops, bandwidth, launch = (5e4, 5e3, 15.0) if problem.device.platform == "cpu" else (6e6, 2.3e4, 2.5)
    return (launch + max(problem.flops / flops, problem.bytes_moved / bandwidth) / problem.device.cores) / efficiency
