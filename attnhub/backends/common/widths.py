"""What a head's size costs a kernel on a GPU."""

from attnhub.plugin import Problem


def costed_width(p: Problem) -> int:
    """d + d_v, or more for narrow heads, which the softmax bounds: d = 40 takes as many instructions as 64."""
    return 64 if p.d + p.d_v <= 64 else max(p.d + p.d_v, 128)
