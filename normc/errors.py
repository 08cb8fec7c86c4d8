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


class MissingOp(BadValue):
    """A saved program uses an op that this process has not defined."""


class BackendError(NormcError, RuntimeError):
    """A driver, compiler or device is missing or has failed."""


class BadIndex(BadValue, IndexError):
    """An element of an index array lies outside the array that it indexes."""


class BadShape(BadValue, RuntimeError):
    """A drop-in's tensor has a shape for which torch raises `RuntimeError`."""


# For a call that torch refuses too, with one of these. They are made here, and not when they are
# needed, so that pickle finds each by its name.
_JOINT: dict[tuple[type[NormcError], type[Exception]], type[NormcError]] = {}
for _ours in (BadValue, BadType):
    for _theirs in (
        RuntimeError, NotImplementedError, ValueError, TypeError, IndexError, AttributeError,
        ZeroDivisionError, OverflowError, AssertionError,
    ):  # fmt: skip
        if issubclass(_ours, _theirs):
            _JOINT[_ours, _theirs] = _ours
        else:
            _name = f"{_ours.__name__}And{_theirs.__name__}"
            _JOINT[_ours, _theirs] = globals()[_name] = type(_name, (_ours, _theirs), {})


def joint(ours: type[NormcError], theirs: type[Exception]) -> type[NormcError] | None:
    """A subclass of both `BadValue` or `BadType` and a built-in class, if there is one."""
    return _JOINT.get((ours, theirs))
