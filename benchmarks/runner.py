"""Runs contenders, each time in a fresh process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks import virtualenvs
from benchmarks.meter import Figures
from benchmarks.plan import Contender
from tests.support.release import installed_release

ROOT = Path(__file__).parents[1]


def run_once(contender: Contender, under: Sequence[str | Path] = ()) -> Figures:
    """`under` is a command to put before the contender's, such as a profiler."""
    python = virtualenvs.programs(contender.virtualenv) / "python" if contender.virtualenv else sys.executable
    with contender.around() as more, tempfile.TemporaryDirectory(prefix="eventproc-bench-") as home:
        result, log = Path(home, "result.json"), Path(home, "output")
        arguments = json.dumps({**contender.arguments, **more})
        command = [*under, python, "-m", "benchmarks.child", contender.function, arguments, result]
        paths = [installed_release() / "packages", ROOT] if contender.released else [ROOT]
        environment = {**os.environ, **contender.variables, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, cwd=home, env=environment, stdout=output, stderr=output, process_group=0
            )
        try:
            if contender.one_core:  # before it has started any thread
                os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            ending = f"ended with status {process.wait(contender.timeout)}"
        except subprocess.TimeoutExpired:
            ending = f"took over {contender.timeout:g} s"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any process that it started
                process.wait()
        if not result.exists():
            raise RuntimeError(f"{contender.label} {ending}:\n{log.read_text(errors='replace')[-4000:]}")
        return json.loads(result.read_text())


def run_rounds(contenders: list[Contender], rounds: int) -> dict[str, list[Figures]]:
    """Every contender runs once a round. The order alternates, so that drift favours nobody."""
    runs: dict[str, list[Figures]] = {contender.label: [] for contender in contenders}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for contender in reversed(contenders) if number % 2 else contenders:
            try:
                runs[contender.label].append(run_once(contender))
            except RuntimeError as error:  # the verification after a run does not know the contender's name
                raise RuntimeError(f"in a run of {contender.label}: {error}") from error
    return runs
