"""Views of a case's tensors in the layouts that peers take. None copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from attnhub_bench.cases import Case
from attnhub_bench.inputs import Attend, Inputs

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def on_bhsd(inputs: Inputs, kernel: Kernel, *, gives_bshd: bool = False) -> Attend:
    """Run a `[b, h, s, d]` kernel. Packed tokens, or a pool's pages, become one long row."""
    case = inputs.case
    q, k, v = (x[None] if case.packed else x for x in (inputs.q, inputs.k, inputs.v))
    if case.page:
        k, v = k.flatten(0, 1)[None], v.flatten(0, 1)[None]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend: Attend = partial(kernel, q, k, v) if gives_bshd else lambda: kernel(q, k, v).transpose(1, 2)
    return (lambda: attend().squeeze(0)) if case.packed else attend


def has_residues(case: Case) -> bool:
    """Whether `on_residues` has views to give, and nothing in the case depends on a token's head or distance."""
    return case.storage == "bshd" and case.sq % case.dilation == 0 and not (case.sinks or case.alibi)


def on_residues(inputs: Inputs, kernel: Kernel) -> Attend:
    """Run a `[b, s, h, d]` kernel with each remainder of a dilated case's positions as further heads.

    What is left of the mask is a plain window of `window // dilation` keys.
    """
    case = inputs.case
    q, k, v = (x.view(case.b, case.sq // case.dilation, -1, x.shape[-1]) for x in (inputs.q, inputs.k, inputs.v))
    return lambda: kernel(q, k, v).reshape(case.b, case.sq, case.hq, case.dv)


def on_tokens(inputs: Inputs, kernel: Kernel) -> Attend:
    """Run a kernel that takes `[b, s, h, d]`, or `[total, h, d]` for packed sequences and documents."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if not inputs.case.ragged or inputs.case.packed:
        return lambda: kernel(q, k, v)
    # The gradient of squeeze is a view; that of indexing would be a copy.
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    return lambda: kernel(q, k, v).unsqueeze(0)
