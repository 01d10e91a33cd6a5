"""The libraries that are timed, by name."""

from __future__ import annotations

from collections.abc import Sequence

from attnhub_bench.cases import UsageError
from attnhub_bench.contenders.base import Contender
from attnhub_bench.contenders.cudnn import Cudnn
from attnhub_bench.contenders.fa2 import FlashAttention2
from attnhub_bench.contenders.fa4 import FlashAttention4
from attnhub_bench.contenders.flex import Flex
from attnhub_bench.contenders.own import Attnhub, own_names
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
    )
}
OWN_DEFAULT = {"cuda": "triton", "cpu": "portable"}
PEER_DEFAULTS = {"cuda": ("cudnn", "fa2", "fa4", "flex", "memeff"), "cpu": ("sdpa",)}


def find_contenders(names: Sequence[str], device: str) -> list[Contender]:
    """The named contenders, or the device's usual ones."""
    contenders = []
    for name in dict.fromkeys(names or (OWN_DEFAULT[device], *PEER_DEFAULTS[device])):
        if name not in PEERS and name not in own_names():
            raise UsageError(f"no contender is named {name!r}. Choose from {', '.join([*own_names(), *PEERS])}")
        contender = PEERS.get(name) or Attnhub(name)
        if contender.needs_gpu and device != "cuda":
            raise UsageError(f"{name} needs a CUDA GPU, and the device is {device}")
        contenders.append(contender)
    return contenders
