"""Adapters that put attnhub behind other libraries. Each imports its library only when it is used."""

from attnhub.integrations import transformers

__all__ = ["transformers"]
