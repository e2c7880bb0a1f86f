"""The exceptions that rbjax raises."""

from typing import Any


class Error(Exception):
    """Base of every error that rbjax raises."""


class InputError(Error, ValueError):
    """The model, the data or an argument is invalid."""


class AccuracyError(Error):
    """The result could not be computed to the tolerance."""


class FailedReplicatesError(AccuracyError):
    """The failed replicates of a study could move a mean by its standard error.

    Attributes:
        partial_result: What the call would have returned. Its means exclude the failed replicates.
    """

    def __init__(self, message: str, partial_result: Any = None) -> None:
        super().__init__(message)
        self.partial_result = partial_result


class CheckpointError(Error):
    """A checkpoint belongs to another study, is corrupt, or cannot be read or written."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""
