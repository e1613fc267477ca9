"""The command behind `make bench`."""

import argparse
import json
import logging
import re
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks import environment, runner, topics
from benchmarks.comparisons import evaluate
from benchmarks.plan import Contender, Suite
from benchmarks.profile import profile
from benchmarks.report import RESULTS, all_comparisons, setting
from benchmarks.suites import SUITES
from benchmarks.tables import comparisons_table, suite_section
from benchmarks.testbed import Testbed
from eventproc.logs import codec
from tests.support.servers import MissingTool


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Compares eventproc with other libraries, and prints the figures and their ratios.",
        epilog="suites:\n" + "\n".join(f"  {name:14}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--rounds", type=int, help="runs of each contender; default: 3 or 5, by suite")
    add("--scale", type=float, default=1, help="multiplies the numbers of events and the durations")
    add("--broker", metavar="HOST:PORT", help="use this broker, and the topics that earlier runs filled")
    add("--data", type=Path, metavar="DIRECTORY", help="keep the embedded logs here for later runs")
    add("--batch-bytes", type=int, default=topics.BATCH_BYTES, help="in filled topics; default: %(default)s")
    add("--only", type=re.compile, default="", metavar="PATTERN", help="run those whose labels match")
    add("--skip", type=re.compile, metavar="PATTERN", help="leave out the contenders whose labels match")
    add("--profile", action="store_true", help="show where eventproc's CPU goes, and compare nothing")
    add("--output", type=Path, default=RESULTS, metavar="FILE", help="default: %(default)s")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]}: choose from {', '.join(SUITES)}")
    if options.scale <= 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--scale and --rounds must be above 0")
    return options


def chosen(suite: Suite, options: argparse.Namespace) -> list[Contender]:
    wanted = [each for each in suite.contenders if options.only.search(each.label)]
    return [each for each in wanted if not (options.skip and options.skip.search(each.label))]


def measure(suite: Suite, contenders: list[Contender], rounds: int) -> dict[str, Any]:
    runs = runner.run_rounds(contenders, rounds)
    comparisons = [result for each in suite.comparisons if (result := evaluate(each, contenders, runs))]
    return {"workload": suite.workload, "rounds": rounds, "runs": runs, "comparisons": comparisons}


def compare(testbed: Testbed, options: argparse.Namespace) -> None:
    results: dict[str, Any] = {
        "date": date.today().isoformat(),
        "machine": environment.machine(),
        "versions": environment.own_versions(not options.broker),
        "codec": codec.NAME,  # contenders have this process's checkout and environment
        "scale": options.scale,
        "suites": {},
        "failed": [],
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.suites or SUITES:
        began = time.monotonic()
        try:
            suite = SUITES[name](testbed)
            contenders = chosen(suite, options)
            measured = measure(suite, contenders, options.rounds or suite.rounds)
        except (RuntimeError, MissingTool, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)  # the other suites' results are still wanted
            results["failed"].append(name)
        else:
            results["suites"][name] = measured | {"seconds": round(time.monotonic() - began)}
            results["versions"] |= environment.peer_versions(contenders)
            print(suite_section(name, measured), end="\n\n", flush=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(setting(results), comparisons_table(all_comparisons(results)), sep="\n\n")
    if results["failed"]:
        sys.exit(f"failed to run: {', '.join(results['failed'])}")


def show_profiles(testbed: Testbed, options: argparse.Namespace) -> None:
    for name in options.suites or SUITES:
        for contender in chosen(SUITES[name](testbed), options):
            if contender.ours:
                print(profile(contender), end="\n\n", flush=True)


def main() -> None:
    options = parse_options()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # it complains while a new topic spreads
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    try:
        with Testbed(options.scale, options.batch_bytes, options.broker, options.data) as testbed:
            (show_profiles if options.profile else compare)(testbed, options)
    except MissingTool as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
