"""attnhub's benchmarks: real models' attention calls, timed beside other libraries' kernels."""

from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    from attnhub_bench.cli import dispatch  # imports torch, which reading the cases does not need

    return dispatch(argv)
