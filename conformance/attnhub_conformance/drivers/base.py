"""What the suite needs from a framework."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

import attnhub
from attnhub_conformance.call import Call, View
from attnhub_conformance.dtypes import Stored

Arrays = dict[str, Any]
Function = Callable[[Arrays], Arrays]


class Unavailable(Exception):
    """This machine lacks what a case needs."""


class Form(enum.Enum):
    """How much a call asks for."""

    GRADIENTS = "out, lse and gradients"
    LSE = "out and lse"
    OUT = "out"


class Driver(abc.ABC):
    gpus: int  # how many the framework has; 0 when it runs on the CPU
    traces = False  # whether bound functions see their arrays without contents

    @abc.abstractmethod
    def settings(self, calls: Sequence[Call]) -> AbstractContextManager[None]:
        """Sets the framework's switches for these calls: float32 products at full precision, and 64-bit arrays."""

    @abc.abstractmethod
    def put(self, stored: Stored, view: View | None = None) -> Any: ...

    @abc.abstractmethod
    def get(self, array: Any) -> Stored: ...

    @abc.abstractmethod
    def bind(self, call: Call, backend: str, form: Form) -> Function:
        """A function from the call's inputs to its results, each by name, written as the framework's users would."""

    def healthy(self) -> bool:
        """Whether the device still answers. After a fault on a GPU it does not, until the process ends."""
        try:
            return bool(self.get(self.put(Stored(np.ones(1), "float32")) + 1).values[0] == 2)
        except Exception:
            return False


def attend(spec: attnhub.Spec, arrays: Mapping[str, Any], backend: str, form: Form) -> Arrays:
    """The forward pass."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    if form is Form.OUT:
        return {"out": attnhub.attention(spec, q, k, v, backend=backend)}
    out, lse = attnhub.attention(spec, q, k, v, return_lse=True, backend=backend)
    return {"out": out, "lse": lse}


def differentiated(call: Call) -> tuple[list[str], list[str]]:
    """The results that the loss reads, and the inputs whose gradients are taken."""
    results = [name for name in ("out", "lse") if call.loss in (name, "both")]
    return results, ["q", "k", "v", *(["sinks"] if call.sinks else []), *call.learned()]
