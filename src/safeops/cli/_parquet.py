"""Parquet."""

import os
from collections.abc import Sequence
from pathlib import Path

from safeops.cli._columns import Rows, find_columns, inner, outer_names
from safeops.errors import InputError
from safeops.evaluation.internal import require_package


def read(path: Path, columns: Sequence[str], limit: int | None) -> Rows:
    # Without these, Polars panics over any column of intervals, or of times in a zone such as +05:30, wanted or not.
    for setting in ("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "POLARS_IMPORT_INTERVAL_AS_STRUCT"):
        os.environ.setdefault(setting, "1")
    require_package("polars", f"Reading {path} as Parquet")
    import polars

    try:
        table = polars.scan_parquet(path.resolve(), n_rows=limit, glob=False, hive_partitioning=False)
        header = table.collect_schema().names()
        outer = outer_names(header, columns)
        places = find_columns(path, header, outer)
        wanted = table.select(polars.nth(place).alias(str(n)) for n, place in enumerate(places))
        # As a Python float, a 32-bit 0.1 would read 0.10000000149011612.
        rows = wanted.with_columns(polars.col(polars.Float32).fill_nan(None).cast(polars.String)).collect().rows()
    except (polars.exceptions.PolarsError, polars.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet: {reason}") from error
    for number, cells in enumerate(rows, 1):
        at = f"{path}, row {number}"
        yield f"row {number}", [inner(at, *column) for column in zip(columns, outer, cells, strict=True)]
