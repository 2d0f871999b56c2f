"""The exception types. Each also derives from the built-in type that callers already catch."""


class SafeOpsError(Exception):
    """Base of every error that safeops raises on purpose."""


class InputError(SafeOpsError, ValueError):
    """An argument has a shape, dtype or value that the operation cannot use."""


class MaskError(InputError):
    """An attention mask or a set of document marks is invalid or ambiguous."""


class PositionError(InputError):
    """Position ids are invalid."""


class GraphError(InputError):
    """A graph is invalid or does not fit its features."""


class UnsupportedError(SafeOpsError, NotImplementedError):
    """The request is valid, but this model, version or machine cannot serve it."""


class InsufficientMemoryError(SafeOpsError, RuntimeError):
    """The work cannot fit in the memory that is free."""
