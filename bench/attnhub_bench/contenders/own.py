"""attnhub, through its public call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import attnhub
from attnhub.dispatch.registry import backends
from attnhub_bench.cases import Case
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused
from attnhub_bench.inputs import Attend, Inputs
from attnhub_bench.specs import make_spec, missing_feature

AUTO = "auto"  # whichever backend attnhub chooses


def own_names() -> list[str]:
    return [*backends(), AUTO]


class Attnhub(Contender):
    own = True

    def variants(self, case: Case) -> tuple[str, ...]:
        if feature := missing_feature(case):
            raise Refused(f"attnhub has no {feature}", "not built")
        return (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        backend = None if self.name == AUTO else self.name
        q, k, v, spec = inputs.q, inputs.k, inputs.v, make_spec(inputs)
        try:
            if inputs.case.changing or inputs.case.mask == "documents":  # new arrays make a new spec on every step
                yield lambda: attnhub.attention(make_spec(inputs), q, k, v, backend=backend)
            else:
                yield lambda: attnhub.attention(spec, q, k, v, backend=backend)
        except attnhub.UnsupportedError as error:
            raise Refused(str(error)) from error
