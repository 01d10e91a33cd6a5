"""Every case, for every backend and framework."""

import functools
import importlib.util

from attnhub_conformance.case import Case
from attnhub_conformance.cases import faults, features, pictures, runtime

CAN_DRAW = importlib.util.find_spec("hypothesis") is not None


@functools.cache
def all_cases() -> tuple[Case, ...]:
    written = (*faults.CASES, *pictures.CASES, *features.CASES, *runtime.CASES)
    if not CAN_DRAW:
        return written
    from attnhub_conformance.cases.drawn import draw_cases

    return (*written, *draw_cases())
