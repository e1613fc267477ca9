"""Turns a results file into Markdown tables and an SVG chart."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.chart import chart
from benchmarks.tables import checks_table, suite_section

RESULTS = Path("build/bench.json")


def all_checks(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [check for suite in results["suites"].values() for check in suite["checks"]]


def markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['machine']}, on {results['date']}. {versions}."]
    if results["scale"] != 1:
        parts.append(f"These runs were at {results['scale']:g} times the full size.")
    if results["failed"]:
        parts.append(f"These suites failed to run: {', '.join(results['failed'])}.")
    parts.append(checks_table(all_checks(results)))
    parts += [suite_section(name, suite) for name, suite in results["suites"].items()]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS, help=f"default: {RESULTS}")
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the tables here, not to stdout")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write the chart here")
    options = parser.parse_args()
    if not options.results.is_file():
        parser.error(f"there are no results at {options.results}: run make bench first")
    results = json.loads(options.results.read_text())
    if options.chart:
        options.chart.write_text(chart(all_checks(results)))
    if options.table:
        options.table.write_text(markdown(results))
    else:
        print(markdown(results), end="")


if __name__ == "__main__":
    main()
