"""One set of cases for every attnhub backend: it matches a float64 oracle, or refuses what it does not declare."""

from attnhub_conformance.call import Array, Call, Normal, OneHot, Ramp, mask
from attnhub_conformance.cli import main
from attnhub_conformance.compare import Nonconformance
from attnhub_conformance.reproduction import reproduce

__all__ = ["Array", "Call", "Nonconformance", "Normal", "OneHot", "Ramp", "main", "mask", "reproduce"]
