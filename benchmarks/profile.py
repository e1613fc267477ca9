"""Shows where a contender's CPU goes.

It samples from outside, on every thread that is running. A tracing profiler would add more to each call than
the per-event path costs.
"""

import re
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import runner, virtualenvs
from benchmarks.plan import Contender
from benchmarks.tables import table

_SAMPLES_PER_SECOND = 500
_ROWS = 15


def profile(contender: Contender) -> str:
    """Markdown tables of the shares by function and by line. Time in C counts for the line that called it."""
    with tempfile.TemporaryDirectory() as directory:
        stacks = Path(directory, "stacks")
        options = ["--format=raw", f"--rate={_SAMPLES_PER_SECOND}", "--nonblocking", "--full-filenames"]
        spy = virtualenvs.programs("profiler") / "py-spy"
        runner.run_once(contender, under=[spy, "record", *options, f"--output={stacks}", "--"])
        recorded = stacks.read_text().splitlines()

    functions: Counter[str] = Counter()
    lines: Counter[str] = Counter()
    for line in recorded:
        stack, _, samples = line.rpartition(" ")
        frame = re.fullmatch(r"(.*) \((.*):(\d+)\)", stack.rpartition(";")[2])
        if frame and "<frozen importlib" not in stack:
            name, file, number = frame.groups()
            file = re.sub(
                rf"^({re.escape(str(runner.ROOT))}/(?!\.)|.*/site-packages/|.*/python3\.\d+/)", "", file
            )
            functions[f"`{name}` in {file}"] += int(samples)
            lines[f"`{name}` in {file}:{number}"] += int(samples)

    parts = [f"### {contender.label}", f"{functions.total():,} samples, imports left out."]
    for heading, counts in ("function", functions), ("line", lines):
        rows = [[place, f"{count / counts.total():.1%}"] for place, count in counts.most_common(_ROWS)]
        parts.append(table([heading, "share"], rows))
    return "\n\n".join(parts)
