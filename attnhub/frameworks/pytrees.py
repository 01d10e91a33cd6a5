"""Makes specs and their parts pytrees of a framework as soon as that is imported, before attnhub or after."""

from __future__ import annotations

import importlib
from types import ModuleType

import wrapt

from attnhub.spec.dropout import Dropout
from attnhub.spec.layouts import Dense, Packed
from attnhub.spec.mask import Mask, Score
from attnhub.spec.record import rebuild
from attnhub.spec.spec import Spec

_RECORDS = (Spec, Dense, Packed, Mask, Score, Dropout)


def register_on_import() -> None:
    wrapt.register_post_import_hook(_register_with_jax, "jax")
    wrapt.register_post_import_hook(_register_with_torch, "torch")


def _register_with_jax(jax: ModuleType) -> None:
    for cls in _RECORDS:
        jax.tree_util.register_pytree_node(cls, lambda record: (record.arrays, record.key), rebuild)


def _register_with_torch(_: ModuleType) -> None:
    private = importlib.import_module("attnhub.frameworks.torch_private")
    for cls in _RECORDS:
        private.register_pytree_node(
            cls, lambda record: (list(record.arrays), record.key), lambda arrays, key: rebuild(key, arrays)
        )
