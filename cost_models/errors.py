"""The exception of this package."""


class CostModelError(ValueError):
    """A file or value that cannot be used. The message names the file, the place and the cause."""
