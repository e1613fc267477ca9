"""One run of one contender: `python -m benchmarks.child MODULE:FUNCTION ARGUMENTS RESULT_FILE`."""

import asyncio
import importlib
import inspect
import json
import os
import sys
from pathlib import Path


def main() -> None:
    target, arguments, result = sys.argv[1:]
    module, name = target.split(":")
    function = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)
    figures = function(**json.loads(arguments))
    if inspect.iscoroutine(figures):
        figures = asyncio.Runner().run(figures)
    Path(result).write_text(json.dumps(figures))
    # Shutting down is not measured, and some frameworks take many seconds over it.
    os._exit(0)


if __name__ == "__main__":
    main()
