"""Selection of a file's features: no column is dropped by name, and ambiguity is an error."""

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files, read_paths
from tests.inputs.checks import assert_rows, decode_labels, raises_in_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")

N = 120
RNG = np.random.default_rng(0)
FLOATS = pd.DataFrame(RNG.integers(-99, 99, (N, 4)) / 4 + 0.125, columns=list("abcd"))
COUNTS = pd.DataFrame(RNG.integers(0, 50, (N, 4)), columns=list("abcd"))
Y, OTHER_Y = RNG.integers(0, 3, (2, N))
SCATTERED = RNG.choice(10**7, N, replace=False)


def to_records(table):
    text = dict.fromkeys(table.select_dtypes(exclude="number"), "S20")
    return np.asarray(table.to_records(index=False, column_dtypes=text))


def write_hdf5(table, path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["table"] = to_records(table)


WRITERS = {
    "x.csv": lambda table, path: table.to_csv(path, index=False),
    "x.parquet": lambda table, path: table.to_parquet(path, index=False),
    "x.feather": lambda table, path: table.to_feather(path),
    "x.npy": lambda table, path: np.save(path, to_records(table)),
    "x.npz": lambda table, path: np.savez(path, to_records(table)),
    "x.h5": write_hdf5,
}


@pytest.fixture(params=WRITERS)
def save(request):
    def write(table):
        WRITERS[request.param](table, request.param)
        return request.param

    return write


def prepend_column(name, values):
    return pd.concat([pd.DataFrame({name: values}), FLOATS], axis=1)


def test_column_is_never_dropped_by_name_alone(save):
    names = ["segment", "target", "row", "id", "index", "cluster", "distance_to_cluster"]
    table = FLOATS.assign(**dict.fromkeys(names, FLOATS["a"] * 3))
    loaded = load_files(save(table))
    assert_rows(loaded.rows, table.to_numpy())
    assert loaded.notes == []


def test_column_with_id_name_and_unique_values_is_omitted(save):
    ids = {"CustomerID": SCATTERED, "row": np.arange(N) * 1.0, "uuid": [f"u{n}" for n in range(N)]}
    path = save(FLOATS.assign(**ids))
    loaded = load_files(path)
    assert_rows(loaded.rows, FLOATS.to_numpy())
    assert [note.split("'")[1] for note in loaded.notes] == list(ids)
    assert load_files(path, keep=["row"]).rows.feature_names == (*"abcd", "row")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather"])
def test_declared_index_is_omitted(suffix):
    getattr(FLOATS.set_axis(Y), f"to_{suffix}")(f"x.{suffix}")
    with pytest.warns(UserWarning, match="left out.*row index"):
        assert_rows(read_paths(f"x.{suffix}")[0], FLOATS.to_numpy())


@pytest.mark.parametrize(
    ("name", "values", "problem"),
    [
        ("target", Y, "may be labels"),
        ("leiden_0.5", Y * 1.0, "may be labels"),
        ("k5", Y, "may be labels"),
        ("gmm", np.sort(Y), "may be labels"),
        ("store_id", Y, "may be an id"),
        ("row", Y, "may be an id"),
        ("n", np.arange(N), "may be an id"),
        ("patient", RNG.permutation(N) * 2 + 1000, "may be an id"),
        ("customer_no", SCATTERED, "may be an id"),
        ("timestamp", np.sort(SCATTERED), "may be an id"),
    ],
)
def test_ambiguous_column_error_names_exclude_and_keep(save, name, values, problem):
    table = prepend_column(name, values)
    path = save(table)
    with raises_in_command(rf"{path}: Column '{name}' {problem}.*--exclude {name} "):
        load_files(path)
    assert_rows(load_files(path, exclude=[name.upper()]).rows, FLOATS.to_numpy())
    assert_rows(load_files(path, keep=[name]).rows, table.to_numpy())
    assert_rows(load_files(path, vector_column=f"{name},a").rows, table[[name, "a"]].to_numpy())


@pytest.mark.parametrize("header", ["y", "result"])
@pytest.mark.parametrize("labels", [Y, 2 - Y, np.array(list("pqr"))[Y]])
def test_label_column_among_features_is_rejected(save, header, labels):
    path = save(COUNTS.assign(y=Y)[list("abycd")])
    pd.Series(labels, name=header).to_csv("labels.csv", index=False)
    for options in ({}, {"vector_column": "a,y"}):
        with raises_in_command(r"'y' holds the labels.*--exclude y"):
            load_files(path, ["labels.csv"], **options)
    assert_rows(load_files(path, ["labels.csv"], exclude=["y"]).rows, COUNTS.to_numpy())
    with pytest.raises(ValueError, match="'y' holds the labels"):
        load_files(path, labels_columns=["y"], vector_column="a,y")


def test_id_column_is_validated_beyond_its_head(save):
    path = save(pd.DataFrame({"row": np.arange(900) % 300, "a": RNG.random(900)}))
    with pytest.raises(ValueError, match="'row' may be an id, but its values repeat"):
        load_files(path)


def test_label_column_is_detected_in_a_table_sorted_by_label():
    labels = np.repeat([0, 1], 5000)
    pd.DataFrame({"a": RNG.random(10_000), "z": labels}).to_parquet("x.parquet")
    np.save("y.npy", labels)
    with pytest.raises(ValueError, match="'z' holds the labels"):
        load_files("x.parquet", ["y.npy"])


@pytest.mark.parametrize(
    "table",
    [
        COUNTS,
        prepend_column("age", COUNTS["a"] + 18),
        prepend_column("income", SCATTERED),
        FLOATS.assign(children=OTHER_Y),
        FLOATS.assign(x=COUNTS["a"], y=COUNTS["b"]),
    ],
)
def test_integer_features_are_accepted_with_a_named_label_column(save, table):
    loaded = load_files(save(table.assign(cluster=Y)), labels_columns=["cluster"])
    assert_rows(loaded.rows, table.to_numpy())
    assert loaded.notes == []


def test_one_error_lists_every_ambiguous_column():
    FLOATS.assign(**{"true label": Y, "store_id": Y, "name": "a", "city": "b"}).to_csv("x.csv")
    with raises_in_command("--exclude name,city"):
        load_files("x.csv")
    with raises_in_command("--exclude 'true label,store_id'"):
        load_files("x.csv", exclude=["name,city"])
    loaded = load_files("x.csv", exclude=["name,city", "true label,store_id"])
    assert_rows(loaded.rows, FLOATS.to_numpy())
    with raises_in_command(r"no 'town'.*--exclude to one of"):
        load_files("x.csv", exclude=["town"])
    with pytest.raises(ValueError, match="read the file and pass only the features"):
        read_paths("x.csv")


@pytest.mark.parametrize("values", [np.arange(N), SCATTERED, Y])
def test_unnamed_integer_first_column_is_rejected(values):
    prepend_column("any", values).to_csv("x.csv", index=False, header=False)
    with raises_in_command("--exclude 1 "):
        load_files("x.csv")
    assert_rows(load_files("x.csv", exclude=["1"]).rows, FLOATS.to_numpy())


def test_label_column_is_inferred_in_a_label_file():
    np.save("x.npy", FLOATS)
    pd.DataFrame({"cluster_prob": FLOATS["a"], "cluster": Y, "sex": Y % 2}).to_csv("y.csv")
    assert decode_labels(load_files("x.npy", ["y.csv"]).labelings[0][1]) == Y.tolist()
    for names in (["class", "gmm"], ["store_id", "age"]):
        pd.DataFrame(dict(zip(names, (Y, OTHER_Y), strict=True))).to_csv("y.csv")
        with raises_in_command("--labels-column"):
            load_files("x.npy", ["y.csv"])
