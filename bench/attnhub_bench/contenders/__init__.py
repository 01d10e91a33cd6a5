"""The libraries that are timed, by name."""

from __future__ import annotations

from collections.abc import Sequence

from attnhub_bench.cases import UsageError
from attnhub_bench.contenders.base import Contender
from attnhub_bench.contenders.cudnn import Cudnn
from attnhub_bench.contenders.doors import DOORS
from attnhub_bench.contenders.fa2 import FlashAttention2
from attnhub_bench.contenders.fa4 import FlashAttention4
from attnhub_bench.contenders.flex import Flex
from attnhub_bench.contenders.from_jax import PREFIX, AttnhubFromJax, DotProductAttention, JaxCudnn, Mha, MosaicExample
from attnhub_bench.contenders.own import AUTO, OWN, Attnhub, OwnKernels, own_names
from attnhub_bench.contenders.sdpa import MemoryEfficient, Sdpa

PEERS: dict[str, Contender] = {
    peer.name: peer
    for peer in (
        Cudnn("cudnn"),
        FlashAttention2("fa2"),
        FlashAttention4("fa4"),
        Flex("flex"),
        MemoryEfficient("memeff"),
        Sdpa("sdpa"),
        JaxCudnn("jax:cudnn"),
        Mha("jax:mha"),
        MosaicExample("jax:mosaic"),
        DotProductAttention("jax:xla"),
    )
}
OWN_DEFAULT = {"cuda": "triton", "cpu": "portable"}
PEER_DEFAULTS = {"cuda": ("cudnn", "fa2", "fa4", "flex", "memeff"), "cpu": ("sdpa",)}
JAX_DEFAULTS = {"cuda": ("jax:auto", "jax:cudnn", "jax:mha", "jax:mosaic"), "cpu": ("jax:auto", "jax:xla")}


def find_contenders(names: Sequence[str], device: str) -> list[Contender]:
    """The named contenders, or the device's usual ones. "jax" and "doors" each stand for several."""
    groups = {"jax": JAX_DEFAULTS[device], "doors": (AUTO, *DOORS)}
    names = [each for name in names for each in groups.get(name, [name])]
    named, contenders = {OWN: OwnKernels(OWN), **DOORS, **PEERS}, []
    for name in dict.fromkeys(names or (OWN_DEFAULT[device], *PEER_DEFAULTS[device])):
        if name not in named and name.removeprefix(PREFIX) not in own_names():
            raise UsageError(f"no contender is named {name!r}. Choose from {', '.join([*own_names(), *named])}")
        contender = named.get(name) or (AttnhubFromJax if name.startswith(PREFIX) else Attnhub)(name)
        if contender.needs_gpu and device != "cuda":
            raise UsageError(f"{name} needs a CUDA GPU, and the device is {device}")
        contenders.append(contender)
    return contenders
