"""One set of cases for every attnhub backend: it matches a float64 oracle, or refuses what it does not declare."""

from attnhub_conformance.call import Array, Call, Dropout, Key, Noise, Normal, OneHot, Pages, Ramp, Scales, mask, score
from attnhub_conformance.cli import main
from attnhub_conformance.compare import Nonconformance
from attnhub_conformance.reproduction import reproduce

__all__ = [
    "Array",
    "Call",
    "Dropout",
    "Key",
    "Noise",
    "Nonconformance",
    "Normal",
    "OneHot",
    "Pages",
    "Ramp",
    "Scales",
    "main",
    "mask",
    "reproduce",
    "score",
]
