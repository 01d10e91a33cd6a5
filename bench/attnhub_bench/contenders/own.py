"""attnhub, through its public call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from torch import Tensor

import attnhub
from attnhub.dispatch.registry import BUILT_IN, backends, registry
from attnhub.frameworks import torch_eager
from attnhub_bench.contenders.base import Contender, Refused
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.specs import arguments, make_spec, restored

AUTO = "auto"  # whichever backend attnhub chooses
OWN = "own"  # its choice among its own kernels


def own_names() -> list[str]:
    return [*backends(), AUTO]


def attend_with(attention: Callable[..., Tensor], inputs: Inputs, backend: str | None = None) -> Attend:
    """The case's call of `attnhub.attention`, or of a function like it."""
    (q, k, v), spec = arguments(inputs), make_spec(inputs)
    renewed = inputs.case.changing or inputs.case.mask == "documents"  # new arrays make a new spec on every step
    return restored(inputs, lambda: attention(make_spec(inputs) if renewed else spec, q, k, v, backend=backend))


class Attnhub(Contender):
    own = True

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        try:
            yield attend_with(attnhub.attention, inputs, None if self.name in (AUTO, OWN) else self.name)
        except attnhub.UnsupportedError as error:
            raise Refused(str(error)) from error

    def ran(self, inputs: Inputs) -> str:
        if self.name not in (AUTO, OWN):
            return ""
        train = inputs.dout is not None
        report = attnhub.explain(make_spec(inputs), *arguments(inputs), return_lse=train)
        return "+".join(dict.fromkeys(map(str, (report.forward, report.backward)[: 1 + train])))


class OwnKernels(Attnhub):
    """The dispatcher's choice for each pass, while `native` and plugins run only when named, as approximate ones do."""

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        with ExitStack() as stack:
            for name, backend in registry().backends.items():
                if name == "native" or name not in BUILT_IN:
                    stack.enter_context(mock.patch.object(backend, "approximate", True))
            torch_eager.forget()  # A worker also makes these calls for `auto`, before and after.
            stack.callback(torch_eager.forget)
            yield stack.enter_context(super().prepare(inputs, variant))
