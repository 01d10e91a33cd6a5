"""The ways to make a case's calls. A scenario is a function, named in `Case.scenario`, of a Trial and a Case."""

import importlib
from collections.abc import Callable

from attnhub_conformance.case import Case
from attnhub_conformance.scenarios import common
from attnhub_conformance.trial import Trial


def find_scenario(name: str, framework: str) -> Callable[[Trial, Case], None]:
    module = common if hasattr(common, name) else importlib.import_module(f"{__name__}.{framework}")
    scenario: Callable[[Trial, Case], None] = getattr(module, name)
    return scenario
