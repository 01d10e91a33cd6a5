"""Scenarios that only torch has."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from attnhub import UnsupportedError
from attnhub_conformance.call import Call
from attnhub_conformance.case import Case
from attnhub_conformance.compare import Nonconformance, require_same_bits
from attnhub_conformance.declared import Declared
from attnhub_conformance.drivers.base import Arrays, Form, Function, attend, differentiated
from attnhub_conformance.drivers.torch import TorchDriver, with_gradients
from attnhub_conformance.dtypes import FORMATS
from attnhub_conformance.inputs import inputs
from attnhub_conformance.reference import Expected, reference
from attnhub_conformance.scenarios.common import stacked, with_wide_q_and_k
from attnhub_conformance.specs import build_spec
from attnhub_conformance.trial import Trial, must_raise


def autocast(trial: Trial, case: Case) -> None:
    """Results come in autocast's dtype, and each gradient in its input's."""
    for call in case.calls:
        expected = {k: x._replace(dtype="float32") if k in ("dq", "dk") else x for k, x in reference(call).items()}
        with torch.autocast("cuda" if trial.driver.gpus else "cpu", getattr(torch, call.dtype)):
            trial.match(call, with_wide_q_and_k(call), expected)


def drawn_seed(trial: Trial, case: Case) -> None:
    """Without a seed, dropout follows torch's generator, and the backward pass drops what the forward pass did.

    The values are one-hot and dout is 1, so out holds the weights, and dv their sums over the queries.
    """
    for call, arrays, form in trial.accepted(case.calls):
        function, runs = trial.driver.bind(call, trial.backend, form), []
        with torch.random.fork_rng(range(min(trial.driver.gpus, 1))):
            for _ in range(2):
                torch.manual_seed(0)
                runs += [trial.get(function(arrays)), trial.get(function(arrays))]
        first, second, again, _ = runs
        require_same_bits("out", again["out"], first["out"], "though torch's generator was set back")
        if (first["out"].values == second["out"].values).all():
            raise Nonconformance("two calls without a seed dropped the same weights")
        sums = first["out"].values.sum(1)[:, None, :, : call.sk].swapaxes(1, 3).repeat(call.value_size, 3)
        trial.judge(first, {"dv": Expected(sums, 4 * FORMATS[call.dtype].eps * sums, call.dtype)})


def _forward(trial: Trial, call: Call, form: Form, function: Callable[..., Arrays] = attend) -> Function:
    return lambda arrays: function(build_spec(call, arrays), arrays, trial.backend, form)


def compiled(trial: Trial, case: Case) -> None:
    """One full graph with dynamic shapes, whose results also have the strides of the eager ones."""
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def detaching(read: list[str], *arguments: Any) -> Arrays:
        """A graph's backward pass is given a gradient for each of its results that could have one."""
        return {name: x if name in read else x.detach() for name, x in attend(*arguments).items()}

    for call, arrays, form in trial.accepted(case.calls):
        function = functools.partial(detaching, differentiated(call)[0])
        results = with_gradients(call, form, _forward(trial, call, form, function))(arrays)
        trial.judge(trial.get(results), reference(call))
        for name, eager in _forward(trial, call, form)(arrays).items():
            if results[name].squeeze().stride() != eager.squeeze().stride():
                raise Nonconformance(f"{name} has other strides compiled than eager")


def checkpointed(trial: Trial, case: Case) -> None:
    for call, arrays, form in trial.accepted(case.calls):
        forward = functools.partial(checkpoint, _forward(trial, call, form), use_reentrant=False)
        trial.judge(trial.get(with_gradients(call, form, forward)(arrays)), reference(call))


def vmap(trial: Trial, case: Case) -> None:
    """Of torch.func's gradients too: over every array, and then over an inner axis of q alone."""

    def one(call: Call, form: Form, arrays: Arrays) -> Arrays:
        (read, wanted), forward = differentiated(call), _forward(trial, call, form)
        if form is not Form.GRADIENTS:
            return forward(arrays)

        def reading(leaves: Arrays) -> tuple[list[torch.Tensor], Arrays]:
            results = forward(arrays | leaves)
            return [results[name] for name in read], results

        found: Any = torch.func.vjp(reading, {name: arrays[name] for name in wanted}, has_aux=True)
        (gradients,) = found[1]([arrays[f"d{name}"] for name in read])
        return {**found[2], **{f"d{name}": gradient for name, gradient in gradients.items()}}

    def over(call: Call, shared: bool, form: Form, examples: list[Arrays]) -> Any:
        axes = {name: (2 if name == "q" else None) if shared else 0 for name in examples[0]}
        arrays = {
            name: examples[0][name] if axis is None else torch.stack([x[name] for x in examples], axis)
            for name, axis in axes.items()
        }
        return torch.func.vmap(functools.partial(one, call, form), (axes,))(arrays)

    for call, shared in itertools.product(case.calls, (False, True)):
        stacked(trial, call, shared, functools.partial(over, call, shared))


def side_stream(trial: Trial, case: Case) -> None:
    """The inputs arrive behind slow work on a side stream, so a launch on any other stream reads zeros."""
    for call, ready, form in trial.accepted(case.calls):
        function = trial.driver.bind(call, trial.backend, form)
        late = {name: torch.zeros_like(array) for name, array in ready.items()}
        ballast = torch.zeros(4096, 4096, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            function(late)  # compiling would outlast the slow work
            for _ in range(30):
                ballast = ballast @ ballast
            for name, array in late.items():
                array.copy_(ready[name])
            trial.judge(trial.get(function(late)), reference(call))


def graph(trial: Trial, case: Case) -> None:
    """Captures the first call, both passes, and replays it with the contents of each call in turn."""
    first = case.calls[0]
    static = trial.put(first)
    if not (form := trial.form(first, static)):
        return
    function = trial.driver.bind(first, trial.backend, form)
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(static)
    torch.cuda.synchronize()
    if not Declared(trial.backend, first, static).capturable:
        with torch.cuda.graph(captured, stream=stream), must_raise(UnsupportedError, "while a graph is captured"):
            function(static)
        return
    with torch.cuda.graph(captured, stream=stream):
        results = function(static)
    for call in case.calls:
        for name, array in trial.put(call).items():
            static[name].copy_(array)
        captured.replay()
        trial.judge(trial.get(results), reference(call))


def large_pool(trial: Trial, case: Case) -> None:
    """The pages lie past 2^31 elements of pools with the same strides, which must be read in place."""
    for call, arrays, form in trial.accepted(case.calls):
        ahead = 2**31 // min(arrays[name].stride(0) for name in "kv") + 1
        arrays |= {name: _after_unused_pages(arrays[name], ahead) for name in "kv"}
        arrays["page_table"] += ahead
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        trial.judge(trial.get(_forward(trial, call, form)(arrays)), reference(call))
        if (taken := torch.cuda.max_memory_allocated() - held) > 2**29:
            raise Nonconformance(f"the call took {taken >> 20} MiB, as a copy of a pool would")


def _after_unused_pages(pool: torch.Tensor, count: int) -> torch.Tensor:
    large = pool.new_empty_strided((count + len(pool), *pool.shape[1:]), pool.stride())
    large[count:] = pool
    return large


def other_device(trial: Trial, case: Case) -> None:
    """Runs on the second GPU while the first is current."""
    second = TorchDriver("cuda:1")
    for call in case.calls:
        if not trial.match(call):
            continue
        arrays = {name: second.put(stored) for name, stored in inputs(call).items()}
        if form := trial.form(call, arrays):
            results = second.bind(call, trial.backend, form)(arrays)
            if torch.cuda.current_device() != 0 or any(x.device != second.device for x in results.values()):
                raise Nonconformance("a call on cuda:1 changed the current device, or gave results on another")
            trial.judge(trial.get(results), reference(call))
        with trial.spec_error("for q and k on different GPUs"):
            second.bind(call, trial.backend, Form.OUT)(arrays | {"k": arrays["k"].to("cuda:0")})
