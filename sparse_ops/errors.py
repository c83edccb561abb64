"""The errors that are not faults in samebits."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(ValueError):
    """A file, model or argument that samebits cannot use. The message names the cause."""


class Damaged(BadInput):
    """A file of ours that no longer matches its own hashes."""


class LostRank(ConnectionError):
    """Another process of a distributed run has died, or stopped answering."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts the file or layer in front of any `BadInput` raised inside."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{subject}: {error}") from error.__cause__


@contextmanager
def naming_full_disks() -> Iterator[None]:
    """Raises `OSError` for a write that found no room, which libraries report as errors of their own."""
    try:
        yield
    except (OSError, BadInput):
        raise
    except Exception as error:
        told = f"{error} {error.__context__}"
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in told:
                raise OSError(code, os.strerror(code)) from error
        raise
