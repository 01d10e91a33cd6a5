"""The conformance suite, on every backend and framework that is installed."""

from attnhub_conformance.test_backends import test_conforms, worker

__all__ = ["test_conforms", "worker"]
