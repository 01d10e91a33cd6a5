"""All that a backend needs from attnhub. The built-in backends use nothing that is not here."""

from attnhub.dispatch.backend import API_VERSION, Backend, Backward, Candidate, Forward, Gradients, estimate
from attnhub.dispatch.capabilities import Capabilities, reasons_against
from attnhub.dispatch.history import lengths_vary
from attnhub.dispatch.registry import hookimpl
from attnhub.errors import UnsupportedError
from attnhub.spec import expr
from attnhub.spec.arguments import FP8, FP8_LARGEST
from attnhub.spec.derivatives import Site, derivative, sites
from attnhub.spec.expr import Expr
from attnhub.spec.host import Host
from attnhub.spec.intervals import Intervals, tile_intervals, tile_span
from attnhub.spec.pages import keys_in_use
from attnhub.spec.problem import (
    FEATURES,
    INFERENCE_FEATURES,
    ITEM_SIZES,
    ArrayInfo,
    Device,
    Feature,
    Grid,
    Pages,
    Pass,
    Problem,
    Scaling,
    Sequences,
)
from attnhub.spec.ranges import Ranges, key_ranges, query_ranges
from attnhub.spec.record import Array
from attnhub.spec.scoring import hiding_bias
from attnhub.spec.symbolic import typical, untraced

__all__ = [
    "API_VERSION",
    "FEATURES",
    "FP8",
    "FP8_LARGEST",
    "INFERENCE_FEATURES",
    "ITEM_SIZES",
    "Array",
    "ArrayInfo",
    "Backend",
    "Backward",
    "Candidate",
    "Capabilities",
    "Device",
    "Expr",
    "Feature",
    "Forward",
    "Gradients",
    "Grid",
    "Host",
    "Intervals",
    "Pages",
    "Pass",
    "Problem",
    "Ranges",
    "Scaling",
    "Sequences",
    "Site",
    "UnsupportedError",
    "derivative",
    "estimate",
    "expr",
    "hiding_bias",
    "hookimpl",
    "key_ranges",
    "keys_in_use",
    "lengths_vary",
    "query_ranges",
    "reasons_against",
    "sites",
    "tile_intervals",
    "tile_span",
    "typical",
    "untraced",
]
