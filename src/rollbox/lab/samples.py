"""Reads samples.csv. numpy reads a good file; a bad one is read again line by line, to name the line."""

import csv
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollbox.errors import InvalidInput
from rollbox.lab.results import COLUMNS, PHASES, STATUSES, TRIALS, Trial

Rows = NDArray[Any]

_WHOLE, _TIMES = ("trial", "density", "group"), (*PHASES, "latency")
_FIELDS = [*((name, "i4") for name in _WHOLE), *((name, "f8") for name in _TIMES), ("status", "S8")]
_PLACES = [COLUMNS.index(name) for name, _ in _FIELDS]


def read_samples(path: Path, trials: Sequence[Trial], *, finished: bool) -> list[Rows]:
    """Each trial's rows. A sweep that is not `finished` may have left some of one more trial's."""
    counts = [trial.rollouts for trial in trials]
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            _check_header(path, file.readline(4096))
        rows = _read_quickly(path, None if finished else sum(counts))
        if rows is None or not _agrees(rows, trials):
            raise InvalidInput(_find_fault(path, trials))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    return np.split(rows, np.cumsum(counts)[:-1]) if trials else []


def _check_header(path: Path, line: str) -> None:
    if line.rstrip("\n").replace('"', "") != ",".join(COLUMNS):
        raise InvalidInput(
            f"{path}, line 1: not the header that `rollbox lab sweep` writes, which is {','.join(COLUMNS)} in UTF-8"
        )


def _read_quickly(path: Path, most: int | None) -> Rows | None:
    try:
        # It warns of blank lines, and of a file with no rows.
        with warnings.catch_warnings(action="ignore"):
            return np.loadtxt(
                path, _FIELDS, comments=None, delimiter=",", quotechar='"', skiprows=1, usecols=_PLACES,
                ndmin=1, max_rows=most, encoding="latin-1",
            )  # fmt: skip
    except (ValueError, OverflowError):
        return None


def _agrees(rows: Rows, trials: Sequence[Trial]) -> bool:
    counts = [trial.rollouts for trial in trials]
    return bool(
        len(rows) == sum(counts)
        and (rows["trial"] == np.repeat([trial.trial for trial in trials], counts)).all()
        and (rows["density"] == np.repeat([trial.cell.density for trial in trials], counts)).all()
        and np.isin(rows["status"][rows["status"] != b"ok"], [each.encode() for each in STATUSES]).all()
        and all(((rows[name] >= 0) & (rows[name] < math.inf)).all() for name in _TIMES)
    )


def _find_fault(path: Path, trials: Sequence[Trial]) -> str:
    owners: Iterator[Trial] = (trial for trial in trials for _ in range(trial.rollouts))
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = csv.reader(file)
        try:
            next(lines)
            for fields in filter(None, lines):
                if cause := _fault_of(fields, next(owners, None)):
                    return f"{path}, line {lines.line_num}: {cause}"
        except csv.Error as error:
            return f"{path}, line {lines.line_num}: {error}"
    if missing := sum(1 for _ in owners):
        return (
            f"{path}, line {lines.line_num}: the file is truncated here, {missing:,} rows short of {TRIALS}"
        )
    return f"{path} has a number that cannot be read"


def _fault_of(fields: list[str], owner: Trial | None) -> str | None:
    if len(fields) < len(COLUMNS):
        return f"it has {len(fields)} of the {len(COLUMNS)} columns: the file is truncated, or not a sweep's"
    row = dict(zip(COLUMNS, fields, strict=False))
    for name in (*_WHOLE, *_TIMES):
        try:
            good = 0 <= (int if name in _WHOLE else float)(row[name]) < math.inf
        except ValueError:
            good = False
        if not good:
            return f"{name} is {row[name][:40]!r}, which is not a {'whole ' * (name in _WHOLE)}number of 0 or more"
    if row["status"] not in STATUSES:
        return f"the status {row['status'][:40]!r} is none of {', '.join(STATUSES)}: is the file truncated?"
    if not owner or (int(row["trial"]), int(row["density"])) != (owner.trial, owner.cell.density):
        return f"{TRIALS} has no such row here: the file was edited or sorted, or is another sweep's"
    return None
