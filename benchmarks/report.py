"""The table, the JSON file and the plots."""

import importlib.util
import json

HEADLINES = {
    "train-half-padded": "Fine-tuning, half padding",
    "prefix-grpo": "Eight rows on one prompt",
    "loss-100k": "Loss over 100,000 classes",
    "gnn-layer-pyg-large": "GATv2 layer, 500,000 edges",
    "gnn-river-64": "Temporal GAT, river gauges",
    "eval-t5": "Evaluating t5-small",
}
"""The jobs in the plot, each against the usual way, which is its first other side, and against the fastest."""


def describe(machine):
    return "{device}, {threads} threads, torch {torch}, transformers {transformers}, {size} size".format(**machine)


def header(machine):
    return (
        f"{describe(machine)}; a copy moves {machine['copy_gb_per_s']:.0f} GB/s\n"
        + "speed is that side's median over safeops'; memory is safeops' peak over that side's\n"
        + f"{'':26}{'':28}{'median ms':>10}{'min-max':>20}{'MiB':>7}{'speed':>8}{'memory':>8}{'of copy':>9}"
    )


def speed(result, side):
    return result["sides"][side]["median_ms"] / result["sides"]["safeops"]["median_ms"]


def rows(name, result):
    lines = []
    for side, own in result["sides"].items():
        peak, ours = own["peak_mib"], result["sides"]["safeops"]["peak_mib"]
        cells = (
            (10, f"{own['median_ms']:.2f}"),
            (20, f"{own['min_ms']:.1f}-{own['max_ms']:.1f}"),
            (7, "" if peak is None else f"{peak:.0f}"),
            (8, "" if side == "safeops" else f"{speed(result, side):.2f}x"),
            (8, "" if side == "safeops" or not peak else f"{ours / peak:.2f}"),
            (9, f"{own['share_of_copy_bandwidth']:.0%}" if "share_of_copy_bandwidth" in own else ""),
        )
        lines.append(f"{name:26}{side:28}" + "".join(text.rjust(width) for width, text in cells).rstrip())
    return "\n".join(lines + _not_run_rows(name, result["not_run"]))


def untimed_rows(name, sides, not_run):
    lines = [f"{name:26}{side:28}{'runs' if side == 'safeops' else 'agrees'}" for side in sides]
    return "\n".join(lines + _not_run_rows(name, not_run))


def _not_run_rows(name, not_run):
    return [f"{name:26}{side:28}not run: {why}" for side, why in not_run.items()]


def write_json(results, folder):
    (folder / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")


def plot(results, folder):
    if importlib.util.find_spec("matplotlib") is None:
        print("No plots: matplotlib is not installed.")
        return
    title = "{device}, {threads} threads".format(**results["machine"])
    single, sweeps = {}, {}
    for name, result in results["workloads"].items():
        for side in list(result["sides"])[1:]:
            if result["sweep"]:
                axis, value = result["sweep"]
                sweeps.setdefault(axis, {}).setdefault(side, {})[value] = speed(result, side)
        others = [side for side in result["sides"] if "safeops" not in side]
        if name in HEADLINES or not (result["sweep"] or HEADLINES.keys() & results["workloads"].keys()):
            for side in others[:1] + sorted(others, key=lambda x: speed(result, x))[:1]:
                single[f"{HEADLINES.get(name, name)}, against {side}"] = speed(result, side)
    if single:
        _plot_bars(single, title).savefig(folder / "speed.png", dpi=100)
    if sweeps:
        _plot_sweeps(sweeps, title).savefig(folder / "sweeps.png", dpi=100)


def _plot_bars(speeds, title):
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.3 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if value >= 1 else "C3" for value in speeds.values()]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.set(xlabel="how many times faster safeops is", title=title, ylim=(len(speeds) - 0.4, -0.6))
    axes.margins(x=0.1)
    return figure


def _plot_sweeps(sweeps, title):
    from matplotlib.figure import Figure

    figure = Figure((max(2.6 * len(sweeps), 5), 3), layout="constrained")
    figure.suptitle(f"safeops' speed-up; below 1 it loses ({title})", fontsize=10)
    for axes, (axis, sides) in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps.items(), strict=True):
        for side, points in sides.items():
            axes.plot([f"{value:,}" for value in points], list(points.values()), "o-", label=side)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xlabel=axis, ylim=(0, None))
        axes.legend(fontsize=7)
    return figure
