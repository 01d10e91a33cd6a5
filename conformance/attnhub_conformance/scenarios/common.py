"""Scenarios that read the same in every framework."""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np

import attnhub
from attnhub_conformance.call import Call, Normal
from attnhub_conformance.case import Case
from attnhub_conformance.compare import Nonconformance, require_same_bits
from attnhub_conformance.declared import Declared, available_backends
from attnhub_conformance.drivers.base import Arrays, Form, attend
from attnhub_conformance.dtypes import Stored
from attnhub_conformance.inputs import inputs
from attnhub_conformance.reference import Expected, reference
from attnhub_conformance.sequences import batches, laid_out, query_rows
from attnhub_conformance.specs import build_spec
from attnhub_conformance.trial import Trial


def match(trial: Trial, case: Case) -> None:
    for call in case.calls:
        trial.match(call)


def same_bits(trial: Trial, case: Case) -> None:
    """The calls differ only in unused storage. Gradients may differ all the same, by the order of their sums."""
    first, *others = (trial.match(call) for call in case.calls)
    for results, name in itertools.product(others, first.keys() & {"out", "lse"}):
        require_same_bits(name, results[name], first[name], "with the contents of unused storage")


def repeat(trial: Trial, case: Case) -> None:
    for call, arrays, form in trial.accepted(case.calls):
        function = trial.driver.bind(call, trial.backend, form)
        first = trial.get(function(arrays))
        trial.judge(first, reference(call))
        for run in range(2, 31 if trial.driver.gpus else 4):
            for name, result in trial.get(function(arrays)).items():
                require_same_bits(name, result, first[name], f"on run {run}")


def many_queries(trial: Trial, case: Case) -> None:
    """Each call's one query, so many times over that the GPU is full without splitting the keys."""
    count = 2**15
    for call in case.calls:
        stored, expected = inputs(call), {}
        for name, axis in (("q", 1), ("dout", 1), ("dlse", 2)):
            stored[name] = stored[name]._replace(values=stored[name].values.repeat(count, axis))
        for name, axis in (("out", 1), ("lse", 2)):
            values, bound, dtype = reference(call)[name]
            expected[name] = Expected(values.repeat(count, axis), bound.repeat(count, axis), dtype)
        trial.match(call, stored, expected)


def stacked(trial: Trial, call: Call, shared: bool, run: Callable[[Form, list[Arrays]], Arrays]) -> None:
    """Judges three examples on a leading axis: the call, then two with other values or, if `shared`, itself again."""
    calls = [call] * 3 if shared else [call, *(call.but(values=Normal(seed=n)) for n in (1, 2))]
    if form := trial.form(call, trial.put(call)):
        results = trial.get(run(form, [*map(trial.put, calls)]))
        for n, each in enumerate(calls):
            trial.judge({name: x._replace(values=x.values[n]) for name, x in results.items()}, reference(each))


def pair(trial: Trial, case: Case) -> None:
    """Beside every other backend: the results agree, and either's backward pass takes the other's out and lse."""
    for call in case.calls:
        arrays = trial.put(call)
        trial.form(call, arrays)
        own = _Passes(trial, call, arrays)
        for name in available_backends():
            other = None
            if name != trial.backend and (own.residuals or own.declared.backward):
                with contextlib.suppress(Exception):  # a backend that is wrong by itself is for its own trial to report
                    other = _Passes(Trial(trial.driver, name), call, arrays)
            if other is None:
                continue
            try:
                expected = reference(call)
                trial.judge(
                    own.results, {key: expected[key]._replace(values=x) for key, (x, _) in other.results.items()}
                )
                trial.judge(own.backward(other.residuals), expected)
                trial.judge(other.backward(own.residuals), expected)
            except Nonconformance as error:
                raise Nonconformance(f"beside {name}: {error}") from error


class _Passes:
    """A backend's two passes called apart, as far as it declares them, and judged."""

    def __init__(self, trial: Trial, call: Call, arrays: Arrays) -> None:
        self._trial, self._arrays, backend = trial, arrays, trial.backend
        self._learned = [f"d{name}" for name in call.learned()]
        self._spec, self._dlse = build_spec(call, arrays), arrays["dlse"] if call.has_dlse else None
        self.declared = Declared(backend, call, arrays)
        self.residuals = trial.driver.bind(call, backend, Form.LSE)(arrays) if self.declared.forms[Form.LSE] else {}
        self.results = trial.get(self.residuals) | self.backward(self.residuals)
        trial.judge(self.results, reference(call))

    def backward(self, residuals: Arrays) -> dict[str, Stored]:
        if not (residuals and self.declared.backward):
            return {}
        given = self._arrays | residuals
        q, k, v, out, lse, dout = (given[name] for name in ("q", "k", "v", "out", "lse", "dout"))
        backend = self._trial.backend
        *others, darrays = attnhub.attention_backward(self._spec, q, k, v, out, lse, dout, self._dlse, backend=backend)
        gradients = zip(("dq", "dk", "dv", "dsinks", *self._learned), (*others, *darrays), strict=True)
        return self._trial.get({name: array for name, array in gradients if array is not None})


def _rejected(trial: Trial, call: Call, stored: dict[str, Stored], when: str) -> None:
    """Makes the call with `stored` for inputs, outside any tracing, if the backend takes it with its own."""
    if not trial.form(call.but(loss=None), trial.put(call)):
        return
    arrays = trial.put(call, stored)
    with trial.spec_error(when):
        attend(build_spec(call, arrays), arrays, trial.backend, Form.OUT)


def odd_heads(trial: Trial, case: Case) -> None:
    for call in case.calls:
        stored = inputs(call) | {"q": inputs(call.but(hk=call.hk + 1))["q"]}
        _rejected(trial, call, stored, f"for {call.hk + 1} query heads on {call.hk} key heads")


def with_wide_q_and_k(call: Call) -> dict[str, Stored]:
    return {name: x._replace(dtype="float32") if name in ("q", "k") else x for name, x in inputs(call).items()}


def mixed_dtypes(trial: Trial, case: Case) -> None:
    for call in case.calls:
        _rejected(trial, call, with_wide_q_and_k(call), f"for float32 q and k with {call.dtype} v")


def _damaged(call: Call, case: Case) -> tuple[dict[str, Stored], dict[str, Expected]]:
    """The inputs with the case's damage done, and a reference that admits anything in the spoiled sequence."""
    assert case.damage is not None
    stored = inputs(call)
    stored[case.damage.array].values[case.damage.at] = case.damage.value
    expected = {name: Expected(x.values.copy(), x.bound.copy(), x.dtype) for name, x in reference(call).items()}
    for name, (_, bound, _) in expected.items():
        if call.layout != "packed":
            bound[case.damage.sequence] = np.inf
        elif name not in ("out", "lse"):  # packed neighbours may share a tile with the NaN
            bound[:] = np.inf
    return stored, expected


def isolated(trial: Trial, case: Case) -> None:
    for call in case.calls:
        trial.match(call, *_damaged(call, case))


def out_of_range(trial: Trial, case: Case) -> None:
    """An error where the contents can be read. On a GPU, or while tracing, NaN in that sequence and in no other."""
    assert case.damage is not None
    for call in case.calls:
        stored, expected = _damaged(call, case)
        if not trial.driver.gpus:
            _rejected(trial, call, stored, f"for {case.damage.array}[{case.damage.at}] = {case.damage.value}")
            if not trial.driver.traces:
                continue
        expected = _with_nan(call, expected, case.damage.sequence)
        if not case.damage.may_spoil_all:
            trial.match(call, stored, expected)
            continue
        anything = {name: x._replace(bound=np.full_like(x.bound, np.inf)) for name, x in expected.items()}
        results = trial.match(call, stored, anything)
        try:
            trial.judge(results, _with_nan(call, anything, range(len(call.cu_seqlens or ()))))
        except Nonconformance:
            trial.judge(results, expected)


def _with_nan(call: Call, expected: dict[str, Expected], sequences: int | range) -> dict[str, Expected]:
    rows, changed = np.zeros((query_rows(call), call.hq), bool), {}
    for batch in batches(call):
        rows[batch.q_rows[np.isin(batch.numbers, sequences)]] = True
    for name in ("out", "lse"):
        spoiled, (values, bound, dtype) = laid_out(call, name, rows), expected[name]
        changed[name] = Expected(values.copy(), bound.copy(), dtype)
        changed[name].values[spoiled], changed[name].bound[spoiled] = np.nan, 0.0
    return expected | changed
