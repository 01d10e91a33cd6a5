"""Calls from torch, with gradients by autograd."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from attnhub_conformance.call import Call, View
from attnhub_conformance.drivers.base import Arrays, Driver, Form, Function, Unavailable, attend, differentiated
from attnhub_conformance.drivers.torch_memory import poisoned, viewed
from attnhub_conformance.dtypes import Stored
from attnhub_conformance.specs import build_spec


class TorchDriver(Driver):
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise Unavailable("torch finds no GPU")
        self.gpus = torch.cuda.device_count() if self.device.type == "cuda" else 0

    @contextlib.contextmanager
    def settings(self, calls: Sequence[Call]) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = before
        if self.gpus:
            torch.cuda.empty_cache()  # other workers share the card

    def put(self, stored: Stored, view: View | None = None) -> torch.Tensor:
        tensor = torch.from_numpy(stored.values.copy()).to(getattr(torch, stored.dtype)).to(self.device)
        return tensor if view is None else viewed(tensor, view)

    def get(self, array: torch.Tensor) -> Stored:
        host = array.detach().cpu()
        return Stored(host.double().numpy(), str(array.dtype).removeprefix("torch."))

    def bind(self, call: Call, backend: str, form: Form) -> Function:
        run = with_gradients(call, form, lambda arrays: attend(build_spec(call, arrays), arrays, backend, form))

        def function(arrays: Arrays) -> Arrays:
            with poisoned([arrays[name] for name in ("q", "k", "v", "dout", "dlse")]):
                return run(arrays)

        return function


def with_gradients(call: Call, form: Form, forward: Function) -> Function:
    read, wanted = differentiated(call)

    def function(arrays: Arrays) -> Arrays:
        leaves = {name: arrays[name].detach().requires_grad_() for name in wanted if form is Form.GRADIENTS}
        results = forward(arrays | leaves)
        if leaves:
            outputs, cotangents = [results[name] for name in read], [arrays[f"d{name}"] for name in read]
            gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
            results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: result.detach() for name, result in results.items()}

    return function
