import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from evenhand.errors import InvalidInput
from evenhand.protocol import properties
from evenhand_service.history import property_cells
from evenhand_service.history.duckdb_engine import DuckDBEngine
from evenhand_service.history.export import Request
from evenhand_service.history.export_files import write_file
from tests.service.history.archives import AWKWARD, archived, exported
from tests.service.pipeline.rollup import world

TEXTS = ["search", "2", "-1", "1e5", "007", "true", "FALSE", "", " a", '"a"', "=1+1", "'", "a\nb\0", "NULL"]
COLUMNS = {
    "text": (TEXTS, pa.string()),
    "Text": (["other"], pa.string()),
    AWKWARD: ([AWKWARD], pa.string()),
    "flag": ([True, False], pa.bool_()),
    "count": ([-3, 2**53 + 1], pa.int64()),
    "price": ([2, 0.1, -1e-7, 1e16, 10**14], pa.float64()),
    "mixed": ([2, "2", True, "true", -0.5, "x"], pa.json_()),
    "wide": ([2**64 - 1, 0.5], pa.json_()),
}
SENT = [
    {name: values[row] for name, (values, _) in sorted(COLUMNS.items()) if row < len(values)}
    for row in range(len(TEXTS) + 1)
]


def snapshot_of(directory):
    base = {"type": "click", "unit_type": "user", "time": world.START_MS}
    rows = [
        base | {"unit": f"u{n:02d}", "properties": properties.stored(each)} for n, each in enumerate(SENT)
    ]
    return archived(directory, rows)


@pytest.fixture
def export(tmp_path):
    engine = DuckDBEngine(tmp_path)
    yield lambda: exported(engine, snapshot_of(tmp_path), Request()).sort_by("unit")
    engine.close()


def read_back(table, *, exact):
    columns = {
        name: table[name].combine_chunks() for name in table.column_names if name.startswith("propert")
    }
    return property_cells.from_columns(columns, str, text_is_exact=exact).to_pylist()


@pytest.mark.parametrize("most", [200, 3])
def test_parquet_keeps_every_value_and_its_type(export, tmp_path, monkeypatch, most):
    monkeypatch.setattr(property_cells, "MAX_COLUMNS", most)
    write_file(iter([export()]), tmp_path / "events.parquet")
    table = pq.read_table(tmp_path / "events.parquet")
    types = {each.name: each.type for each in table.schema if each.name.startswith("propert")}
    by_name = {f"property:{name}": kind for name, (_, kind) in COLUMNS.items()}
    assert types == (by_name if most == 200 else {"properties": pa.json_()})
    assert read_back(table, exact=True) == [*map(properties.stored, SENT)]


def test_csv_holds_no_formula_and_spells_types_apart(export, tmp_path):
    write_file(iter([export()]), tmp_path / "events.csv")
    as_text = pyarrow.csv.ConvertOptions(column_types={f"property:{name}": pa.string() for name in COLUMNS})
    table = pyarrow.csv.read_csv(tmp_path / "events.csv", convert_options=as_text)
    assert table["property:mixed"].to_pylist()[:7] == ["2", '"2"', "true", '"true"', "'-0.5", "x", ""]
    assert table["property:text"].to_pylist()[10] == "'=1+1"


def test_a_cell_beyond_the_limits_is_refused_with_its_place():
    columns = {"property:q": pa.array(["a", "a", "q" * 257])}
    with pytest.raises(InvalidInput, match="line 2: property:q must be at most 256 bytes"):
        property_cells.from_columns(columns, "line {}".format, text_is_exact=False)
