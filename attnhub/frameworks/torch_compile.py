"""What Dynamo reads in place of the few functions that it cannot follow.

It is imported as soon as Dynamo is, which also registers the operators ahead of loading a saved program.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnhub import ops
from attnhub.dispatch import naming
from attnhub.frameworks import Framework, framework_of, torch_eager, torch_private
from attnhub.frameworks import torch as from_torch
from attnhub.frameworks import torch_operators as torch_operators
from attnhub.frameworks.torch_call import Attention
from attnhub.spec import expr, noted, text, tracing
from attnhub.spec.expr import Expr
from attnhub.spec.mask import Mask


class _Context:
    # Dynamo cannot call into a ContextVar, but it reads and guards a property that is written in C.
    backend = property(naming.in_use.get)


_CONTEXT = _Context()


def _named(argument: str | None) -> str | None:
    """Dynamo would not notice ATTNHUB_BACKEND being set later, so the operators read that as they run."""
    if argument is not None:
        return argument
    in_use = _CONTEXT.backend  # the getter's default, which is _CONTEXT, outside any `use`
    return in_use if isinstance(in_use, str) else None


def _framework_of(q: Any) -> Framework:
    return from_torch if isinstance(q, torch.Tensor) else torch.compiler.disable(framework_of)(q)  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text_of_graph_at(address: int) -> str:
    return text.graph_text(next(graph for graph in expr.alive() if id(graph) == address))


def _graph_text(graph: Expr) -> Any:
    return _text_of_graph_at(id(graph))  # `id` guards on the graph, which is interned.


def _noting(name: str) -> Callable[..., noted.Noted]:
    parameters = tuple(inspect.signature(getattr(ops, name)).parameters)

    def function(*args: Any, **keywords: Any) -> noted.Noted:
        return noted.Noted(name, (*args, *[keywords[parameter] for parameter in parameters[len(args) :]]))

    return function


_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    naming.named: _named,
    framework_of: _framework_of,
    text.graph_text: _graph_text,
    tracing.trace: noted.note,
    **{getattr(ops, name): _noting(name) for name in ops.__all__},
}
for _original, _substitute in _SUBSTITUTES.items():
    torch.compiler.substitute_in_graph(_original)(_substitute)
# Where Dynamo gives up on a caller, it goes on to try each function below. An original must then meet no substitute.
_EAGER: list[Any] = [torch_eager.forward, torch_eager.backward, Attention.backward]
for _function in (*_SUBSTITUTES, *_EAGER):
    torch_private.never_compile(_function)
torch_private.follow_operators(Mask, noted.Noted)
