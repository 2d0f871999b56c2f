"""The two ways to run workloads. Each prints a table as it goes, and returns why any side was left out."""

import contextlib
import sys

from benchmarks import compare, measure, report


def check(names, why_untimed):
    print(f"{report.describe(measure.machine())}\n{why_untimed}: this shows only that the sides run and agree.")
    reasons = []
    for name in names:
        with contextlib.redirect_stdout(sys.stderr):
            steps, not_run = compare.agreeing(name)
        print(report.untimed_rows(name, steps, not_run), flush=True)
        reasons += not_run.values()
        steps.clear()  # Frees the models before the next ones are built.
    return reasons


def time(names, seconds, folder):
    folder.mkdir(parents=True, exist_ok=True)
    bandwidth = measure.copy_gb_per_s()
    results = {"machine": measure.machine() | {"copy_gb_per_s": bandwidth}, "workloads": {}}
    print(report.header(results["machine"]))
    for name in names:
        results["workloads"][name] = measure.workload(name, seconds, bandwidth)
        print(report.rows(name, results["workloads"][name]), flush=True)
        report.write_json(results, folder)  # After each, so that an interrupted run keeps its figures.
    report.plot(results, folder)
    print(f"Wrote results.json and the plots to {folder}.")
    return [why for own in results["workloads"].values() for why in own["not_run"].values()]
