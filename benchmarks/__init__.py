"""eventproc beside its peers. `python -m benchmarks --help` lists the suites and options.

A suite (`suites/`) names contenders (`contenders/`) and the checks on their figures. `runner` runs each
contender in a fresh process, `verdicts` judges the figures, and `report` turns the results into a page.
"""
