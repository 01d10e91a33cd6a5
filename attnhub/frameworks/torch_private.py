"""Every use of torch's private API."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import SequenceKey, register_pytree_node

__all__ = [
    "SequenceKey",
    "any_autocast",
    "below_autograd",
    "cpu_flash",
    "cpu_flash_backward",
    "cudnn",
    "cudnn_backward",
    "current_stream",
    "deterministic",
    "dispatch_modes",
    "empty_on_gpu",
    "follow_operators",
    "forward_mode",
    "hint",
    "is_plain",
    "kernel_is_next",
    "never_compile",
    "plain_apply",
    "register_pytree_node",
    "tensor_guard",
    "transforming",
    "watched",
]

any_autocast = torch._C._is_any_autocast_enabled
deterministic = torch._C._get_deterministic_algorithms
transforming = torch._C._are_functorch_transforms_active  # inside torch.func
dispatch_modes = torch._C._len_torch_dispatch_stack
below_autograd = torch._C._AutoDispatchBelowAutograd
# (shape, strides, dtype), on the current GPU. It skips the dispatcher, which is half of what torch.empty costs.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# The kernels behind scaled_dot_product_attention, which neither returns lse nor takes it back.
cpu_flash = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cudnn = torch._scaled_dot_product_cudnn_attention
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


def current_stream(device_index: int) -> int:
    """The raw handle, without the microseconds that building a `torch.cuda.Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func, without the microseconds that its Python half spends looking for that."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is its own storage, and not a wrapper such as DTensor or those of torch.func."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wraps and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Says in C whether as many distinct tensors have these types, devices, shapes, strides and need of gradients.

    The dispatch keys in force must be the same too, those of dispatch modes aside.
    """
    sizes, strides = [[*x.shape] for x in tensors], [[*x.stride()] for x in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def watched() -> bool:
    """Whether one of torch's own dispatch modes is active: a tracer, fake tensors, or selective checkpointing."""
    modes = map(torch._C._get_dispatch_stack_at, range(dispatch_modes()))
    return any(type(mode).__module__.startswith("torch.") for mode in modes)


def kernel_is_next(keys: Any) -> bool:
    """Whether an operator's dispatch keys hold nothing between autograd and a real device's kernel."""
    return _only_devices(keys.raw_repr())


@functools.cache
def _only_devices(bits: int) -> bool:
    rest = torch._C.DispatchKeySet.from_raw_repr(bits) & torch._C._after_autograd_keyset
    return rest.highestPriorityTypeId() in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def hint(number: Any) -> Any:
    """A symbolic number's value in the call being traced, with no guard on it. One that depends on data is guessed."""
    if type(number) in (int, float):
        return number
    node = number.node
    if node.hint is not None:
        return node.hint
    known = node.shape_env.backed_var_to_val
    return node.pytype(node.expr.subs({symbol: known.get(symbol, 1024) for symbol in node.expr.free_symbols}))


def follow_operators(*classes: type) -> None:
    """Has Dynamo apply Python's operators to these classes' objects as Python does, and changes nothing for others.

    In torch 2.11 it has no `~` for objects, no `&=` without `__iand__`, and no `0 < x` or `x < size`.
    """
    from torch._dynamo.symbolic_convert import compare_op_handlers
    from torch._dynamo.variables import BuiltinVariable, LazyVariableTracker, UserDefinedObjectVariable

    mirrored = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne", "invert": ""}
    methods = {getattr(operator, name): (name, other) for name, other in mirrored.items()}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
        methods |= {getattr(operator, f"__{prefix}{name}__"): (name, f"r{name}") for prefix in ("", "i")}
    methods[divmod] = ("divmod", "rdivmod")
    original = BuiltinVariable.call_function

    def ours(operand: Any) -> bool:
        if type(operand) is LazyVariableTracker and not operand.is_realized():
            return operand.peek_type() in classes
        return isinstance(operand, UserDefinedObjectVariable) and operand.value_type in classes

    def call_function(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        for side, name in enumerate(methods.get(builtin.fn, ())[: len(args)]):
            if ours(args[side]):
                return args[side].call_method(translator, f"__{name}__", [*args[:side], *args[side + 1 :]], {})
        return original(builtin, translator, args, kwargs)

    BuiltinVariable.call_function = call_function  # type: ignore[assignment, method-assign]
    for sign, handler in compare_op_handlers.items():  # These were bound to the original.
        if getattr(handler, "__func__", None) is original:
            compare_op_handlers[sign] = handler.__self__.call_function


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps Dynamo out of the function's frames and all below them, with no wrapper to slow its other calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
