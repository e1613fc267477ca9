"""Turns a results file into Markdown tables and an SVG chart."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.chart import chart
from benchmarks.tables import comparisons_table, suite_section

RESULTS = Path("build/bench.json")


def all_comparisons(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for suite in results["suites"].values() for each in suite["comparisons"]]


def setting(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    codec = f"eventproc used its {results['codec']} codec, unless a row names another."
    return f"{results['machine']}, on {results['date']}. {versions}. {codec}"


def markdown(results: dict[str, Any]) -> str:
    parts = [setting(results)]
    if results["scale"] != 1:
        parts.append(f"These runs were at {results['scale']:g} times the full size.")
    if results["failed"]:
        parts.append(f"These suites failed to run: {', '.join(results['failed'])}.")
    parts.append(comparisons_table(all_comparisons(results)))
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
        options.chart.write_text(chart(all_comparisons(results)))
    if options.table:
        options.table.write_text(markdown(results))
    else:
        print(markdown(results), end="")


if __name__ == "__main__":
    main()
