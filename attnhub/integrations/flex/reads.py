"""Finds in a function's bytecode what it reads of each variable that it captures."""

from __future__ import annotations

import dis
from types import CodeType
from typing import TypeAlias

from attnhub.dispatch.bounded import BoundedCache

# The attributes that are read of an object, and of those in turn. None if the object itself is used.
Attributes: TypeAlias = "dict[str, Attributes] | None"

_VARIABLE_OPCODES = frozenset((*dis.haslocal, *dis.hasfree))


class Reads:
    """Stands for a code object too, whose own hash is computed anew each time."""

    __slots__ = ("cells", "code", "first", "globals")

    def __init__(self, code: CodeType) -> None:
        self.code = code  # It stays alive, so its id is not reused.
        names: dict[str, Attributes] = {}
        variables: dict[str, Attributes] = {}
        _scan(code, code.co_freevars, names, variables)
        self.globals = tuple(names.items())
        self.cells = tuple(variables.get(name) for name in code.co_freevars)
        self.first = variables.get(code.co_varnames[0], {}) if code.co_argcount else None  # a method's `self`


_known: BoundedCache[Reads] = BoundedCache()


def reads_of(code: CodeType) -> Reads:
    return _known.get(id(code)) or _known.add(id(code), Reads(code))


def _scan(
    code: CodeType, outer: tuple[str, ...], names: dict[str, Attributes], variables: dict[str, Attributes]
) -> None:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for n, instruction in enumerate(instructions):
        name, value = instruction.opname, instruction.argval
        if name in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_SUBSCR") or (name == "STORE_DEREF" and value in outer):
            names[""] = None  # A function that imports, or assigns outside itself, reads a name that nothing has.
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            _note(names, value, instructions[n + 1 :])
        elif instruction.opcode in _VARIABLE_OPCODES:
            *others, last = value if isinstance(value, tuple) else (value,)  # From Python 3.13 one may name two.
            variables.update(dict.fromkeys(others))
            _note(variables, last, instructions[n + 1 :] if name.startswith("LOAD") else [])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A variable that it shares has been noted as used whole.
            _scan(constant, outer, names, {})


def _note(uses: dict[str, Attributes], name: str, following: list[dis.Instruction]) -> None:
    if not following or following[0].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        uses[name] = None
    elif (attributes := uses.setdefault(name, {})) is not None:
        _note(attributes, following[0].argval, following[1:])
