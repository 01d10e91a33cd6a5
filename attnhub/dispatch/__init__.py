"""Which backend runs a Problem: the registry, capabilities and the choice."""
