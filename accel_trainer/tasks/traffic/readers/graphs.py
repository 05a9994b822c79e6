"""Road graphs: edge lists, dense matrices and DCRNN's pickle."""

import codecs
import itertools
import logging
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import opening, read_array
from accel_trainer.tasks.traffic.readers.cells import Cells, as_text, is_missing, looks_like_number, to_numbers
from accel_trainer.tasks.traffic.readers.csv_excel import read_cells
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import Booleans, Integers, numbered_ids

log = logging.getLogger(__name__)

Matrix = NDArray[np.float64]

_NUMPY_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
_PLAIN_NUMBERS = re.compile(r"[fiub][1248]")  # NumPy's codes, such as f4.

SMALLEST_WEIGHT = 0.1

_SOURCE_NAME = re.compile(r"(from|source|src|origin)(_|\b)")
_TARGET_NAME = re.compile(r"(to|target|dst|dest(ination)?)(_|\b)")
_VALUE_NAME = re.compile(r"(cost|dist(ance)?|length|weight)(_|\b)")
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"^(\d+)\.0+$")


# DCRNN's pickle


class LabelledMatrix(NamedTuple):
    matrix: Matrix
    ids: list[str] | None  # Of its rows and columns alike, if the file has any.


class _Array:
    """Stands in for ndarray and dtype while unpickling, so that NumPy gets only checked numbers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_numpy(self) -> Matrix:
        if self.state is None:  # Protocol 5.
            content, dtype, shape, order = self.arguments
        else:
            _version, shape, dtype, is_fortran, content = self.state
            order = "F" if is_fortran else "C"
        type_code = dtype.arguments[0]
        if not _PLAIN_NUMBERS.fullmatch(type_code):
            raise pickle.UnpicklingError("its matrix does not hold plain numbers")
        if isinstance(content, str):
            content = content.encode("latin-1")
        stored_byte_order = dtype.state[1]
        byte_order = ">" if stored_byte_order == ">" else "<"
        array = np.frombuffer(content, byte_order + type_code)
        return array.reshape(shape, order=order).astype(np.float64)


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, _ = module.partition(".")
        if package == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _Array
        if (module, name) == ("_codecs", "encode"):  # How protocols before 3 store bytes.
            return lambda text, _encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only lists, dicts and arrays are allowed")


def read_pickled_graph(path: Path) -> LabelledMatrix:
    """Read DCRNN's [ids, id map, matrix], or the matrix alone. Only lists, dicts and arrays of numbers are taken."""
    with opening(path, "DCRNN's [ids, id map, matrix]"), path.open("rb") as file:
        content = _RestrictedUnpickler(file, encoding="latin-1").load()
        if not isinstance(content, list | tuple):
            return LabelledMatrix(content.to_numpy(), None)
        ids, _, stored = content
        matrix = stored.to_numpy()
        if ids:
            ids = [as_text(sensor) for sensor in ids]
        return LabelledMatrix(matrix, ids)


# From any format to weights


class _Edges(NamedTuple):
    """The edges that join two of the readings' sensors."""

    sources: Integers
    targets: Integers
    kept: Booleans  # For each row of the list, whether it is one of them.


def read_weights(path: Path, sensors: list[str], named: bool) -> Matrix:
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        found = read_pickled_graph(path)
    elif suffix in (".npy", ".npz"):
        found = LabelledMatrix(_from_arrays(path, len(sensors)), ids=None)
    else:
        cells = read_cells(path, Reading(FileConfig()))
        columns = _edge_columns(cells, len(sensors))
        if columns is not None:
            return _from_edges(replace(cells, grid=cells.grid[:, columns]), sensors)
        found = _from_dense(cells)

    _require_size(path, found.matrix.shape, len(sensors))
    return _as_weights(_in_order_of(sensors, named, found, path), path)


def _require_size(path: Path, shape: tuple[int, ...], sensors: int) -> None:
    if shape != (sensors, sensors):
        raise UsageError(
            f"The graph {path} is {' x '.join(map(str, shape))}, but the readings have {sensors} sensors. "
            "Is it the graph of these readings?"
        )


def _in_order_of(sensors: list[str], named: bool, found: LabelledMatrix, path: Path) -> Matrix:
    """The graph in the series' order: by id if both have the same ids, and as it stands if either has none."""
    matrix, ids = found
    if ids is None:
        return matrix
    if set(ids) == set(sensors):
        places = {sensor: index for index, sensor in enumerate(ids)}
        order = [places[sensor] for sensor in sensors]
        return matrix[np.ix_(order, order)]
    if named and ids != numbered_ids(len(ids)):
        absent = next(sensor for sensor in sensors if sensor not in ids)
        raise UsageError(f"The graph {path} has no sensor {absent}. Is it the graph of these readings?")
    return matrix


def _as_weights(matrix: Matrix, path: Path) -> Matrix:
    """A dense matrix holds weights or distances."""
    if (matrix < 0).any():
        raise UsageError(f"The graph {path} has negative entries. Give weights or distances.")
    zero_diagonal = not matrix.diagonal().any()
    if np.isinf(matrix).any() or (zero_diagonal and np.nanmax(matrix) > 1):
        log.info("%s is read as distances, since its diagonal is zero and its entries are not within 0 to 1.", path)
        no_road = (matrix == 0) | np.isnan(matrix)
        return _gaussian_kernel(np.where(no_road, np.inf, matrix))
    return np.nan_to_num(matrix)


def _gaussian_kernel(distances: Matrix) -> Matrix:
    """DCRNN's weights, from a matrix that is infinite where there is no road. Each sensor is next to itself."""
    known = distances[np.isfinite(distances)]
    if known.size:
        deviation = known.std() or 1
        weights = np.exp(-np.square(distances / deviation))
    else:
        weights = np.zeros_like(distances)
    weights[weights < SMALLEST_WEIGHT] = 0
    np.fill_diagonal(weights, 1)
    if np.count_nonzero(weights) <= len(weights):
        log.info("The distances are too alike for the kernel to keep any edge, so every edge has weight 1.")
        return np.maximum(np.isfinite(distances), np.eye(len(weights)))
    return weights


def _edge_columns(cells: Cells, sensors: int) -> list[int] | None:
    """Where an edge list has its two ends and its value, or None for a dense matrix."""
    rows, columns = cells.grid.shape

    def columns_named(pattern: re.Pattern[str]) -> list[int]:
        return [column for column, name in enumerate(cells.grid[0]) if pattern.match(name.lower())]

    sources = columns_named(_SOURCE_NAME)
    targets = columns_named(_TARGET_NAME)
    if sources and targets:
        ends = [sources[0], targets[0]]
        values = columns_named(_VALUE_NAME) or [column for column in range(columns) if column not in ends]
        if len(values) > 1:
            raise UsageError(f"The graph {cells.path} needs exactly one column named cost, distance or weight.")
        return ends + values

    sized_like_a_matrix = {rows, columns} <= {sensors, sensors + 1}  # With or without labels.
    if columns in (2, 3) and not sized_like_a_matrix:
        return list(range(columns))
    return None


def _from_edges(cells: Cells, sensors: list[str]) -> Matrix:
    """The weights from an edge list. A third column is a distance unless headed weight; without one all weigh 1."""
    first_row = cells.grid[0].tolist()
    has_header = not any(looks_like_number(cell) or cell in sensors for cell in first_row)
    body = replace(cells, grid=cells.grid[1:], lines=cells.lines[1:]) if has_header else cells
    if not len(body.grid):
        raise _foreign_edge(cells.path, cells.lines[0], sensors)
    edges = _match_ends(body, sensors)

    if len(first_row) == 2:
        values = np.ones(len(body.grid))
        are_weights = True
    else:
        values = _edge_values(body, name=first_row[2])
        are_weights = has_header and "weight" in first_row[2].lower()
    values = values[edges.kept]

    shape = (len(sensors), len(sensors))
    if are_weights:
        matrix = np.zeros(shape)
        np.maximum.at(matrix, (edges.sources, edges.targets), values)
    else:
        matrix = np.full(shape, np.inf)
        np.minimum.at(matrix, (edges.sources, edges.targets), values)
    overruled = int((matrix[edges.sources, edges.targets] != values).sum())
    if overruled:
        log.warning(
            "%d edge(s) of %s are listed again with another value; the closer one counts.", overruled, cells.path
        )
    return np.maximum(matrix, np.eye(len(sensors))) if are_weights else _gaussian_kernel(matrix)


def _match_ends(body: Cells, sensors: list[str]) -> _Edges:
    """An edge's ends are ids, or indices from 0: whichever accounts for more of them."""
    ends = [[_WHOLE_NUMBER_AS_FLOAT.sub(r"\1", cell) for cell in row] for row in body.grid[:, :2]]
    mentioned = {end for pair in ends for end in pair}
    by_id = {sensor: index for index, sensor in enumerate(sensors)}
    by_index = {str(index): index for index in range(len(sensors))}
    places = by_id if len(mentioned & by_id.keys()) >= len(mentioned & by_index.keys()) else by_index

    kept = np.array([source in places and target in places for source, target in ends], bool)
    if not kept.all():
        # A list of distances over a whole region also names other sensors; but then it names all of ours, by id.
        covers_a_region = places.keys() != by_index.keys() and mentioned >= places.keys()
        if not covers_a_region or not kept.any():
            raise _foreign_edge(body.path, body.lines[kept.argmin()], sensors)
        log.info("%d edges of %s join other sensors, and are left out.", (~kept).sum(), body.path)
    pairs = [(places[source], places[target]) for source, target in itertools.compress(ends, kept)]
    sources, targets = np.array(pairs).T
    return _Edges(sources, targets, kept)


def _foreign_edge(path: Path, line: int, sensors: list[str]) -> UsageError:
    return UsageError(
        f"The graph {path}, line {line}: this edge does not join two of the readings' {len(sensors)} sensors, "
        "by id or by index from 0. Is it the graph of these readings?"
    )


def _edge_values(body: Cells, name: str) -> NDArray[np.float64]:
    values = to_numbers(body.grid[:, 2:], body, [name], "auto")[:, 0]
    wrong = np.isnan(values) | (values < 0)
    if wrong.any():
        raise UsageError(f"The graph {body.path}, line {body.lines[wrong.argmax()]}: expected a number, zero or more.")
    return values


def _from_dense(cells: Cells) -> LabelledMatrix:
    """Read a dense matrix, whose ids may be along the top, down the side, both or neither."""
    grid = cells.grid
    rows, columns = grid.shape
    ids = None
    if _is_labelled_both_ways(grid):
        ids = grid[0, 1:].tolist()
        grid = grid[1:, 1:]
    elif rows == columns + 1:
        ids = grid[0].tolist()
        grid = grid[1:]
    elif columns == rows + 1:
        ids = grid[:, 0].tolist()
        grid = grid[:, 1:]

    infinite = np.isin(grid, ["inf", "Inf", "Infinity"])
    source = replace(cells, lines=cells.lines[-len(grid) :])
    names = ids or [str(column + 1) for column in range(columns)]
    values = to_numbers(np.where(infinite, "", grid), source, names, "auto")
    return LabelledMatrix(np.where(infinite, np.inf, values), ids)


def _is_labelled_both_ways(grid: NDArray[np.object_]) -> bool:
    """A symmetric matrix's first row equals its first column too, so the corner decides."""
    top = grid[0, 1:].tolist()
    side = grid[1:, 0].tolist()
    corner = grid[0, 0].lower()
    if top != side or looks_like_number(corner) or corner == "inf":
        return False
    all_distinct = len(set(top)) == len(top)
    return all_distinct or not is_missing(corner)


def _from_arrays(path: Path, sensors: int) -> Matrix:
    with opening(path, "a matrix"):
        is_sparse = zipfile.is_zipfile(path) and "format" in np.load(path, allow_pickle=False)
        if is_sparse:
            import scipy.sparse

            sparse = scipy.sparse.load_npz(path)
            _require_size(path, sparse.shape, sensors)  # Before a wrong size is made dense.
            return sparse.toarray().astype(np.float64)
    return read_array(path, None).astype(np.float64)
