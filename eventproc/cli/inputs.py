"""A file that the command line names, or stdin."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import cast

from eventproc.model.errors import ConfigurationError


@contextmanager
def opened_input(name: str) -> Iterator[BufferedIOBase]:
    if name == "-":
        if sys.stdin is None:
            raise ConfigurationError("cannot read stdin, which is closed: name a file")
        yield cast(BufferedIOBase, sys.stdin.buffer)
        return
    try:
        file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise ConfigurationError(f"cannot read {name}: {error.strerror}") from None
    with file:
        yield file
