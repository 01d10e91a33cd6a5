"""Every use of CuTe DSL's private API: inline PTX with tied operands, and regions of control flow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, as_numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf

from attnhub.backends.cute.kernels import Value

_LETTERS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def ptx(
    code: str,
    *inputs: Value,
    gives: Sequence[Any] = (),
    changes: Sequence[Value] = (),
    only_if: Value = None,
    pure: bool = False,
) -> list[Value]:
    """Operands count from $0: those that it `changes`, those that it `gives`, then the inputs.

    It returns the first two kinds. Unless they are `pure`, such statements keep their order.
    """
    kinds: list[Any] = [*map(type, changes), *gives]
    values = [*map(as_numeric, inputs), *([] if only_if is None else [Boolean(only_if)])]
    if only_if is not None:
        code = f"@${len(kinds) + len(values) - 1} {code}"
    constraints = [f"={_LETTERS[kind]}" for kind in kinds] + [_LETTERS[type(x)] for x in values]
    types = [kind.mlir_type for kind in kinds]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [x.ir_value() for x in (*values, *changes)],
        code,
        ",".join([*constraints, *map(str, range(len(changes)))]),
        has_side_effects=not pure,
    )
    if len(kinds) < 2:
        return [kind(result) for kind in kinds]
    return [kind(llvm.extractvalue(types[n], result, [n])) for n, kind in enumerate(kinds)]


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value(), [], has_else=False).then_block):
        yield
        scf.yield_([])


@contextlib.contextmanager
def repeat() -> Iterator[Callable[[Value], None]]:
    """A loop that runs at least once. Its last statement calls what this yields, with whether to go round again."""
    loop = scf.WhileOp([], [])
    with ir.InsertionPoint(loop.before.blocks.append()):
        yield lambda again: scf.ConditionOp(Boolean(again).ir_value(), [])
    with ir.InsertionPoint(loop.after.blocks.append()):
        scf.yield_([])
