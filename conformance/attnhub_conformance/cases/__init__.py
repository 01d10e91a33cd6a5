"""Every case, for every backend and framework."""

import importlib.util

from attnhub_conformance.case import Case
from attnhub_conformance.cases import faults, features, flexible_masks, inference, pictures, runtime, scores

WRITTEN = (*faults.CASES, *pictures.CASES, *features.CASES, *flexible_masks.CASES, *scores.CASES, *runtime.CASES)
WRITTEN += inference.CASES
GROUPS = {  # features, for `-k`
    "flexible": {case.feature for case in (*flexible_masks.CASES, *scores.CASES)},
    "inference": {case.feature for case in inference.CASES},
}
CAN_DRAW = importlib.util.find_spec("hypothesis") is not None


def all_cases(tier: str) -> tuple[Case, ...]:
    """The written cases, and as many random ones as the tier runs."""
    if not CAN_DRAW:
        return WRITTEN
    from attnhub_conformance.cases.drawn import draw_cases

    return (*WRITTEN, *draw_cases(tier))
