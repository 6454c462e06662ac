"""The errors and warnings of orbit_lite. Each error also derives from the fitting built-in."""

__all__ = [
    "AccessDeniedError",
    "DamagedFileError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "InvalidTypeError",
    "MissingExtraError",
    "NoResultsError",
    "NonFiniteError",
    "NotFoundError",
    "OrbitError",
    "OrbitWarning",
    "OutOfDataError",
    "ReplicaError",
    "StateMismatchError",
    "StorageError",
    "StrayStopIterationError",
    "TaskTimeoutError",
    "UnsupportedFileError",
    "UntrackedStateWarning",
    "WorkerError",
]


class OrbitError(Exception):
    """The base of every error that orbit_lite raises."""


class InvalidArgumentError(OrbitError, ValueError):
    """A value has the right type, but cannot be used."""


class InvalidTypeError(OrbitError, TypeError):
    """A value has a type that cannot be used."""


class FailedPreconditionError(OrbitError, RuntimeError):
    """The call is not possible in the present state of the program or its folder."""


class OutOfDataError(OrbitError, RuntimeError):
    """The data ended before the work that was asked for was done."""


class StrayStopIterationError(OrbitError, RuntimeError):
    """User code raised `StopIteration`, which would otherwise pass for the end of the data."""


class NonFiniteError(OrbitError, FloatingPointError):
    """An output is NaN or infinite."""


class ReplicaError(OrbitError, RuntimeError):
    """Another replica has failed, does not answer, or is calling something else."""


class WorkerError(OrbitError, RuntimeError):
    """A worker could not start, died, or could not send back what it made."""


class TaskTimeoutError(WorkerError, TimeoutError):
    """A task ran past its pool's `task_timeout`, and was killed."""


class NoResultsError(OrbitError, RuntimeError):
    """Too few jobs gave a result for a round of collection, or for training, to go on."""


class StateMismatchError(OrbitError, ValueError):
    """Saved state is sound, but does not fit the objects that it is loaded into."""


class DamagedFileError(OrbitError, ValueError):
    """A checkpoint or summary file is not as it was written."""


class UnsupportedFileError(OrbitError, ValueError):
    """A file is of a newer format, or past a limit of this one."""


class StorageError(OrbitError, OSError):
    """The file system refused an operation. `errno` is the original one."""


class NotFoundError(StorageError, FileNotFoundError):
    """A checkpoint or folder does not exist."""


class AccessDeniedError(StorageError, PermissionError):
    """A file cannot be read or written for want of permission."""


class MissingExtraError(OrbitError, ImportError):
    """A feature needs an optional package that is not installed."""


class OrbitWarning(UserWarning):
    """The base of every warning that orbit_lite gives."""


class UntrackedStateWarning(OrbitWarning):
    """Training changed something that no checkpoint holds, so a resumed run would differ."""
