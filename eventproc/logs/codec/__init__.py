"""Kafka's record batches and key hash: bytes to events, and events to bytes. No I/O and no policy.

There are two codecs with the same functions. `python.py` is the reference, and its docstrings define them.
`compiled.c` is several times faster, and is built on installation if there is a C compiler.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from eventproc.model.errors import ConfigurationError

VARIABLE = "EVENTPROC_CODEC"
HOW_TO_BUILD = "install a C compiler and Python's headers, and then install eventproc again"
IS_BUILT = find_spec(f"{__name__}.compiled") is not None
#: The codec in use.
NAME = os.environ.get(VARIABLE, "").strip().lower() or ("compiled" if IS_BUILT else "python")

if NAME not in ("compiled", "python"):
    raise ConfigurationError(f"{VARIABLE} must be 'compiled' or 'python', not {NAME!r}")
if NAME == "compiled" and not IS_BUILT:
    raise ConfigurationError(f"{VARIABLE} asks for the compiled codec, which was not built: {HOW_TO_BUILD}")

if TYPE_CHECKING:
    from eventproc.logs.codec import python as codec
else:
    codec = import_module(f"{__name__}.{NAME}")

size_of = codec.size_of

__all__ = ["HOW_TO_BUILD", "IS_BUILT", "NAME", "VARIABLE", "codec", "size_of"]
