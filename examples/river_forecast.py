"""An encoder-decoder forecaster on a graph: a simulated river network with gaps, or a JSON file of your own.

The file has "edges", a list of [source, target] pairs, and "FX", a row of node values for each time step,
with null for a gap. The first 20% of the steps train, the next 10% decide when to stop, and the rest test.
"""

import argparse
import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from safeops import InputError
from safeops.gnn import Graph, TemporalGATEncoder

MAX_FILE_BYTES = 256 * 2**20


class Forecaster(nn.Module):
    """The decoder is the same module, started from the encoder's state and fed its own last value."""

    def __init__(self, graph: Graph, hidden: int) -> None:
        super().__init__()
        self.encoder = TemporalGATEncoder(1, hidden, 1, graph, dropout=0.1, residual=True)
        self.decoder = TemporalGATEncoder(1, hidden, 1, graph, dropout=0.1, residual=True, mix_state=False)

    def forward(self, history: Tensor, horizon: int) -> Tensor:
        """[B, N, T] readings, NaN where missing, to [B, N, horizon]."""
        value, *state = self.encoder(history[..., None], mask=~history.isnan(), last_steps=1)
        values = [value]
        for _ in range(horizon - 1):
            value, *state = self.decoder(value, state)
            values.append(value)
        return torch.cat(values, 2)[..., 0]


def windows(series: Tensor, length: int, batch_size: int, shuffle: bool = False) -> Iterator[Tensor]:
    """[B, N, length] batches. Windows are shuffled; the nodes of a window always stay together."""
    every = series.unfold(0, length, 1)
    for starts in (torch.randperm(len(every)) if shuffle else torch.arange(len(every))).split(batch_size):
        yield every[starts]


def simulate_river(gauges: int = 40, steps: int = 2500) -> tuple[Graph, Tensor]:
    """Storms fall on the gauges, and water takes a step to reach the next one. One reading in ten is lost."""
    rng = np.random.default_rng(0)
    upstream = np.arange(1, gauges)
    downstream = np.maximum(upstream - rng.integers(1, 5, gauges - 1), 0)
    storms = np.convolve(rng.exponential(1, steps) * (rng.random(steps) < 0.04), np.hanning(9), "same")
    flow = np.zeros((steps, gauges))
    for t in range(1, steps):
        flow[t] = 0.6 * flow[t - 1] + storms[t] * rng.uniform(0.5, 1.5, gauges)
        np.add.at(flow[t], downstream, 0.4 * flow[t - 1, upstream])
    flow = (flow - flow[: steps // 5].mean(0)) / flow[: steps // 5].std(0)
    flow[rng.random(flow.shape) < 0.1] = np.nan
    return Graph(np.stack((upstream, downstream))), torch.tensor(flow, dtype=torch.float32)


def read_file(path: Path) -> tuple[Graph, Tensor]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            sys.exit(f"{path} is larger than 256 MiB. Pass a part of it.")
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        series, pairs = np.array(data["FX"], dtype=np.float32), np.array(data["edges"], dtype=np.float64)
        if series.ndim != 2 or np.isinf(series).any() or (pairs.size and pairs.shape[1:] != (2,)):
            sys.exit(f'{path} needs "FX" as rows of finite numbers or null, and "edges" as [source, target] pairs.')
        return Graph(pairs.reshape(-1, 2).T, series.shape[1]), torch.tensor(series)
    except (OSError, ValueError, KeyError, TypeError, InputError) as error:
        sys.exit(f'{path} is not UTF-8 JSON with "edges" and "FX": {type(error).__name__}: {error}')


def squared_error(model: Forecaster, batch: Tensor, lags: int) -> Tensor:
    truth = batch[..., lags:]
    return (model(batch[..., :lags], truth.shape[-1]) - truth.nan_to_num())[~truth.isnan()].square()


@torch.no_grad()
def mean_squared_error(model: Forecaster, series: Tensor, lags: int, horizon: int) -> float:
    return (
        torch.cat([squared_error(model.eval(), batch, lags) for batch in windows(series, lags + horizon, 256)])
        .mean()
        .item()
    )


@torch.no_grad()
def plot(model: Forecaster, series: Tensor, lags: int, horizon: int, path: Path) -> None:
    from matplotlib.figure import Figure

    batch = next(windows(series, lags + horizon, 200))
    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(batch[:, 0, -1].cpu(), label="truth")
    axes.plot(model.eval()(batch[..., :lags], horizon)[:, 0, -1].cpu(), label=f"forecast, {horizon} ahead")
    axes.set(xlabel="test step", ylabel="node 0")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a JSON file of up to 256 MiB (default: a simulated river)")
    parser.add_argument("--lags", type=int, help="steps of history (default: 12, or 4 for a file)")
    parser.add_argument("--horizon", type=int, help="steps to forecast (default: 3, or 1 for a file)")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--plot", type=Path, default=Path("forecast.png"), help="needs matplotlib")
    options = parser.parse_args()
    lags, horizon = options.lags or (4 if options.data else 12), options.horizon or (1 if options.data else 3)
    graph, series = read_file(options.data) if options.data else simulate_river()
    if min(lags, horizon) < 1 or len(series) // 10 < lags + horizon:
        parser.error(f"--lags and --horizon must be positive, and together at most a tenth of the {len(series)} steps")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, validation, test = series.to(device).tensor_split([len(series) // 5, len(series) * 3 // 10])
    model = Forecaster(graph, hidden=32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    best, best_epoch, best_weights = float("inf"), 0, copy.deepcopy(model.state_dict())
    for epoch in range(1, options.epochs + 1):
        for batch in windows(train, lags + horizon, 32, shuffle=True):
            errors = squared_error(model.train(), batch, lags)
            optimizer.zero_grad()
            (errors.sum() / max(len(errors), 1)).backward()
            optimizer.step()
        if (error := mean_squared_error(model, validation, lags, horizon)) < best:
            best, best_epoch, best_weights = error, epoch, copy.deepcopy(model.state_dict())
        if epoch - best_epoch >= 10:
            break
    model.load_state_dict(best_weights)
    print(f"best validation MSE {best:.4f}, at epoch {best_epoch}")
    print(f"test MSE {mean_squared_error(model, test, lags, horizon):.4f}")
    plot(model, test, lags, horizon, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
