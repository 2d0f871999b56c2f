"""Counts what would cost time on a GPU."""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from tools.simcuda import _native


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelLaunch:
    """One launch of a Triton kernel. An instruction counts once for each warp that executes it."""

    name: str
    programs: int
    instructions: int
    """Over all programs: the work."""
    longest_program: int
    """The instructions of the slowest warp of the slowest program: the serial depth."""


@dataclasses.dataclass
class Counts:
    """What happened inside a `counting()` block, in any thread. Read it after the block."""

    events: Counter[str] = dataclasses.field(default_factory=Counter)
    """By name, such as "op mm", "triton _rotate", "sdpa cudnn", "sync nonzero", "upload" and "peer copy"."""
    kernels: list[KernelLaunch] = dataclasses.field(default_factory=list)
    sdpa_problems: defaultdict[str, set[Hashable]] = dataclasses.field(default_factory=lambda: defaultdict(set))
    """The distinct shapes, strides and options that each SDPA back end saw. cuDNN builds a plan for each."""

    def _total(self, *prefixes: str) -> int:
        return sum(total for name, total in self.events.items() if name.startswith(prefixes))

    @property
    def syncs(self) -> int:
        """How often the host waited for a device."""
        return self._total("sync ")

    @property
    def launches(self) -> int:
        """One for each torch operator that computes, and for each Triton launch."""
        return self._total("op ", "triton ")

    @property
    def uploads(self) -> int:
        """Copies from the host. One that blocks is also a sync."""
        return self._total("upload", "sync upload")


_open: dict[int, Counts] = {}


def _totals() -> Counter[str]:
    lines = _native.library().simcuda_totals().decode().splitlines()
    return Counter({name: int(total) for name, total in (line.split("\t") for line in lines)})


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Count what happens inside the block. Blocks may nest."""
    counts, before = Counts(), _totals()
    _open[id(counts)] = counts
    try:
        yield counts
    finally:
        del _open[id(counts)]
        counts.events.update(_totals() - before)


def count(event: str) -> None:
    _native.library().simcuda_count(event.encode())


def count_kernel(launch: KernelLaunch) -> None:
    count(f"triton {launch.name}")
    for counts in list(_open.values()):
        counts.kernels.append(launch)


def count_sdpa(backend: str, problem: Hashable) -> None:
    count(f"sdpa {backend}")
    for counts in list(_open.values()):
        counts.sdpa_problems[backend].add(problem)
