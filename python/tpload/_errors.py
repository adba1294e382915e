class Error(RuntimeError):
    """The checkpoint or the run failed, on this rank or on another."""

    __module__ = "tpload"


class RequestError(Error, ValueError):
    """The request is wrong, or impossible for this model."""

    __module__ = "tpload"


class LoadWarning(UserWarning):
    """One of a report's warnings."""

    __module__ = "tpload"
