"""The workloads: sizes and features, without tensors. `workloads.toml` explains each field."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any, Literal

import numpy as np

from attnhub.plugin import FP8

Pass = Literal["forward", "train"]
PASSES: tuple[Pass, ...] = ("forward", "train")
CAUSAL_MASKS = ("causal", "window", "documents", "dilated", "padded", "selected")
MASKS = ("none", *CAUSAL_MASKS, "prefix", "neighborhood", "compressed")
PATTERNS = ("dilated", "selected", "prefix", "neighborhood", "compressed")  # masks that libraries have no option for
DTYPES = ("bfloat16", "float16", "float32", FP8)
STORAGES = ("bshd", "bhsd", "fused")


class UsageError(ValueError):
    """The benchmark was asked for something that it cannot do."""


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    b: int = 1
    sq: int
    sk: int
    hq: int
    hk: int
    d: int
    dv: int
    dtype: str = "bfloat16"
    mask: str = "none"
    window: int = 0
    dilation: int = 1
    prefix: int = 0
    width: int = 1
    radius: int = 0
    blocks: int = 0
    block: int = 1
    softcap: float = 0.0
    sinks: bool = False
    alibi: bool = False
    bias: bool = False
    lengths: tuple[float, float] | None = None
    packed: bool = False
    page: int = 0
    prefills: int = 0
    fp8_cache: bool = False
    latent: bool = False
    storage: str = "bshd"
    train: bool = False
    headline: bool = False

    def __post_init__(self) -> None:
        problems = {
            f"mask is {self.mask!r}, not one of {', '.join(MASKS)}": self.mask not in MASKS,
            f"dtype is {self.dtype!r}, not one of {', '.join(DTYPES)}": self.dtype not in DTYPES,
            f"hk = {self.hk} does not divide hq = {self.hq}": self.hk < 1 or self.hq % self.hk != 0,
            "packed, documents and paged cases need lengths": (self.ragged or self.page) and self.lengths is None,
            "packed and documents cases need b = 1 and sk = sq": self.ragged and (self.b, self.sk) != (1, self.sq),
            "a packed case takes the mask none or causal": self.packed and self.mask not in ("none", "causal"),
            "a paged case takes no alibi": self.page and self.alibi,
            "a paged case with a mask must be packed": self.page and self.mask != "none" and not self.packed,
            "prefills need packed and page": self.prefills and not self.mixed,
            "a latent case needs dv <= d, and no fp8": self.latent and (self.dv > self.d or self.scaled),
            "fp8, paged and latent cases cannot train": self.train and (self.scaled or self.page or self.latent),
            f"a {self.mask} case needs sk = sq": self.mask in ("dilated", "padded", "selected") and self.sk != self.sq,
            f"these tensors cannot have the storage {self.storage!r}": not self.can_store(self.storage),
            "a case with a bias takes no mask and no lengths": self.bias and (self.mask != "none" or self.lengths),
        }
        for problem, present in problems.items():
            if present:
                raise UsageError(f"case {self.name}: {problem}")

    @classmethod
    def of(cls, name: str, **fields: Any) -> Case:
        """A case from a workload's fields, in which sk, hk and dv may be left out."""
        defaults: dict[str, Any] = {"sk": fields["sq"], "hk": fields["hq"], "dv": fields["d"]}
        pairs: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return cls(name=name, **(defaults | fields | pairs))

    @property
    def passes(self) -> tuple[Pass, ...]:
        return PASSES if self.train else PASSES[:1]

    @property
    def ragged(self) -> bool:
        """Whether one row of tokens holds many sequences that never see each other."""
        return (self.packed and not self.page) or self.mask == "documents"

    @property
    def cached(self) -> bool:
        """Whether the keys lie in a cache, paged or not, that each sequence fills to a length of its own."""
        return self.page > 0 or (self.lengths is not None and not self.packed and self.mask == "none")

    @property
    def mixed(self) -> bool:
        """Whether packed queries attend to a paged cache."""
        return self.packed and self.page > 0

    @property
    def kv_dtype(self) -> str:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def out_dtype(self) -> str:
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def scaled(self) -> bool:
        """Whether some input is in fp8, and so comes with a scale for each key head."""
        return self.kv_dtype == FP8

    @property
    def causal(self) -> bool:
        """Whether no query sees a key after its own position."""
        return self.mask in CAUSAL_MASKS

    @property
    def changing(self) -> bool:
        """Whether every step brings a new mask, so that all contenders must prepare it in the timed call."""
        return self.mask in ("padded", "selected")

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of a neighborhood case's image."""
        return -(-self.sq // self.width), self.width

    def can_store(self, storage: str) -> bool:
        alike = (self.sq, self.d, self.dtype) == (self.sk, self.dv, self.kv_dtype)
        if storage == "fused":
            return alike and not (self.cached or self.latent)
        return storage == "bshd" or (storage == "bhsd" and not self.packed)

    def sequence_lengths(self) -> list[int]:
        """The number of keys in each sequence."""
        if self.lengths is None:
            return [self.sk] * self.b
        median, sigma = self.lengths
        # No sequence is empty, so sq draws fill a ragged row.
        count = self.sq if self.ragged else self.b - self.prefills
        draws = np.random.default_rng(0).lognormal(math.log(median), sigma, count).astype(np.int64)
        lengths = np.concatenate([self.sq * np.arange(1, self.prefills + 1), draws]).clip(1, self.sk)
        if self.ragged:
            lengths = np.diff(lengths.cumsum().clip(max=self.sq), prepend=0)
        return [int(length) for length in lengths if length]

    def query_lengths(self) -> list[int]:
        """The number of queries in each sequence."""
        if self.mixed:
            return [self.sq] * self.prefills + [1] * (self.b - self.prefills)
        return self.sequence_lengths() if self.ragged else [self.sq] * self.b

    def tiny(self) -> Case:
        """The same features at a size that a CPU runs in milliseconds."""
        sq, sk = min(self.sq, 24 if self.mixed else 96), min(self.sk, 96)
        if self.mask == "compressed" or self.sk < self.sq:
            sk = max(sq // 8, 1)
        hk = min(self.hk, 2)
        return replace(
            self,
            b=min(self.b - self.prefills, 2) + min(self.prefills, 2),
            prefills=min(self.prefills, 2),
            page=min(self.page, 16),
            sq=sq,
            sk=sk,
            hq=hk * min(self.hq // self.hk, 2),
            hk=hk,
            d=32 if self.d > self.dv else 16,
            dv=16,
            window=min(self.window, 15),
            prefix=min(self.prefix, 24),
            width=min(self.width, 12),
            blocks=min(self.blocks, 5),
            block=min(self.block, 8),
            radius=min(self.radius, 2),
            softcap=min(self.softcap, 10.0),
            lengths=None if self.lengths is None else (20, self.lengths[1]),
        )


def load_cases(patterns: Sequence[str] = ()) -> dict[str, Case]:
    """The workloads that match, in the file's order."""
    groups = tomllib.loads(files("attnhub_bench").joinpath("workloads.toml").read_text())
    tables = {f"{group}.{name}": fields for group, members in groups.items() for name, fields in members.items()}
    return matching({name: Case.of(name, **fields) for name, fields in tables.items()}, patterns)


def matching(cases: dict[str, Case], patterns: Sequence[str]) -> dict[str, Case]:
    """The cases whose names match any of the glob patterns; all, given none."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in cases):
            raise UsageError(f"no case matches {pattern!r}. The cases are {', '.join(cases)}")
    return {name: case for name, case in cases.items() if any(fnmatchcase(name, one) for one in patterns or ["*"])}
