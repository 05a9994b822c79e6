"""Road graphs: edge lists, dense matrices and DCRNN's pickle."""

import codecs
import logging
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.arrays import opening, read_array
from accel_trainer.tasks.traffic.readers.cells import MISSING, NUMBER, Cells, as_text, read_cells, to_numbers

log = logging.getLogger(__name__)

Matrix = NDArray[np.float64]

SMALLEST_WEIGHT = 0.1


def read_weights(path: Path, sensors: list[str], named: bool) -> Matrix:
    suffix, ids = path.suffix.lower(), None
    if suffix in (".pkl", ".pickle"):
        matrix, ids = _from_pickle(path)
    elif suffix in (".npy", ".npz"):
        matrix = _from_arrays(path, len(sensors))
    else:
        cells = read_cells(path, FileConfig())
        if (columns := _edge_columns(cells, len(sensors))) is not None:
            return _from_edges(replace(cells, grid=cells.grid[:, columns]), sensors)
        matrix, ids = _from_dense(cells)

    _require_size(path, matrix.shape, len(sensors))
    if ids is not None and set(ids) == set(sensors):
        places = {sensor: index for index, sensor in enumerate(ids)}
        order = [places[sensor] for sensor in sensors]
        matrix = matrix[np.ix_(order, order)]
    elif ids is not None and named and ids != [str(index) for index in range(len(ids))]:
        absent = next(sensor for sensor in sensors if sensor not in ids)
        raise UsageError(f"The graph {path} has no sensor {absent}. Is it the graph of these readings?")
    if (matrix < 0).any():
        raise UsageError(f"The graph {path} has negative entries. Give weights or distances.")
    if np.isinf(matrix).any() or (not matrix.diagonal().any() and np.nanmax(matrix) > 1):
        log.info("%s is read as distances, since its diagonal is zero and its entries are not within 0 to 1.", path)
        return _closeness(np.where((matrix == 0) | np.isnan(matrix), np.inf, matrix))
    return np.nan_to_num(matrix)


def _require_size(path: Path, shape: tuple[int, ...], sensors: int) -> None:
    if shape != (sensors, sensors):
        raise UsageError(
            f"The graph {path} is {' x '.join(map(str, shape))}, but the readings have {sensors} sensors. "
            "Is it the graph of these readings?"
        )


def _closeness(distances: Matrix) -> Matrix:
    """DCRNN's Gaussian kernel, on a matrix that is infinite where there is no road. Each sensor is next to itself."""
    known = distances[np.isfinite(distances)]
    weights = np.exp(-np.square(distances / (known.std() or 1))) if known.size else np.zeros_like(distances)
    weights[weights < SMALLEST_WEIGHT] = 0
    np.fill_diagonal(weights, 1)
    if not np.count_nonzero(weights) > len(weights):
        log.info("The distances are too alike for the kernel to keep any edge, so every edge has weight 1.")
        return np.maximum(np.isfinite(distances), np.eye(len(weights)))
    return weights


def _edge_columns(cells: Cells, sensors: int) -> list[int] | None:
    """Where an edge list has its two ends and its value, or None for a dense matrix."""
    rows, columns = cells.grid.shape
    names = "from|source|src|origin", "to|target|dst|dest(ination)?", "cost|dist(ance)?|length|weight"
    found = [
        [i for i, cell in enumerate(cells.grid[0]) if re.match(rf"({name})(_|\b)", cell.lower())] for name in names
    ]
    if found[0] and found[1]:
        ends = [found[0][0], found[1][0]]
        if len(values := found[2] or [column for column in range(columns) if column not in ends]) > 1:
            raise UsageError(f"The graph {cells.path} needs exactly one column named cost, distance or weight.")
        return ends + values
    return list(range(columns)) if columns in (2, 3) and not {rows, columns} <= {sensors, sensors + 1} else None


def _from_edges(cells: Cells, sensors: list[str]) -> Matrix:
    """from, to and a distance; or a weight, if the header calls it that."""
    header = cells.grid[0].tolist()
    headed = not any(NUMBER.fullmatch(cell) or cell in sensors for cell in header)
    body = replace(cells, grid=cells.grid[headed:], lines=cells.lines[headed:])
    ends = [[re.sub(r"^(\d+)\.0+$", r"\1", cell) for cell in row] for row in body.grid[:, :2]]
    mentioned = {end for row in ends for end in row}
    by_id, by_index = ({name: i for i, name in enumerate(names)} for names in (sensors, map(str, range(len(sensors)))))
    places = by_id if len(mentioned & by_id.keys()) >= len(mentioned & by_index.keys()) else by_index
    inside = np.array([row[0] in places and row[1] in places for row in ends], bool)
    # A list of distances over a whole region also names other sensors; but then it names all of ours.
    if not inside.any() or (not inside.all() and (places.keys() == by_index.keys() or not mentioned >= places.keys())):
        row = int(inside.argmin()) if len(inside) else 0
        raise UsageError(
            f"The graph {cells.path}, line {cells.lines[-len(inside) :][row]}: this edge does not join two of the "
            f"readings' {len(sensors)} sensors, by id or by index from 0. Is it the graph of these readings?"
        )
    if not inside.all():
        log.info("%d edges of %s join other sensors, and are left out.", (~inside).sum(), cells.path)
    sources, targets = np.array(
        [[places[end] for end in row] for row, keep in zip(ends, inside, strict=True) if keep]
    ).T
    weighted = len(header) == 2 or (headed and "weight" in header[2].lower())
    values = np.ones(len(ends)) if len(header) == 2 else to_numbers(body.grid[:, 2:], body, header[2:], "auto")[:, 0]
    if (wrong := ~(values >= 0)).any():
        raise UsageError(f"The graph {cells.path}, line {body.lines[wrong.argmax()]}: expected a number, zero or more.")

    matrix = np.full((len(sensors),) * 2, 0.0 if weighted else np.inf)
    (np.maximum if weighted else np.minimum).at(matrix, (sources, targets), values[inside])
    if differing := int((matrix[sources, targets] != values[inside]).sum()):
        log.warning(
            "%d edge(s) of %s are listed again with another value; the closer one counts.", differing, cells.path
        )
    return np.maximum(matrix, np.eye(len(sensors))) if weighted else _closeness(matrix)


def _from_dense(cells: Cells) -> tuple[Matrix, list[str] | None]:
    grid, ids = cells.grid, None
    rows, columns = grid.shape
    corner = grid[0, 0].lower()
    if (
        rows == columns
        and grid[0, 1:].tolist() == grid[1:, 0].tolist()
        and not NUMBER.fullmatch(corner)
        and corner != "inf"
    ):
        if corner not in MISSING or len(set(grid[0, 1:])) == columns - 1:
            ids, grid = grid[0, 1:].tolist(), grid[1:, 1:]
    elif rows == columns + 1:
        ids, grid = grid[0].tolist(), grid[1:]
    elif columns == rows + 1:
        ids, grid = grid[:, 0].tolist(), grid[:, 1:]
    infinite = np.isin(grid, ["inf", "Inf", "Infinity"])
    source = replace(cells, lines=cells.lines[-len(grid) :])
    values = to_numbers(np.where(infinite, "", grid), source, ids or [str(n + 1) for n in range(columns)], "auto")
    return np.where(infinite, np.inf, values), ids


def _from_arrays(path: Path, sensors: int) -> Matrix:
    with opening(path, "a matrix"):
        if zipfile.is_zipfile(path) and "format" in np.load(path, allow_pickle=False):
            import scipy.sparse

            sparse = scipy.sparse.load_npz(path)
            _require_size(path, sparse.shape, sensors)
            return sparse.toarray().astype(np.float64)
    return read_array(path, None).astype(np.float64)


class _Array:
    """Stands in for ndarray and dtype while unpickling, so that NumPy gets only checked numbers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_numpy(self) -> Matrix:
        if self.state is None:  # Protocol 5.
            content, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, content = self.state
            order = "F" if fortran else "C"
        if not re.fullmatch(r"[fiub][1248]", dtype.arguments[0]):
            raise pickle.UnpicklingError("its matrix does not hold plain numbers")
        content = content.encode("latin-1") if isinstance(content, str) else content
        array = np.frombuffer(content, (">" if dtype.state[1] == ">" else "<") + dtype.arguments[0])
        return array.reshape(shape, order=order).astype(np.float64)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Array
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only lists, dicts and arrays are allowed")


def _from_pickle(path: Path) -> tuple[Matrix, list[str] | None]:
    with opening(path, "DCRNN's [ids, id map, matrix]"), path.open("rb") as file:
        content = _Unpickler(file, encoding="latin-1").load()
        ids, _, matrix = content if isinstance(content, list | tuple) else (None, None, content)
        return matrix.to_numpy(), ids and list(map(as_text, ids))
