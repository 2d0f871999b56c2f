import pytest

ROWS = pytest.StashKey[list]()


@pytest.fixture
def table(request):
    return request.config.stash.setdefault(ROWS, [])


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, []):
        terminalreporter.section("side by side (speed and memory are safeops' over that side's)")
        terminalreporter.line(f"{'':28}{'':20}{'median ms':>11}{'min-max':>22}{'MiB':>8}{'speed':>8}{'memory':>8}")
        for workload, side, own, ours in rows:
            if ours is None:
                terminalreporter.line(f"{workload:28}{side:20}{own}")
                continue
            spread = f"{own['min_ms']:.2f}-{own['max_ms']:.2f}"
            terminalreporter.line(
                f"{workload:28}{side:20}{own['median_ms']:11.2f}{spread:>22}{own['peak_mib']:8.0f}"
                f"{own['median_ms'] / ours['median_ms']:7.2f}x{ours['peak_mib'] / max(own['peak_mib'], 1):8.2f}"
            )
