"""`analyze` without `--unit` asks about a column that looks like the unit, and about no other."""

import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from evenhand.errors import InvalidInput
from evenhand_service.tables.analyze import analyze
from tests.service.offline.given import table
from tests.support.evenhand import evenhand

OPTIONS = {"arm": "arm", "control": "a", "metrics": ["y"]}


def rows_of(users, seed=0):
    rng = np.random.default_rng(seed)
    return {"arm": rng.choice(["a", "b"], users.max() + 1)[users], "y": rng.random(len(users))}


def asks_about(data, column):
    with pytest.raises(InvalidInput, match=f'Give --unit "{column}", or --independent-rows'):
        analyze(data, **OPTIONS)


@pytest.mark.parametrize(
    "convert",
    [
        lambda users: users,
        lambda users: users << 40,
        lambda users: users.astype(float),
        lambda users: users + 0.25,
        lambda users: pa.array(users.astype(np.int32)).cast(pa.date32()),
        lambda users: pa.array(users).cast(pa.timestamp("ms")),
        lambda users: [Decimal(int(user)) for user in users],
        lambda users: pa.array([uuid.UUID(int=int(user)).bytes for user in users], pa.uuid()),
        lambda users: pa.array(users.astype(str)).dictionary_encode(),
        lambda users: pa.array(users.astype(str), pa.large_string()),
        lambda users: pa.array(users.astype(str), pa.string_view()),
        lambda users: pa.array(users, mask=users % 3 > 0),
    ],
)
def test_an_id_of_any_type_is_detected_as_the_unit(convert):
    users = np.arange(600) % 200
    asks_about(pa.table(rows_of(users) | {"who": convert(users)}), "who")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("order", ["by day", "by arm", "shuffled"])
def test_a_unit_s_rows_are_found_however_far_apart(tmp_path, suffix, order):
    users = np.arange(300_000) % 150_000
    data = rows_of(users) | {"user": np.char.add("u", users.astype(str))}
    key = {"by day": 0 * users, "by arm": data["arm"], "shuffled": data["y"]}[order]
    data = {name: column[np.argsort(key, kind="stable")] for name, column in data.items()}
    asks_about(table(tmp_path / f"a.{suffix}", **data), "user")


def test_the_coarsest_column_is_suggested_despite_a_few_units_in_both_arms():
    users = np.arange(6000) % 500
    data = rows_of(users) | {"session": np.arange(6000) % 2000, "user": users}
    data["arm"][:10] = np.where(data["arm"][:10] == "a", "b", "a")
    asks_about(pa.table(data), "user")


def test_one_row_a_unit_is_never_asked_about():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        size = int(10 ** rng.uniform(1.3, 4))
        treated = np.append([False, True], rng.random(size - 2) < rng.choice([0.01, 0.1, 0.5]))
        treated = np.sort(treated) if seed % 2 else treated
        data = {
            "arm": np.where(treated, "b", "a"),
            "y": rng.integers(5, size=size) + 10 * treated,
            "user": np.arange(size),
            "a few copies": np.arange(size) % (size - size // 100),
            "a few ties": rng.normal(treated, 1).round(rng.integers(1, 6)),
            "collisions": rng.integers(size * rng.choice([1, 5, 30]), size=size),
            "restated": treated,
            "model": np.where(treated, rng.choice(["x", "y"], size), rng.choice(["v", "w"], size)),
            "banner": np.where(treated, rng.integers(30, size=size).astype(str), rng.choice(["", "none"])),
            "paid": rng.poisson(0.3, size) * np.where(treated, 12.5, 9.99),
            "tags": [[1]] * size,
            "nothing": [None] * size,
        }
        assert sum(analyze(pa.table(data), **OPTIONS).health["srm"].observed.values()) == size


@pytest.mark.parametrize("blank", [b"", b"  \n"])
def test_nothing_in_another_column_is_an_error(tmp_path, blank):
    path = tmp_path / "a.csv"
    path.write_bytes(b"arm,y,note,twice,twice,\na,1,caf\xe9,1,1,\n" + blank + b",,,,,\nb,3,,1,1,\n")
    assert analyze(path, **OPTIONS).metrics["y"].values == {"a": 1, "b": 3}


def test_the_command_asks_and_takes_either_answer(tmp_path):
    users = np.arange(600) % 200
    arguments = ("analyze", table(tmp_path / "a.csv", **rows_of(users), user=users), "--json")
    arguments += ("--arm", "arm", "--control", "a", "--metric", "y")
    assert "about 3.0 rows each" in evenhand(*arguments, status=1).stderr
    for answer, units in ((["--unit", "user"], 200), (["--independent-rows"], 600)):
        assert (
            sum(json.loads(evenhand(*arguments, *answer).stdout)["health"]["srm"]["observed"].values())
            == units
        )
    assert "contradict" in evenhand(*arguments, "--unit", "user", "--independent-rows", status=1).stderr
