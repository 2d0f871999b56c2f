"""Plot peak memory against rows: `python -m benchmarks.evaluation_memory docs/explanation/evaluation-memory.png`."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor


def peak_mib(name):
    from benchmarks.workloads.evaluation import GROWTH

    GROWTH[name]()()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    from matplotlib.figure import Figure

    from benchmarks.workloads.evaluation import GROWTH

    curves = {}
    for name in GROWTH:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            side, rows = name.split("-")
            curves.setdefault(side, {})[int(rows)] = peak = pool.submit(peak_mib, name).result()
        print(f"{name} rows: {peak:.0f} MiB", flush=True)
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for side, points in curves.items():
        axes.semilogx(list(points), list(points.values()), "o-", label=side)
    axes.set(
        xlabel="rows",
        ylabel="peak resident memory, MiB",
        ylim=(0, None),
        title="Evaluating t5-small and whisper-tiny on a CPU",
    )
    axes.legend()
    figure.savefig(sys.argv[1], dpi=110)


if __name__ == "__main__":
    main()
