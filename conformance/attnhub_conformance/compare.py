"""Judging one result against what is expected of it."""

import numpy as np

from attnhub_conformance.dtypes import Stored, Values
from attnhub_conformance.reference import Expected


class Nonconformance(Exception):
    """A backend broke the contract. The message says how."""


def _first(where: Values) -> list[int]:
    return [int(index) for index in np.unravel_index(np.argmax(where), where.shape)]


def worst_error(name: str, got: Stored, expected: Expected) -> float:
    """The largest error as a share of its bound. An infinite bound admits anything; an expected NaN, only NaN."""
    if (got.values.shape, got.dtype) != (expected.values.shape, expected.dtype):
        raise Nonconformance(
            f"{name} is {got.dtype}{list(got.values.shape)}, not {expected.dtype}{list(expected.values.shape)}"
        )
    same = (got.values == expected.values) | (np.isnan(got.values) & np.isnan(expected.values))
    with np.errstate(all="ignore"):
        shares = np.abs(got.values - expected.values) / expected.bound
    shares = np.where(same | np.isinf(expected.bound), 0.0, np.where(np.isnan(shares), np.inf, shares))
    worst = float(shares.max(initial=0.0))
    if worst > 1:
        at = tuple(_first(shares))
        corners = np.argwhere(shares > 1)
        box = ", ".join(f"{low}:{high + 1}" for low, high in zip(corners.min(0), corners.max(0), strict=True))
        raise Nonconformance(
            f"{name}{list(at)} is {got.values[at]:.8g}, not {expected.values[at]:.8g} +- {expected.bound[at]:.2g}; "
            f"{len(corners)} of {shares.size} are wrong, within [{box}]"
        )
    return worst


def require_same_bits(name: str, got: Stored, earlier: Stored, when: str) -> None:
    differs = (got.values != earlier.values) & ~(np.isnan(got.values) & np.isnan(earlier.values))
    if differs.any():
        at = tuple(_first(differs))
        raise Nonconformance(f"{name}{list(at)} changed from {earlier.values[at]:.9g} to {got.values[at]:.9g} {when}")
