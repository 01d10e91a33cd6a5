"""One attention call for torch and JAX, run by whichever kernel is fastest for it."""

from attnhub import masks
from attnhub.api import attention, attention_backward, explain
from attnhub.dispatch.naming import use
from attnhub.dispatch.registry import backends, hookimpl
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.pytrees import register_on_import as _register_pytrees
from attnhub.spec.layouts import Dense, Packed
from attnhub.spec.spec import Spec

__all__ = [
    "Dense",
    "Packed",
    "Spec",
    "SpecError",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "backends",
    "explain",
    "hookimpl",
    "masks",
    "use",
]

_register_pytrees()
