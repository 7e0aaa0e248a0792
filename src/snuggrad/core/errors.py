"""The errors that snuggrad raises. Each is also the built-in error that a caller would expect."""


class SnuggradError(Exception):
    """The base of every error that snuggrad raises on purpose."""


class ShapeError(SnuggradError, ValueError):
    """Shapes or axes do not fit the operation."""


class DTypeError(SnuggradError, TypeError):
    """The operation or the device does not take this dtype."""


class IndexingError(SnuggradError, IndexError):
    """An index is out of range, or of a kind that cannot index."""


class InputError(SnuggradError, ValueError):
    """An argument, a setting or a file cannot be used."""


class DeviceError(SnuggradError, RuntimeError):
    """A device is unknown, missing, mixed with another, or has failed."""


class CaptureError(SnuggradError, RuntimeError):
    """A function does something under `jit` that a replay could not repeat."""


class CompileError(SnuggradError, RuntimeError):
    """A device's compiler refused a kernel."""


class OutOfMemoryError(SnuggradError, MemoryError):
    """A device cannot give the memory asked for. Nothing has run, and every tensor is intact."""

    required_bytes: int | None = None  # for a budget that cannot be met, the least that can


class VerificationError(SnuggradError):
    """A stage of the compiler produced something malformed: a bug in snuggrad."""
