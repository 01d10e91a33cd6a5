"""Single instructions of Hopper. Addresses are integers: 32 bits in shared memory, 64 in global."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels.mlir_private import ptx
from attnhub.plugin import FP8

HALVES = {"float16": "f16", "bfloat16": "bf16"}
_LOADS = {"bool": "u8", "int8": "s8", "uint8": "u8", "int16": "s16", "int32": "s32", "int64": "s64"}


def names(start: int, count: int) -> str:
    """A vector of operands."""
    return "{" + ", ".join(f"${n}" for n in range(start, start + count)) + "}"


def thread() -> Value:
    return cute.arch.thread_idx()[0]


def lane() -> Value:
    return thread() & 31


def uniform(x: Value) -> Value:
    """Tells the compiler that a warp agrees on x, so that it can live in a uniform register."""
    return cute.arch.shuffle_sync(x, 0)


def elected() -> Value:
    """True in one lane of the warp, always the same."""
    return ptx("elect.sync _|$0, -1;", gives=[Boolean])[0]


def follow_last_kernel() -> None:
    """Call it before touching global memory. The next kernel may then start, as far as this same call."""
    ptx("griddepcontrol.wait;")
    ptx("griddepcontrol.launch_dependents;")


def unset(count: int) -> list[Value]:
    return ptx("", gives=[Int32] * count)


def exp2(x: Value) -> Value:
    return ptx("ex2.approx.ftz.f32 $0, $1;", x, gives=[Float32])[0]


def approximate(name: str, x: Value) -> Value:
    return ptx(f"{name}.approx{'.ftz' * (name != 'tanh')}.f32 $0, $1;", x, gives=[Float32], pure=True)[0]


def fma(a: Value, b: Value, c: Value) -> Value:
    return ptx("fma.rn.f32 $0, $1, $2, $3;", Float32(a), Float32(b), Float32(c), gives=[Float32], pure=True)[0]


def first_bit(x: Value) -> Value:
    """32 if there is none."""
    return ptx("{ .reg .b32 r; brev.b32 r, $1; clz.b32 $0, r; }", x, gives=[Int32], pure=True)[0]


def bits(start: Value, count: Value) -> Value:
    """Both are taken as unsigned, and held to 32."""
    return ptx("bmsk.clamp.b32 $0, $1, $2;", start, count, gives=[Int32], pure=True)[0]


def clear_unless(word: Value, tests: Sequence[Value]) -> Value:
    """Clears bit n unless test n holds."""
    for test in {id(x): x for x in tests}.values():
        kept = 0xFFFFFFFF - sum(1 << n for n, x in enumerate(tests) if x is test)
        (word,) = ptx(f"@!$1 and.b32 $0, $0, {kept};", test, changes=[word], pure=True)
    return word


def hide_unless(word: Value, values: Sequence[Value], fill: float) -> list[Value]:
    """`fill` for each value whose bit is 0. Written as one block, ptxas moves seven bits to predicates at once."""
    count, other = len(values), f"0f{struct.pack('>f', fill).hex()}"
    tests = (
        f"and.b32 x, ${count}, {1 << n}; setp.ne.b32 p, x, 0; selp.f32 ${n}, ${n}, {other}, p;" for n in range(count)
    )
    return ptx(f"{{ .reg .pred p; .reg .b32 x; {' '.join(tests)} }}", word, changes=values, pure=True)


def pack(low: Value, high: Value, dtype: str) -> Value:
    return ptx(f"cvt.rn.{HALVES[dtype]}x2.f32 $0, $2, $1;", low, high, gives=[Int32])[0]


def pack_fp8(*four: Value) -> Value:
    """They saturate."""
    halves = "cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
    return ptx(f"{{ .reg .b16 a, b; {halves} mov.b32 $0, {{a, b}}; }}", *map(Float32, four), gives=[Int32])[0]


def widen_fp8(four: Value, dtype: str) -> list[Value]:
    """To two pairs."""
    code = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    pairs = ptx(code, four, gives=[Int32] * 2, pure=True)
    halves = (unpack(pair, "float16") for pair in pairs)
    return pairs if dtype == "float16" else [pack(low, high, dtype) for low, high in halves]


def pick_bytes(low: Value, high: Value, places: int) -> Value:
    """Each of the four hexadecimal digits names one of the eight."""
    return ptx(f"prmt.b32 $0, $1, $2, {places};", low, high, gives=[Int32], pure=True)[0]


def unpack(pair: Value, dtype: str) -> list[Value]:
    if dtype == "bfloat16":
        return [(pair << 16).bitcast(Float32), (pair & -65536).bitcast(Float32)]
    code = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return ptx(code, pair, gives=[Float32] * 2, pure=True)


def load(address: Value, kind: Any = Int32, count: int = 1, offset: int = 0) -> list[Value]:
    code = f"ld.{_space(address)}{_vector(count, kind)} {names(0, count)}, [${count} + {offset}];"
    return ptx(code, address, gives=[kind] * count)


def store(address: Value, values: Sequence[Value], offset: int = 0, only_if: Value = None) -> None:
    kind = _vector(len(values), type(values[0]))
    ptx(f"st.{_space(address)}{kind} [$0 + {offset}], {names(1, len(values))};", address, *values, only_if=only_if)


def load_as(address: Value, dtype: str) -> Value:
    """One element of an array, as the expression graph holds it."""
    if dtype in _LOADS:
        (x,) = ptx(f"ld.global.{_LOADS[dtype]} $0, [$1];", address, gives=[Int64 if dtype == "int64" else Int32])
        return x != 0 if dtype == "bool" else x
    if dtype in HALVES:
        return unpack(ptx("ld.global.u16 $0, [$1];", address, gives=[Int32])[0], dtype)[0]
    if dtype == "float64":
        return ptx("{ .reg .f64 x; ld.global.f64 x, [$1]; cvt.rn.f32.f64 $0, x; }", address, gives=[Float32])[0]
    return load(address, Float32)[0]


def store_as(address: Value, values: Sequence[Value], dtype: str) -> None:
    """One float, or two or four that lie side by side."""
    if dtype == "float32" or (dtype in HALVES and len(values) > 1):
        pairs = zip(values[::2], values[1::2], strict=True)
        store(address, values if dtype == "float32" else [pack(low, high, dtype) for low, high in pairs])
        return
    if dtype == FP8:
        ptx(f"st.global.b{8 * len(values)} [$0], $1;", address, pack_fp8(*(*values, 0.0, 0.0)[:4]))
        return
    kind, bits, rounding = (HALVES[dtype], 16, ".rn") if dtype in HALVES else ("f64", 64, "")
    for n, x in enumerate(values):
        converted = f".reg .b{bits} y; cvt{rounding}.{kind}.f32 y, $1;"
        ptx(f"{{ {converted} st.global.b{bits} [$0 + {n * bits // 8}], y; }}", address, x)


def take_ticket(counter: Value, only_if: Value) -> Value:
    return ptx("atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", counter, gives=[Int32], only_if=only_if)[0]


def sync(barrier: Value, threads: int) -> None:
    ptx(f"bar.sync $0, {threads};", barrier)


def signal(barrier: Value, threads: int) -> None:
    ptx(f"bar.arrive $0, {threads};", barrier)


def publish() -> None:
    """Makes a warp's writes to shared memory visible to the tensor cores and TMA. An arrival follows."""
    ptx("fence.proxy.async.shared::cta;")
    cute.arch.sync_warp()


def init_barrier(barrier: Value, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def arrive(barrier: Value, expected_bytes: int = 0) -> None:
    """Once for the warp."""
    expects, operand = (".expect_tx", f", {expected_bytes}") if expected_bytes else ("", "")
    ptx(f"mbarrier.arrive{expects}.shared::cta.b64 _, [$0]{operand};", barrier, only_if=elected())


def wait(barrier: Value, phase: Value) -> None:
    ptx("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }", barrier, phase)


def copy_in(target: Value, descriptor: Value, corner: Sequence[Value], barrier: Value) -> None:
    code = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx(f"{code} [$0], [$1, {names(3, len(corner))}], [$2];", target, descriptor, barrier, *corner)


def copy_word_in(target: Value, source: Value) -> None:
    """Without TMA, which needs 16 aligned bytes."""
    ptx("cp.async.ca.shared.global [$0], [$1], 4;", target, source)


def hold_for_words(barrier: Value) -> None:
    """Keeps its phase from ending until the warp's words are in. An arrival follows."""
    ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier)
    cute.arch.sync_warp()


def copy_out(source: Value, descriptor: Value, corner: Sequence[Value]) -> None:
    code = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group [$1, {names(2, len(corner))}], [$0];"
    ptx(code, source, descriptor, *corner)


def add_out(source: Value, target: Value, size: Value) -> None:
    """Adds so many bytes of float32 values from shared memory to global."""
    ptx("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$0], $2;", source, target, size)


def commit_copies() -> None:
    """Those that this lane has started. It takes some 250 cycles, which pass unseen if the wait comes later."""
    ptx("cp.async.bulk.commit_group;")


def wait_until_copied_out() -> None:
    """As far as their sources are concerned. Only the lane that committed them waits."""
    ptx("cp.async.bulk.wait_group.read 0;")


def discard(address: Value, only_if: Value) -> None:
    """Tells L2 that these 128 bytes need never reach memory."""
    ptx("discard.global.L2 [$0], 128;", address, only_if=only_if)


def prefetch_tile(descriptor: Value, corner: Sequence[Value]) -> None:
    ptx(f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global [$0, {names(1, len(corner))}];", descriptor, *corner)


def prefetch_descriptor(descriptor: Value) -> None:
    ptx("prefetch.tensormap [$0];", descriptor)


def _space(address: Value) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def _vector(count: int, kind: Any) -> str:
    return f".v{count}" * (count > 1) + {Int32: ".b32", Int64: ".b64", Float32: ".f32"}[kind]
