"""Adapters that put attnhub behind other libraries. Each imports its library only when it is itself imported."""
