"""The tokens of all calls so far, for one model and for the whole process."""

import threading
from dataclasses import astuple, dataclass

_LOCK = threading.Lock()  # DataParallel's replicas share one tally.
_NO_DIGITS = str.maketrans("", "", "0123456789")
_LITTLE_SAVED = 0.8
"""The share of stock's tokens above which a summary says why."""


@dataclass(frozen=True)
class Totals:
    """Tokens of a model's calls, summed since it was patched."""

    tokens_padded: int = 0
    """Those that a stock model would have computed, padding included."""
    tokens_given: int = 0
    """The real ones."""
    tokens_computed: int = 0
    """Those that the layers ran on."""


class Tally:
    def __init__(self) -> None:
        self._sums = astuple(Totals())
        self._reasons: dict[str, tuple[int, str]] = {}
        """For each kind of reason, the tokens that were computed under it, and its last wording."""

    @property
    def totals(self) -> Totals:
        return Totals(*self._sums)

    def add(self, padded: int, given: int, computed: int, why_not_shared: str | None) -> None:
        with _LOCK:
            self._sums = self._sums[0] + padded, self._sums[1] + given, self._sums[2] + computed
            if why_not_shared is not None:
                kind = why_not_shared.translate(_NO_DIGITS)
                self._reasons[kind] = self._reasons.get(kind, (0, ""))[0] + computed, why_not_shared

    def summary(self) -> str | None:
        """One line, or None if no patched model has run."""
        padded, given, computed = self._sums
        if not padded:
            return None
        line = f"{given:,} tokens given ({padded:,} with padding), {computed:,} computed ({computed / padded:.0%})."
        if computed <= _LITTLE_SAVED * padded or not self._reasons:
            return line
        return f"{line} Little was saved, mainly because {max(self._reasons.values())[1]}."


PROCESS = Tally()
