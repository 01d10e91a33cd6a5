"""What a backend's capabilities promise for a call. The suite restates none of them."""

import dataclasses

import attnhub
from attnhub.plugin import Feature, reasons_against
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

        def covers(*more: Feature, backward: bool = False) -> bool:
            dout = problem.out if backward else None
            asked = dataclasses.replace(problem, features=problem.features.union(more), dout=dout)
            return not isinstance(capabilities, str) and not reasons_against(capabilities, asked)

        self.backward = covers("lse_gradient", backward=True) if call.has_dlse else covers(backward=True)
        self.forms = {Form.GRADIENTS: covers("lse") and self.backward, Form.LSE: covers("lse"), Form.OUT: covers()}
