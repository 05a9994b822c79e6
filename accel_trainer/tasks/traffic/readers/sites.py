"""A folder of several sites as one series.

Files that share columns continue one site in time. Each site is read by itself, with its own clock, and the sites are
then put side by side.
"""

import dataclasses
import logging
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, counted, read_json
from accel_trainer.common.counts import PARTIAL_ROWS_FILE, is_a_count_column
from accel_trainer.tasks.traffic.readers.columns import STATUS_NAME, quantity_of
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.readers.table import Table, load_table
from accel_trainer.tasks.traffic.readers.time_columns import mostly_times
from accel_trainer.tasks.traffic.readers.wide_long import ConflictError, read_table
from accel_trainer.tasks.traffic.series import (
    MAX_READINGS,
    Booleans,
    Integers,
    Series,
    Untimed,
    in_pieces,
    listed,
    show_interval,
    show_time,
)

log = logging.getLogger(__name__)

#: As in `100034978 (Gartenstraße)`, whose label a city may change. A short id may be that of a lane at any site.
_ID_AND_LABEL = re.compile(r"(\S*\d{5}\S*) \((?:.*?(\w{4,}))?.*\)")  # With its first word of some length.
_LONG_ID = re.compile(r"\S*\d{5}\S*( \(.*\))?")
_SAY_WHICH = "Give --data.same-site yes if they are of one place, and --data.same-site no if not."
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_DATE = re.compile(rf"(?<!\d)(19|20)\d\d([-_.]?\d\d){{0,2}}(?!\d)|(?<![a-z])({_MONTH})(?![a-z])", re.IGNORECASE)
_DATE_FOLDERS = re.compile(r"/(19|20)\d\d/(0?[1-9]|1[0-2])(/[0-3]?\d)?(?=/|$)")

#: A total equals the sum of its parts in this share of some rows, of which at least so many have two parts above zero.
TOTAL_SHARE = 0.98
ROWS_FOR_TOTALS = 500
LEAST_ROWS_OF_A_TOTAL = 24
NEAR_COLUMNS = 24  # Its parts are looked for within so many, on either side.
MOST_SENSORS_FOR_TOTALS = 1000


def read_sites(path: Path, files: list[Path], reading: Reading) -> Series | Untimed:
    tables = [load_table(file, reading) for file in files]
    for table in tables:
        _blank_partial_rows(table)
    if len(files) > 1:
        log.info("%s: %d files, from %s to %s.", path, len(files), files[0].name, files[-1].name)
    renamed = _name_alike(path, tables, reading)
    sites = _sites(tables, reading)
    found = [series for site in sites for series in _read_site(path, site, reading, len(sites) == 1, renamed)]
    first = found[0]
    if isinstance(first, Untimed):
        return first
    series = first if len(found) == 1 else _side_by_side(path, [each for each in found if isinstance(each, Series)])
    if set(series.sensors) == set(reading.sensors) and len(found) > 1:
        series = series.of_sensors(reading.sensors)
    is_chosen = reading.config.value_column is not None
    return series if is_chosen or not series.named else _without_empty_and_totals(path, series, reading)


def _blank_partial_rows(table: Table) -> None:
    """A camera's count for a part of an interval would pass for a quiet time."""
    listing = table.source.path.with_name(PARTIAL_ROWS_FILE)
    counts = [column for column in table.frame if is_a_count_column(table.name(column))]
    if not counts or not listing.is_file():
        return
    times = list(read_json(listing))
    is_partial = table.frame.iloc[:, 0].astype(str).isin(times)
    if times and not is_partial.any():
        raise UsageError(
            f"{table.source.path} has none of the times in {listing.name}, whose rows have too little video to count. "
            "If it was edited, empty those rows and remove that file."
        )
    if is_partial.any():
        table.frame[counts] = table.frame[counts].mask(is_partial, axis=0)
        log.info("%s: %s with too little video, read as gaps.", listing, counted(is_partial.sum(), "row"))


# Which files are of one site


def _name_alike(path: Path, tables: list[Table], reading: Reading) -> dict[str, str]:
    """Give each id one label: a trained run's, or else its latest file's. Returns each new name's former one."""
    if reading.config.same_site == "no":
        return {}
    latest: dict[str, tuple[re.Match[str], set[str]]] = {}  # By id: its name, and the names beside that.
    ambiguous = set()
    for names in [*(set(table.names or []) for table in tables), reading.known_sensors]:
        matches = [match for name in names if (match := _ID_AND_LABEL.fullmatch(name))]
        ids = [match[1] for match in matches]
        if len(set(ids)) < len(ids):  # Then the label is what tells them apart.
            ambiguous |= {each for each in ids if ids.count(each) > 1}
        latest |= {match[1]: (match, {each[0] for each in matches}) for match in matches}

    former: dict[str, str] = {}
    for table in tables:
        names_before = set(table.names or [])
        for place, name in enumerate(table.names or []):
            match = _ID_AND_LABEL.fullmatch(name)
            if not table.names or not match or match[1] in ambiguous:
                continue
            new, beside_it = latest[match[1]]
            if new[0] == name:
                continue
            # A counter that has been moved keeps its id too, but neither its street nor its neighbours.
            has_stayed = (match[2] and match[2].casefold() == (new[2] or "").casefold()) or bool(
                names_before & beside_it
            )
            if not has_stayed and reading.config.same_site == "auto":
                raise UsageError(f"{path}: {name} and {new[0]} have one id, but unlike labels. {_SAY_WHICH}")
            table.names[place] = new[0]
            former[new[0]] = name
    if former:
        changes = listed([f"{old} as {new}" for new, old in former.items()])
        log.warning("These columns have had their labels changed, and are read under one: %s.", changes)
    return former


def _sites(tables: list[Table], reading: Reading) -> list[list[Table]]:
    """The files in groups that share no column of readings. With flags for columns, all make one table."""
    config = reading.config
    if len(tables) == 1 or reading.covariates or config.value_column or config.sensor_column or config.time_column:
        return [tables]
    own_names = [_names_of_readings(table) for table in tables]
    quantities = {quantity_of(name) for names in own_names for name in names} - {None}
    if not all(own_names) or "weather" in quantities or len(quantities) > 1:  # That is explained for one table.
        return [tables]

    groups: list[tuple[set[str], list[int]]] = []
    for number, names in enumerate(own_names):
        linked = [group for group in groups if group[0] & names]
        groups = [group for group in groups if not group[0] & names]
        members = sorted([number, *(member for _, own in linked for member in own)])
        groups.append((names.union(*(own for own, _ in linked)), members))
    return [[tables[member] for member in members] for members in sorted(members for _, members in groups)]


def _names_of_readings(table: Table) -> set[str]:
    """Empty for a table that has no header, no rows or no times."""
    others = {table.name(column) for column in table.frame if not mostly_times(table.sample(column))}
    if table.names is None or len(others) == len(table.names):
        return set()
    return {name for name in others if not STATUS_NAME.search(name)}


def _read_site(
    path: Path, tables: list[Table], reading: Reading, is_alone: bool, renamed: dict[str, str]
) -> list[Series | Untimed]:
    """Files with the same columns are of several places after all if they give other readings for the same times."""
    place = path if is_alone else _shared_folder(path, tables)
    by_place = _by_place(tables)
    same_site = reading.config.same_site
    names = {f"{name}/{column}" for name, own in by_place.items() for column in own[0].names or ()}
    # In one folder, files that differ in their labels are told apart by those.
    may_be_places = len({table.source.path.parent for table in tables}) > 1 or all(
        table.names == tables[0].names for table in tables
    )
    are_said_apart = same_site == "no" and len(by_place) > 1 and may_be_places
    if not are_said_apart and not names & reading.known_sensors:
        try:
            whole = read_table(place, tables, reading)
        except ConflictError as error:
            if changed := [name for table in tables for name in table.names or () if name in renamed]:
                hint = f"If {renamed[changed[0]]} and {changed[0]} are two sensors, give --data.same-site no."
                raise UsageError(f"{error} {hint}") from None
            if not error.is_usual or len(by_place) == 1 or same_site == "yes":
                raise
        else:
            if same_site == "auto":
                _refuse_unclear_folders(path, tables, set(whole.sensors or ()) - reading.known_sensors)
            return [whole]
        log.info("%s has files with the same columns and times, so each sensor is named after its place.", place)

    found: list[Series | Untimed] = []
    for name, own in by_place.items():
        series = read_table(_shared_folder(path, own), own, reading)
        if not isinstance(series, Series):
            raise UsageError(f"{path}: files without times cannot be put side by side. Leave out --data.same-site.")
        found.append(dataclasses.replace(series, sensors=[f"{name}/{sensor}" for sensor in series.sensors]))
    return found


def _shared_folder(path: Path, tables: list[Table]) -> Path:
    """What a message calls these files."""
    folders = {table.source.path.parent for table in tables}
    return tables[0].source.path if len(tables) == 1 else folders.pop() if len(folders) == 1 else path


def _refuse_unclear_folders(path: Path, tables: list[Table], sensors: set[str]) -> None:
    """A column such as `count`, in two folders and at other times, may be one sensor or two. An id says which."""
    folders: dict[str, str] = {}
    for table in tables:
        folder = _folder_name(table.source.path)
        for name in table.names or ():
            if name in sensors and not _LONG_ID.fullmatch(name) and folders.setdefault(name, folder) != folder:
                raise UsageError(f"{path}: the folders {folders[name]} and {folder} both have {name}. {_SAY_WHICH}")


def _without_dates(name: str) -> str:
    return _DATE.sub("", name).strip(" -_.")


def _folder_name(file: Path) -> str:
    """The nearest folder that is named by more than a date, such as 2024/01."""
    names = _DATE_FOLDERS.sub("", file.absolute().parent.as_posix()).split("/")
    return next(filter(None, map(_without_dates, reversed(names))), "")


def _by_place(tables: list[Table]) -> dict[str, list[Table]]:
    """The files by their folder's name or, if they share that, by their own. Dates are no part of either."""
    files = [table.source.path for table in tables]
    names = list(map(_folder_name, files))
    if len(set(names)) == 1:
        names = [_without_dates(file.stem) or folder for file, folder in zip(files, names, strict=True)]
    if len(set(names)) == 1:  # Folders that look like dates may be numbered sites.
        names = [file.absolute().parent.name for file in files]
    by_place = defaultdict(list)
    for name, table in zip(names, tables, strict=True):
        by_place[name].append(table)
    return by_place


# Sites side by side


def _side_by_side(path: Path, sites: list[Series]) -> Series:
    """A site has no readings before it begins and after it ends."""
    first = sites[0]
    last = max(sites, key=lambda site: site.clock[-1])
    for site in sites:
        if site.interval != first.interval or (site.clock[0] - first.clock[0]) % first.interval:
            one, other = (
                f"{s.sensors[0]} every {show_interval(s.interval)} from {show_time(s.clock[0])}" for s in (first, site)
            )
            raise UsageError(f"{path} has readings of {one}, and of {other}. Resample one, or train on each by itself.")
        if _is_in_another_zone(site, last):
            raise UsageError(
                f"{path}: the times of {site.sensors[0]} and {last.sensors[0]} are in different zones. "
                "Give --data.timezone, to read all on one clock."
            )
        if site.covariates or site.values.shape[2] != first.values.shape[2]:
            raise UsageError(f"{path}: sites with the same columns cannot have covariates. Add a column of sensor ids.")

    sensors = [sensor for site in sites for sensor in site.sensors]
    if len(set(sensors)) < len(sensors):
        twice = next(sensor for sensor in sensors if sensors.count(sensor) > 1)
        raise UsageError(f"{path}: sensor {twice} is in files with different columns. Give them one layout.")
    span = max(site.clock[-1] for site in sites) - min(site.clock[0] for site in sites)
    if span // first.interval * len(sensors) > MAX_READINGS:
        raise UsageError(
            f"{path} would fill {span // first.interval:,} steps x {len(sensors):,} sensors, which is too many."
        )

    keys = [_keys_in_order(site.clock) for site in sites]
    all_keys, steps = np.unique(
        np.concatenate([*keys, _keys_in_order(_times_between(sites))]), axis=0, return_inverse=True
    )
    values = np.full((len(all_keys), len(sensors), first.values.shape[2]), np.nan, np.float32)
    row = column = 0
    for site in sites:
        with np.errstate(over="ignore"):  # What becomes infinite is refused later.
            values[steps.ravel()[row : row + len(site.clock)], column : column + len(site.sensors)] = site.values
        row += len(site.clock)
        column += len(site.sensors)
    log.info("%s: %d sites are put side by side.", path, len(sites))
    return Series(values, sensors, all_keys[:, -1].copy(), first.interval, end_instant=last.end_instant)


def _is_in_another_zone(site: Series, other: Series) -> bool:
    """Whether their clocks differ at the last instant that both have."""
    if site.end_instant is None or other.end_instant is None:
        return False
    end = min(site.end_instant, other.end_instant)
    own, others = (site.end_instant - end) // site.interval, (other.end_instant - end) // other.interval
    return own < len(site.clock) and others < len(other.clock) and site.clock[-1 - own] != other.clock[-1 - others]


def _keys_in_order(clock: Integers) -> Integers:
    """(steps, 3), which sort as time passes, also through the hour that comes twice. The last is the clock."""
    latest = np.maximum.accumulate(clock)
    is_repeated = np.concatenate([[False], clock[1:] <= latest[:-1]])[: len(clock)]
    return np.stack([latest, is_repeated, clock], 1)


def _times_between(sites: list[Series]) -> Integers:
    """The times after some sites have ended and before the next begins."""
    in_order = sorted(sites, key=lambda site: site.clock[0])
    ends = np.maximum.accumulate([site.clock[-1] for site in in_order])
    interval = sites[0].interval
    gaps = [np.arange(end + interval, site.clock[0], interval) for end, site in zip(ends, in_order[1:], strict=False)]
    return np.concatenate(gaps)


# Columns that are no sensors of their own


def _without_empty_and_totals(path: Path, series: Series, reading: Reading) -> Series:
    """A trained run's sensors stay, whatever this file shows of them."""
    known = reading.known_sensors
    has_readings = np.any([~np.isnan(piece).all((0, 2)) for piece in in_pieces(series.values)], axis=0)
    empty = [
        sensor for sensor, has in zip(series.sensors, has_readings, strict=True) if not has and sensor not in known
    ]
    if len(empty) == len(series.sensors):
        return series
    if empty:
        log.info("%s: these columns are empty, and are left out: %s.", path, listed(empty))

    totals = {total: parts for total, parts in _totals(series, has_readings).items() if total not in known}
    for total, parts in totals.items():
        log.info(
            "%s is the total of %s, and is left out. In training, --data.value-column can name it.",
            total,
            listed(parts),
        )
    left_out = {*empty, *totals}
    return series.of_sensors([sensor for sensor in series.sensors if sensor not in left_out])


def _totals(series: Series, has_readings: Booleans) -> dict[str, list[str]]:
    """Each column that is the sum of others, with those."""
    if not 3 <= has_readings.sum() <= MOST_SENSORS_FOR_TOTALS or series.values.shape[2] > 1:
        return {}
    readings = series.values[:, :, 0]
    places = np.flatnonzero(has_readings)
    totals: dict[int, Integers] = {}
    for index, place in enumerate(places):
        rows = np.flatnonzero(readings[:, place] > 0)
        rows = rows[:: len(rows) // ROWS_FOR_TOTALS + 1]
        near = np.setdiff1d(places[max(0, index - NEAR_COLUMNS) : index + NEAR_COLUMNS + 1], [place])
        parts = near[_parts_among(readings[rows, place], np.nan_to_num(readings[np.ix_(rows, near)]))]
        if len(parts):
            totals[int(place)] = parts

    rest = np.setdiff1d(places, list(totals))  # One of them may be the total of the whole city.
    sample = np.nan_to_num(readings[:: len(readings) // ROWS_FOR_TOTALS + 1, rest])
    largest = sample.sum(0).argmax()
    if _is_their_sum(sample[:, largest], np.delete(sample, largest, 1)):
        totals[rest[largest]] = np.delete(rest, largest)
    return {series.sensors[total]: [series.sensors[part] for part in parts] for total, parts in totals.items()}


def _parts_among(total: NDArray[np.floating], others: NDArray[np.floating]) -> Integers:
    """The places of those `others`, (rows, columns), that add up to `total`; or none."""
    from scipy.optimize import nnls

    none = np.zeros(0, np.int64)
    if len(total) < LEAST_ROWS_OF_A_TOTAL or not (np.isfinite(total).all() and np.isfinite(others).all()):
        return none
    is_no_larger = (others <= total[:, None]).mean(0) >= TOTAL_SHARE
    smaller = np.flatnonzero(is_no_larger & others.any(0) & ((others != total[:, None]).mean(0) > 1 - TOTAL_SHARE))
    if len(smaller) < 2:
        return none
    weights, _ = nnls(others[:, smaller], total, maxiter=100 * len(smaller))
    parts = smaller[weights > 0.5]
    return parts if _is_their_sum(total, others[:, parts]) else none


def _is_their_sum(total: NDArray[np.floating], parts: NDArray[np.floating]) -> bool:
    """Columns that never change, or are multiples of one another, add up by chance."""
    has_several = (parts > 0).sum(1) >= 2
    varies = len(np.unique(parts[has_several], axis=0)) >= LEAST_ROWS_OF_A_TOTAL
    if not varies or np.isclose(total, parts.sum(1), rtol=1e-4).mean() < TOTAL_SHARE:
        return False
    return bool(np.linalg.matrix_rank(parts) > 1)
