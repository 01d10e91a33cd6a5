"""A JAX function on a case's tensors, which it shares with torch. It is timed by torch's events, on XLA's stream."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from attnhub_bench.inputs import Inputs
from attnhub_bench.timing import Timing, measure

JaxAttend = Callable[[Inputs], Any]
"""Computes `out` from inputs whose arrays are JAX's."""


class JaxSubject:
    def __init__(self, inputs: Inputs, attend: JaxAttend) -> None:
        self._device = inputs.q.device
        tensors = {name: x.detach().contiguous() for name, x in vars(inputs).items() if isinstance(x, Tensor)}
        self._arrays = jax.block_until_ready({name: jnp.from_dlpack(x) for name, x in tensors.items()})  # type: ignore[no-untyped-call]

        def step(arrays: dict[str, Any]) -> tuple[Any, ...]:
            def forward(*leaves: Any) -> Any:
                return attend(dataclasses.replace(inputs, **arrays | dict(zip(inputs.leaves, leaves, strict=True))))

            leaves = [arrays[name] for name in inputs.leaves]
            if inputs.dout is None:
                return (forward(*leaves),)
            out, pull_back = jax.vjp(forward, *leaves)
            return out, *pull_back(arrays["dout"])

        self._step = jax.jit(step)

    def results(self) -> tuple[Tensor, ...]:
        return tuple(map(from_dlpack, self._step(self._arrays)))

    def extra_bytes(self) -> int:
        """XLA plans all of a program's memory ahead."""
        analysis: Any = self._step.lower(self._arrays).compile().memory_analysis()
        return int(analysis.temp_size_in_bytes)

    def measure(self, repeats: int) -> tuple[Timing, Timing]:
        call = functools.partial(self._step, self._arrays)
        if self._device.type == "cpu":
            return measure(lambda: jax.block_until_ready(call()), "cpu", repeats)  # type: ignore[no-untyped-call]
        stream = _stream()

        def queue() -> None:
            call()
            stream.catch_up()

        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):  # type: ignore[no-untyped-call]
            return measure(call if stream.inline else queue, "cuda", repeats)


class _Stream:
    """The stream on which XLA computes. `inline` says that a call has queued its kernels by the time it returns."""

    def __init__(self) -> None:
        self._reached = threading.Event()
        shape = jax.ShapeDtypeStruct((), jnp.int32)  # type: ignore[no-untyped-call]
        self._marker = jax.jit(buffer_callback(self._note, shape, has_side_effect=True))
        self.catch_up()

    def _note(self, context: Any, _: Any) -> None:
        self.handle, self._thread = context.stream, threading.get_ident()
        self._reached.set()

    def catch_up(self) -> None:
        """Returns once XLA has queued all earlier programs."""
        self._reached.clear()
        self._marker()
        self._reached.wait()
        self.inline = self._thread == threading.get_ident()


_stream = functools.cache(_Stream)
