"""The two errors that a call can raise."""


class SpecError(ValueError):
    """The call is wrong, whichever backend would run it."""


class UnsupportedError(NotImplementedError):
    """The call is right, but the backend asked for cannot run it."""
