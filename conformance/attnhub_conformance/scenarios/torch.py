"""Scenarios that only torch has."""

import torch

from attnhub_conformance.case import Case
from attnhub_conformance.compare import Nonconformance, require_same_bits
from attnhub_conformance.drivers.base import Form
from attnhub_conformance.drivers.torch import TorchDriver
from attnhub_conformance.dtypes import FORMATS
from attnhub_conformance.inputs import inputs
from attnhub_conformance.reference import Expected, reference
from attnhub_conformance.scenarios.common import with_wide_q_and_k
from attnhub_conformance.trial import Trial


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
    for call in case.calls:
        arrays = trial.put(call)
        if not (form := trial.form(call, arrays)):
            continue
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


def side_stream(trial: Trial, case: Case) -> None:
    """The inputs arrive behind slow work on a side stream, so a launch on any other stream reads zeros."""
    for call in case.calls:
        ready = trial.put(call)
        if not (form := trial.form(call, ready)):
            continue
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
    with torch.cuda.graph(captured, stream=stream):
        results = function(static)
    for call in case.calls:
        for name, array in trial.put(call).items():
            static[name].copy_(array)
        captured.replay()
        trial.judge(trial.get(results), reference(call))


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
