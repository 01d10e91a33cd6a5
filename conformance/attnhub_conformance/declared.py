"""What a backend's capabilities promise for a call. The suite restates none of them."""

import dataclasses

import attnhub
from attnhub.plugin import Problem, reasons_against
from attnhub.spec.check import for_backward
from attnhub_conformance.call import Call
from attnhub_conformance.drivers.base import Arrays, Form
from attnhub_conformance.specs import build_spec


def available_backends() -> list[str]:
    return [name for name, declared in attnhub.backends().items() if not isinstance(declared, str)]


def why_unavailable(backend: str) -> str:
    return str(attnhub.backends().get(backend, "is unknown"))


class Declared:
    def __init__(self, backend: str, call: Call, arrays: Arrays) -> None:
        spec, capabilities = build_spec(call, arrays), attnhub.backends()[backend]
        problem = attnhub.explain(spec, arrays["q"], arrays["k"], arrays["v"], backend=backend).problem

        def covers(asked: Problem) -> bool:
            return not isinstance(capabilities, str) and not reasons_against(capabilities, asked)

        self.capturable = isinstance(capabilities, str) or all(
            one.capturable for one in capabilities if not one.reasons(problem)
        )
        learned = () if call.frozen else problem.differentiable
        self.backward = call.has_gradients and covers(for_backward(problem, dlse=call.has_dlse, differentiated=learned))
        lse = covers(dataclasses.replace(problem, features=problem.features | {"lse"}))
        self.forms = {Form.GRADIENTS: lse and self.backward, Form.LSE: lse, Form.OUT: covers(problem)}
