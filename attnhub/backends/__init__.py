"""The built-in backends. Each is a plugin like any other."""
