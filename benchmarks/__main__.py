"""Run each replacement beside the code that it replaces: `python -m benchmarks [--quick]`."""

import argparse
import fnmatch
import os
from pathlib import Path


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help='workloads to run, such as "gnn-*"; all by default')
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="size", action="store_const", const="quick", help="small sizes, no sweeps")
    size.add_argument("--smoke", dest="size", action="store_const", const="smoke", help="only show that it all runs")
    parser.add_argument("--list", action="store_true", help="name the workloads and stop")
    parser.add_argument("--seconds", type=float, help="time each workload this long, or for three rounds if longer")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for JSON and plots")
    arguments = parser.parse_args()
    # The workloads read this as they are imported, here and in each process that measures memory.
    os.environ["SAFEOPS_BENCH_SIZE"] = arguments.size or "full"
    from benchmarks import measure, report
    from benchmarks.workloads import WORKLOADS

    for pattern in arguments.patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern!r}; --list names them")
    names = [name for name in WORKLOADS if any(fnmatch.fnmatch(name, p) for p in arguments.patterns or ["*"])]
    if arguments.list:
        print("\n".join(names))
        return
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {"machine": measure.machine(), "workloads": {}}
    print(report.header(results["machine"]))
    for name in names:
        results["workloads"][name] = measure.workload(name, arguments.seconds, results["machine"]["copy_gb_per_s"])
        print(report.rows(name, results["workloads"][name]), flush=True)
        report.write_json(results, arguments.out)  # After each, so that an interrupted run keeps its figures.
    report.plot(results, arguments.out)
    print(f"Wrote results.json and the plots to {arguments.out}.")
    if any(measure.DISAGREES in own["not_run"].values() for own in results["workloads"].values()):
        raise SystemExit("Some results disagreed.")


if __name__ == "__main__":
    main()
