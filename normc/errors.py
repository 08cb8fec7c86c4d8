"""The exceptions that normc raises."""


class NormcError(Exception):
    """The base of every error that normc raises."""


class BadValue(NormcError, ValueError):
    """An argument has the right type and a value that cannot work."""


class BadType(NormcError, TypeError):
    """An argument has the wrong type or dtype, or is missing."""


class NoAttribute(NormcError, AttributeError):
    """A traced value was asked for something that only arrays have."""


class NeedsStaticSize(BadValue):
    """An operation needs a number where it was given a symbolic size."""

    def __init__(self, message: str, symbols: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.symbols = symbols


class BackendError(NormcError, RuntimeError):
    """A driver, compiler or device is missing or has failed."""


class BadIndex(BadValue, IndexError):
    """An element of an index array lies outside the array that it indexes."""
