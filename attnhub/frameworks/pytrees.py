"""Makes specs and their parts pytrees of a framework as soon as that is imported, before attnhub or after."""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType
from typing import Any

import wrapt

from attnhub.spec.dropout import Dropout
from attnhub.spec.layouts import Dense, Packed, Paged
from attnhub.spec.mask import Mask, Score
from attnhub.spec.record import Key, admit_numbers, rebuild
from attnhub.spec.scales import Scales
from attnhub.spec.spec import Spec
from attnhub.spec.text import from_text, to_text

_RECORDS = (Spec, Dense, Packed, Paged, Mask, Score, Scales, Dropout)


def register_on_import() -> None:
    wrapt.register_post_import_hook(_register_with_jax, "jax")
    wrapt.register_post_import_hook(_register_with_torch, "torch")
    wrapt.register_post_import_hook(_register_with_dynamo, "torch._dynamo")


def _register_with_dynamo(_: ModuleType) -> None:
    try:
        importlib.import_module("attnhub.frameworks.torch_compile")
    except Exception as error:  # It runs inside Dynamo's own import, which must not fail for code that never calls us.
        warnings.warn(f"attnhub cannot be compiled by this version of torch: {error!r}", RuntimeWarning, stacklevel=1)


def _register_with_jax(jax: ModuleType) -> None:
    for cls in _RECORDS:
        jax.tree_util.register_pytree_node(cls, lambda record: (record.arrays, record.key), rebuild)


def _register_with_torch(torch: ModuleType) -> None:
    private = importlib.import_module("attnhub.frameworks.torch_private")
    admit_numbers(torch.SymInt, torch.SymFloat)
    for cls in _RECORDS:
        private.register_pytree_node(
            cls,
            lambda record: (list(record.arrays), record.key),
            lambda arrays, key: rebuild(key, arrays),
            flatten_with_keys_fn=lambda record: (
                [(private.SequenceKey(n), x) for n, x in enumerate(record.arrays)],
                record.key,
            ),
            serialized_type_name=f"attnhub.{cls.__name__}",
            to_dumpable_context=_dumpable,
            from_dumpable_context=lambda parts: from_text(*parts),
        )


def _dumpable(key: Key) -> list[Any]:
    integers: list[int] = []
    floats: list[float] = []
    return [to_text(key, integers, floats), integers, floats]
