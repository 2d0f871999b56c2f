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
    parser.add_argument("--check", action="store_true", help="compare the sides' results and time nothing")
    parser.add_argument("--list", action="store_true", help="name the workloads and stop")
    parser.add_argument("--seconds", type=float, help="time each workload this long, or for three rounds if longer")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder for JSON and plots")
    arguments = parser.parse_args()
    # The workloads read this as they are imported, here and in each process that measures memory.
    os.environ["SAFEOPS_BENCH_SIZE"] = arguments.size or "full"
    from benchmarks import compare, run
    from benchmarks.workloads import WORKLOADS
    from benchmarks.workloads.setting import SIMULATED

    for pattern in arguments.patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern!r}; --list names them")
    # In the order of the patterns, so that the most wanted figure comes first.
    names = list(dict.fromkeys(name for p in arguments.patterns or ["*"] for name in fnmatch.filter(WORKLOADS, p)))
    if arguments.list:
        print("\n".join(names))
        return
    if SIMULATED or arguments.check:
        reasons = run.check(names, "A simulated GPU gives no timing" if SIMULATED else "--check gives no timing")
    else:
        reasons = run.time(names, arguments.seconds, arguments.out)
    if compare.DISAGREES in reasons:
        raise SystemExit("Some results disagreed.")


if __name__ == "__main__":
    main()
