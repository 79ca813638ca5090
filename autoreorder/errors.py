"""The exceptions of this package."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cost_models import CostModelError


class AutoreorderError(Exception):
    """The base of every exception that this package raises on purpose."""


class InputError(AutoreorderError, ValueError):
    """A file or an option that cannot be used. The message names the file, the place and the cause."""


class NoLegalOrderError(AutoreorderError):
    """No order was found that obeys every rule and the memory limit."""

    def __init__(self, message: str, lowest_bytes: int | None = None, lower_bound_bytes: int | None = None) -> None:
        super().__init__(message)
        self.lowest_bytes = lowest_bytes  # the lowest peak that was found, where memory is the cause
        self.lower_bound_bytes = lower_bound_bytes  # no order needs less


@contextmanager
def as_input_error() -> Iterator[None]:
    """Raises the errors of `cost_models` as ours. Also a decorator."""
    try:
        yield
    except CostModelError as error:
        raise InputError(str(error)) from error
