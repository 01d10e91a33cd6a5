"""One backend on trial in one framework: the steps that scenarios are made of, and the tally of how they went."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import attnhub
from attnhub_conformance.call import Call
from attnhub_conformance.compare import Nonconformance, require_same_bits, worst_error
from attnhub_conformance.declared import Declared
from attnhub_conformance.drivers.base import Arrays, Driver, Form
from attnhub_conformance.dtypes import Stored
from attnhub_conformance.inputs import inputs
from attnhub_conformance.reference import Expected, reference


@contextlib.contextmanager
def must_raise(expected: type[Exception], when: str) -> Iterator[None]:
    try:
        yield
    except expected:
        return
    raise Nonconformance(f"no {expected.__name__} {when}")


class Trial:
    def __init__(self, driver: Driver, backend: str) -> None:
        self.driver, self.backend = driver, backend
        self.call: Call | None = None  # the latest, for a failure's report
        self.checked: set[str] = set()  # the results that were judged, and the errors that were rightly raised
        self.worst = 0.0

    def put(self, call: Call, stored: Mapping[str, Stored] | None = None) -> Arrays:
        """The call's inputs, or `stored` in their place, on the device."""
        self.call, views = call, dict(call.views)
        arrays = {name: self.driver.put(each, views.get(name)) for name, each in (stored or inputs(call)).items()}
        return arrays | {"v": arrays["k"][..., : call.value_size]} if call.latent else arrays

    def get(self, arrays: Arrays) -> dict[str, Stored]:
        return {name: self.driver.get(array) for name, array in arrays.items()}

    def form(self, call: Call, arrays: Arrays) -> Form | None:
        """The most that the backend declares for this call. Asking it for more must raise UnsupportedError."""
        for form, declared in Declared(self.backend, call, arrays).forms.items():
            if call.loss is None and form is not Form.OUT:
                continue
            if declared:
                return form
            with must_raise(attnhub.UnsupportedError, f"when asked for {form.value}, which it does not declare"):
                self.driver.bind(call, self.backend, form)(arrays)
        return None

    def accepted(self, calls: Iterable[Call]) -> Iterator[tuple[Call, Arrays, Form]]:
        """Each call that the backend does not refuse, with its inputs and its form."""
        for call in calls:
            arrays = self.put(call)
            if form := self.form(call, arrays):
                yield call, arrays, form

    def judge(self, results: Mapping[str, Stored], expected: Mapping[str, Expected]) -> None:
        """Names the first wrong result in full, and the others by name."""
        wrong = {}
        for name in filter(results.__contains__, expected):
            try:
                self.worst = max(self.worst, worst_error(name, results[name], expected[name]))
            except Nonconformance as error:
                wrong[name] = error
        if wrong:
            first, *others = wrong
            raise Nonconformance(f"{wrong[first]}; also {', '.join(others)}" if others else str(wrong[first]))
        self.checked.update(results)

    def match(
        self,
        call: Call,
        stored: Mapping[str, Stored] | None = None,
        expected: Mapping[str, Expected] | None = None,
    ) -> dict[str, Stored]:
        """Makes as much of the call as the backend declares, and judges it. Gives the results: none if refused."""
        arrays = self.put(call, stored)
        if (form := self.form(call, arrays)) is None:
            return {}
        before = self.get(arrays)
        results = self.get(self.driver.bind(call, self.backend, form)(arrays))
        self.judge(results, expected or reference(call))
        for name, after in self.get(arrays).items():
            require_same_bits(name, after, before[name], "though it is an input")
        return results

    @contextlib.contextmanager
    def spec_error(self, when: str) -> Iterator[None]:
        with must_raise(attnhub.SpecError, when):
            yield
        self.checked.add("SpecError")
