"""The instructions that Pallas does not offer in the form needed, written on Mosaic GPU's registers and MLIR.

`Interpreted` says in plain array operations what each method does.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from attnhub.backends.pallas.configs import CHUNK, LINE, ROWS
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.tiles import MATRIX, SWIZZLED, Tile

_SHARED, _PLAIN, _SCALAR = plgpu.RefType(SWIZZLED), plgpu.RefType(), plgpu.Layout.WG_SPLAT(())
# jax 0.12 takes an input for written unless told, and refuses that. 0.11 has no way to tell it, and does not mind.
_INPUT = dataclasses.replace(_PLAIN, **dict[str, Any](write=False)) if hasattr(_PLAIN, "write") else _PLAIN
_DEPTH = 16  # of one WGMMA
_DESCRIPTOR_HIGH = 1 << 30 | 8 * LINE >> 4  # the 128-byte swizzle, and the distance between groups of 8 rows
_FIRST_TURN = 8  # Mosaic takes named barrier 0, and one for each warpgroup.


class Hopper:
    interpret = None
    scatter_copies = 1

    def matmul(self, a: Value | Tile, b: Tile, total: Value | None = None) -> Value:
        (depth, n), kind = b.shape, {"float16": "f16", "bfloat16": "bf16"}[b.ref.dtype.name]
        sums, in_registers = n // 2, not isinstance(a, Tile)

        def emit(b_ref: Any, left: Any, *totals: Any) -> Any:
            tied = [x for array in totals for x in _entries(array)]
            b_at = sums + len(tied)
            b_low, b_offsets = _descriptor(b_ref, depth, along_rows=not b.transposed)
            if in_registers:
                operands = [utils.bitcast(pair, _i32()) for pair in left.registers.flat]
            else:
                a_low, a_offsets = _descriptor(left, depth, along_rows=a.transposed)
                operands = [a_low]
            lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
            for step, b_offset in enumerate(b_offsets):
                lines.append(_advance("b", b_at, b_offset))
                if in_registers:
                    source, transposes = _vector(b_at + 1 + 4 * step, 4), ""
                else:
                    lines.append(_advance("a", b_at + 1, a_offsets[step]))
                    source, transposes = "a", f"{a.transposed:d}, "
                lines.append(
                    f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {_vector(0, sums)}, {source}, b, "
                    f"{bool(step or tied):d}, 1, 1, {transposes}{not b.transposed:d};"
                )
            lines.append("wgmma.commit_group.sync.aligned; }")
            return _matrix(_assemble("\n".join(lines), sums, tied, [b_low, *operands]))

        arguments = [(b.ref, _SHARED), (a, MATRIX) if in_registers else (a.ref, _SHARED)]
        return _inline(emit, arguments + [(total, MATRIX)] * (total is not None), _type((ROWS, n), jnp.float32))

    def wait(self, later: int, product: Value) -> Value:
        def emit(array: Any) -> Any:
            tied = _entries(array)
            return _matrix(_assemble(f"wgmma.wait_group.sync.aligned {later};", len(tied), tied, []))

        return _inline(emit, [(product, MATRIX)], _type(product.shape, jnp.float32))

    def take_turn(self, consumer: Value) -> None:
        _named_barrier("sync", consumer)

    def give_turn(self, consumer: Value) -> None:
        _named_barrier("arrive", consumer)

    def take_number(self, counter: Ref, slot: Ref) -> None:
        def emit(source: Any, target: Any) -> None:
            with utils.when(arith.cmpi(arith.CmpIPredicate.eq, _lane(), _int(0))):
                ptx = "{ .reg .b32 n; atom.relaxed.gpu.add.u32 n, [$0], 1; st.shared.u32 [$1], n; }"
                utils.inline_ptx(ptx, utils.memref_ptr(source), _address(target))

        _inline(emit, [(counter, _PLAIN), (slot, _PLAIN)])

    def store(self, chunk: Ref, x: Value) -> None:
        def emit(ref: Any, array: Any) -> None:
            array.store_tiled(utils.memref_reshape(ref, (ROWS // 8, 1, 8, x.shape[1])), swizzle=LINE)

        _inline(emit, [(chunk, _SHARED), (x, MATRIX)])

    def add_to(self, chunk: Ref, matrix: Ref, window: tuple[Any, Any]) -> None:
        plgpu.copy_smem_to_gmem(chunk, matrix.at[window], reduction_op="add")

    def clear_rows(self, chunks: Ref, keep: Ref) -> None:
        def emit(ref: Any, flags: Any) -> None:
            (count, rows, _), (chunk_stride, *_) = ref.type.shape, _strides(ref)
            for first in range(0, rows, 128):
                row = arith.minui(arith.addi(_lane(), _int(first)), _int(rows - 1))
                flag = memref.load(flags, [arith.index_cast(ir.IndexType.get(), row)])
                line = arith.addi(_address(ref), arith.muli(row, _int(LINE)))
                with utils.when(arith.cmpi(arith.CmpIPredicate.eq, flag, _int(0))):
                    for chunk, byte in itertools.product(range(count), range(0, LINE, 16)):
                        offset = chunk * chunk_stride * 2 + byte
                        utils.inline_ptx(f"st.shared.v4.b32 [$0 + {offset}], {{0, 0, 0, 0}};", line)

        _inline(emit, [(chunks, _SHARED), (keep, _INPUT)])

    def column_parts(self, columns: int) -> tuple[Value, Value]:
        def emit() -> Any:
            twice = arith.muli(arith.remui(_lane(), _int(4)), _int(2))
            constants = [_int(n // 4 * 8 + n % 2) for n in range(columns // 2)]
            return _matrix(constants, True), _matrix([twice] * (columns // 2), True)

        parts: tuple[Value, Value] = _inline(emit, [], (_type((ROWS, columns), jnp.int32),) * 2)
        return parts

    def gather(self, array: Ref, indices: Sequence[Value]) -> Value:
        def emit(ref: Any, *at: Any) -> Any:
            loaded = [llvm.load(ref.type.element_type, pointer) for pointer in _pointers(ref, at)]
            return _matrix(loaded, utils.is_signed(array.dtype))

        return _inline(emit, [(array, _INPUT), *((x, MATRIX) for x in indices)], _type(indices[0].shape, array.dtype))

    def scatter_add(self, copies: Ref, consumer: Value, indices: Sequence[Value], x: Value) -> None:
        def emit(ref: Any, terms: Any, *at: Any) -> None:
            for pointer, term in zip(_pointers(ref, at), _entries(terms), strict=True):
                nonzero = arith.cmpf(arith.CmpFPredicate.UNE, term, utils.c(0.0, term.type))
                utils.inline_ptx("red.relaxed.gpu.add.f32 [$0], $1;", pointer, term, predicate=nonzero)

        _inline(emit, [(copies.at[0], _PLAIN), *((each, MATRIX) for each in (x, *indices))])


def _inline(emit: Callable[..., Any], arguments: Sequence[tuple[Any, Any]], returns: Any = None) -> Any:
    decorate = plgpu.inline_mgpu(arg_types=[kind for _, kind in arguments], return_type=returns)
    return decorate(lambda _, *args: emit(*args))(*(argument for argument, _ in arguments))


def _type(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct(shape, dtype, layout=MATRIX)


def _named_barrier(operation: str, consumer: Value) -> None:
    def emit(index: Any) -> None:
        name = arith.addi(index.registers.item(), _int(_FIRST_TURN))
        utils.inline_ptx(f"bar.{operation} $0, 256;", name, convergent=True)

    _inline(emit, [(consumer, _SCALAR)])


def _descriptor(ref: Any, depth: int, *, along_rows: bool) -> tuple[Any, list[int]]:
    """The low word of a tile's WGMMA descriptor, and what each step along the product's depth adds to it."""
    chunk_bytes = _strides(ref)[0] * 2
    steps = range(0, depth, _DEPTH)
    offsets = [k * LINE if along_rows else k // CHUNK * chunk_bytes + k % CHUNK * 2 for k in steps]
    start = arith.shrui(arith.andi(_address(ref), _int(2**18 - 1)), _int(4))
    return start, [(offset >> 4) + (chunk_bytes >> 4 << 16 if along_rows else 0) for offset in offsets]


def _advance(name: str, operand: int, offset: int) -> str:
    return f"add.u32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def _assemble(ptx: str, results: int, tied: list[Any], words: list[Any]) -> list[Any]:
    """Float results, which start out as `tied` if that is not empty."""
    f32 = ir.F32Type.get()
    constraints = ",".join(["=f"] * results + [str(n) for n in range(len(tied))] + ["r"] * len(words))
    packed = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * results), [*tied, *words], ptx, constraints, has_side_effects=True
    )
    return [llvm.extractvalue(f32, packed, [n]) for n in range(results)]


def _entries(array: Any) -> list[Any]:
    """A matrix's entries in WGMMA's order: for each 8 columns, a pair of the thread's first row, then of its second."""
    return [vector.extract(pair, [], [n]) for pair in array.registers.flat for n in (0, 1)]


def _matrix(entries: Sequence[Any], signed: bool | None = None) -> Any:
    kind = ir.VectorType.get((2,), entries[0].type)
    pairs = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((ROWS, 2 * len(entries))), object)
    for n, place in enumerate(np.ndindex(pairs.shape)):
        pairs[place] = vector.from_elements(kind, entries[2 * n : 2 * n + 2])
    return mgpu.FragmentedArray(_registers=pairs, _layout=mgpu.WGMMA_LAYOUT, _is_signed=signed)


def _pointers(ref: Any, indices: Sequence[Any]) -> list[Any]:
    i64, base, pointers = ir.IntegerType.get_signless(64), utils.memref_ptr(ref), []
    for at in zip(*map(_entries, indices), strict=True):
        offset = utils.c(0, i64)
        for index, stride in zip(at, _strides(ref), strict=True):
            offset = arith.addi(offset, arith.muli(arith.extui(i64, index), utils.c(stride, i64)))
        pointers.append(utils.getelementptr(base, [offset], ref.type.element_type))
    return pointers


def _lane() -> Any:
    return arith.remui(utils.thread_idx(), _int(128))


def _address(ref: Any) -> Any:
    return llvm.ptrtoint(_i32(), utils.memref_ptr(ref))


def _strides(ref: Any) -> list[int]:
    return list(ref.type.get_strides_and_offset()[0])


def _i32() -> Any:
    return ir.IntegerType.get_signless(32)


def _int(value: int) -> Any:
    return utils.c(value, _i32())
