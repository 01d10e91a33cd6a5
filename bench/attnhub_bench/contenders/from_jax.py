"""attnhub and its peers, called from JAX. Only a worker imports JAX."""

from __future__ import annotations

import importlib.util
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import attnhub
from attnhub_bench.cases import PATTERNS, Case
from attnhub_bench.contenders.base import Contender, Refused, refuse_features
from attnhub_bench.contenders.own import AUTO
from attnhub_bench.inputs import Inputs
from attnhub_bench.specs import make_spec
from attnhub_bench.subject import Subject

PREFIX = "jax:"


class FromJax(Contender):
    compile_cost = 1
    refusals: ClassVar[tuple[type[Exception], ...]] = (NotImplementedError,)  # how it turns down sizes

    def require(self, case: Case) -> None:
        if importlib.util.find_spec("jax") is None:
            raise Refused("JAX is not installed", "not installed")
        if case.storage != "bshd":
            raise Refused("is given only contiguous bshd arrays")

    @abstractmethod
    def attend(self, inputs: Inputs, variant: str) -> Any:
        """Traced, on inputs whose arrays are JAX's."""

    def prepare(self, inputs: Inputs, variant: str) -> NoReturn:
        raise Refused("does not run from torch")

    @contextmanager
    def subject(self, inputs: Inputs, variant: str) -> Iterator[Subject]:
        from attnhub_bench.jax_subject import JaxSubject

        try:
            yield JaxSubject(inputs, lambda traced: self.attend(traced, variant))
        except self.refusals as error:
            raise Refused(str(error)) from error


class AttnhubFromJax(FromJax):
    own = True
    refusals = (attnhub.UnsupportedError,)

    def attend(self, inputs: Inputs, variant: str) -> Any:
        name = self.name.removeprefix(PREFIX)
        return attnhub.attention(
            make_spec(inputs), inputs.q, inputs.k, inputs.v, backend=None if name == AUTO else name
        )


class JaxPeer(FromJax):
    def require(self, case: Case) -> None:
        """What none of JAX's functions goes beyond."""
        super().require(case)
        refuse_features(case, "softcap", "sinks", "alibi", "cached", "scaled", "padded", *PATTERNS)
        if case.d != case.dv:
            raise Refused("needs one head size")
        if case.causal and case.sq != case.sk:
            raise Refused("aligns causal masks at the start")


class DotProductAttention(JaxPeer):
    """`jax.nn.dot_product_attention`, with the implementation that the contender is named for."""

    def require(self, case: Case) -> None:
        super().require(case)
        refuse_features(case, "packed", "documents")

    def attend(self, inputs: Inputs, variant: str) -> Any:
        import jax

        attention: Any = jax.nn.dot_product_attention
        case, implementation = inputs.case, self.name.removeprefix(PREFIX)
        window = (case.window, 0) if case.mask == "window" else None
        options = {"is_causal": case.causal, "local_window_size": window, "implementation": implementation}
        return attention(inputs.q, inputs.k, inputs.v, inputs.bias, **options)


class JaxCudnn(DotProductAttention):
    needs_gpu = True


class Mha(JaxPeer):
    """Pallas's `mha`. A variant is its forward tile and then its backward one; the first is its default."""

    needs_gpu = True
    refusals = (ValueError,)

    def require(self, case: Case) -> None:
        super().require(case)
        refuse_features(case, "window", "bias")
        if case.sq != case.sk or case.sq % 128:
            raise Refused("needs equal lengths in whole tiles")

    def variants(self, case: Case) -> tuple[str, ...]:
        return "128x128/32", "128x64/64"

    def attend(self, inputs: Inputs, variant: str) -> Any:
        import jax.numpy as jnp
        from jax.experimental.pallas.ops.gpu import attention

        x: Any = inputs
        case, (block_q, block_k, backward) = inputs.case, map(int, variant.replace("/", "x").split("x"))
        q, k, v = (y[None] if case.packed else y for y in (x.q, x.k, x.v))
        k, v = (jnp.repeat(y, case.hq // case.hk, 2) for y in (k, v))
        ids = x.segment_ids[None] if case.ragged else None
        blocks = attention.BlockSizes(block_q, block_k, *[backward] * 4)
        out = attention.mha(q, k, v, ids, case.d**-0.5, case.causal, blocks)
        return out[0] if case.packed else out


class MosaicExample(JaxPeer):
    """JAX's example of Mosaic GPU. A variant is its tile of keys, and the compute warpgroups of its backward pass."""

    needs_gpu = True
    refusals = (NotImplementedError, ValueError)

    def require(self, case: Case) -> None:
        super().require(case)
        refuse_features(case, "window", "bias", "packed", "documents")
        if case.d % 64 or case.sq % 128 or case.sk % 128:
            raise Refused("needs whole tiles")

    def variants(self, case: Case) -> tuple[str, ...]:
        return "128/2", "256/1" if case.d == 64 else "64/1"

    def attend(self, inputs: Inputs, variant: str) -> Any:
        from jax.experimental.pallas.ops.gpu import attention_mgpu

        case, (block_kv, warpgroups) = inputs.case, map(int, variant.split("/"))
        config = attention_mgpu.TuningConfig(64, block_kv, 2, True, case.causal, warpgroups, 64, 64, 64, 64)
        return attention_mgpu.attention(inputs.q * case.d**-0.5, inputs.k, inputs.v, config)  # It has no scale.
