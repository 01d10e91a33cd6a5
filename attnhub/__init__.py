"""One attention call for torch and JAX, run by whichever kernel is fastest for it."""

# A subpackage's first import binds its name here. That happens now, so that it cannot later hide `backends()`.
from attnhub import backends as _backends  # noqa: F401
from attnhub import integrations, masks, ops, scores
from attnhub.api import attention, attention_backward, explain, plan, tune
from attnhub.dispatch.naming import use
from attnhub.dispatch.registry import backends, hookimpl
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.pytrees import register_on_import as _register_pytrees
from attnhub.merging import merge
from attnhub.spec.dropout import Dropout
from attnhub.spec.layouts import Dense, Packed, Paged
from attnhub.spec.scales import Scales
from attnhub.spec.spec import Spec

__all__ = [
    "Dense",
    "Dropout",
    "Packed",
    "Paged",
    "Scales",
    "Spec",
    "SpecError",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "backends",
    "explain",
    "hookimpl",
    "integrations",
    "masks",
    "merge",
    "ops",
    "plan",
    "scores",
    "tune",
    "use",
]

_register_pytrees()
