"""A label file is paired by position only if it or the vectors file has no ids."""

import numpy as np
import pandas as pd
import pytest

from gpu_clustval._files import load_files
from tests.inputs.checks import X, Y, decode_labels, mask_noise, raises_in_command
from tests.optional import ad

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NAMES = [f"{letter}.jpg" for letter in "abcdefghijkl"]
ORDER = np.random.default_rng(1).permutation(12)
WIDE = pd.DataFrame(X, columns=list("abc"))


def load_labels(*files, **options):
    return decode_labels(load_files(files[0], files[1:], **options).labelings[0][1])


@pytest.mark.parametrize("options", [{}, {"exclude": ["file"]}])
def test_shared_column_of_any_name_is_joined(options):
    pd.DataFrame({"file": NAMES, "v": list(X)}).to_parquet("x.parquet")
    labels = pd.DataFrame({"file": NAMES, "cluster": Y})
    labels.to_csv("y.csv", index=False)
    assert load_labels("x.parquet", "y.csv", **options) == mask_noise(Y)
    labels.take(ORDER).to_csv("y.csv", index=False)
    assert load_labels("x.parquet", "y.csv", **options) == mask_noise(Y)
    assert load_labels("x.parquet", "y.csv", id_column="file") == mask_noise(Y)


def test_partially_overlapping_shared_column_is_rejected():
    pd.DataFrame({"file": NAMES, "v": list(X)}).to_parquet("x.parquet")
    pd.DataFrame({"file": [*NAMES[1:], "z.jpg"], "cluster": Y}).to_csv("y.csv", index=False)
    with pytest.raises(ValueError, match=r"lacks 'a\.jpg'.* such as 'z\.jpg'"):
        load_files("x.parquet", ["y.csv"])


def test_duplicate_ids_must_match_by_position():
    pd.DataFrame({"doc_id": ORDER // 2, "v": list(X)}).to_parquet("x.parquet")
    pd.DataFrame({"doc_id": ORDER // 2, "y": Y}).to_csv("y.csv", index=False)
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)
    pd.DataFrame({"doc_id": ORDER // 3, "y": Y}).to_csv("y.csv", index=False)
    with pytest.raises(ValueError, match=r"different ids.* twice"):
        load_files("x.parquet", ["y.csv"])


def test_label_file_ids_are_not_joined_with_a_row_counter():
    WIDE.to_csv("x.csv")
    pd.DataFrame({"doc": NAMES, "y": Y}).to_csv("y.csv", index=False)
    assert load_files("x.csv", ["y.csv"], id_column="doc").ids.tolist() == NAMES


def test_sorted_copy_of_the_table_is_rejected():
    WIDE.to_csv("x.csv", index=False)
    WIDE.assign(cluster=Y).sort_values("cluster").to_csv("y.csv", index=False)
    with pytest.raises(ValueError, match="another order"):
        load_files("x.csv", ["y.csv"])


def write_vectors(form, ids):
    """Write the vectors with ids in one of several forms, and return the file name."""
    if form == "h5ad":
        obs = pd.DataFrame(index=list(map(str, ids)))
        ad.AnnData(X, obs=obs).write_h5ad("x.h5ad")
        return "x.h5ad"
    if form == "npz":
        np.savez("x.npz", v=X, names=np.array(ids))
        return "x.npz"
    if form == "csv index":
        WIDE.set_axis(ids).to_csv("x.csv")
        return "x.csv"
    tables = {
        "parquet index": WIDE.set_axis(ids),
        "id column": WIDE.assign(doc_id=ids),
        "any column": pd.DataFrame({"sample": ids, "v": list(X)}),
    }
    tables[form].to_parquet("x.parquet")
    return "x.parquet"


FORMS = ["h5ad", "npz", "csv index", "parquet index", "id column", "any column"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ids", [NAMES, ORDER * 7 + 100])
@pytest.mark.parametrize(
    ("name", "id_column"), [("barcodes", None), ("barcodes", "barcodes"), ("Document", None)]
)
def test_ids_under_different_names_are_joined_by_value(form, ids, name, id_column):
    labels = pd.DataFrame({name: [*ids, 999], "result": [*Y, 0]})
    labels.sort_values("result").to_csv("y.csv", index=False)
    assert load_labels(write_vectors(form, ids), "y.csv", id_column=id_column) == mask_noise(Y)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "id_column"), [("", None), ("cell", None), ("cell", "cell")])
def test_disjoint_ids_are_rejected(form, name, id_column):
    pd.Series(Y, pd.Index(NAMES, name=name), name="y").rename("S1_{}".format).to_csv("y.csv")
    with pytest.raises(ValueError, match=r"y\.csv: .*different ids.*'a\.jpg'.*'S1_a\.jpg'"):
        load_files(write_vectors(form, NAMES), ["y.csv"], id_column=id_column)


def test_id_column_only_in_vectors_is_joined_by_value():
    WIDE.assign(name=NAMES).to_csv("x.csv", index=False)
    pd.DataFrame({"file": NAMES, "y": Y}).take(ORDER).to_csv("y.csv", index=False)
    assert load_labels("x.csv", "y.csv", id_column="name") == mask_noise(Y)
    np.save("y.npy", Y)
    assert load_labels("x.csv", "y.npy", id_column="name") == mask_noise(Y)


@pytest.mark.parametrize("name", ["user_id", "rank", "index"])
def test_row_numbers_under_different_names_are_not_joined(name):
    WIDE.assign(doc_id=ORDER).to_csv("x.csv", index=False)
    pd.DataFrame({name: range(12), "y": Y}).to_csv("y.csv", index=False)
    with raises_in_command(r"another order.*one name.*--id-column"):
        load_files("x.csv", ["y.csv"])


def test_equal_row_numbers_do_not_hide_reordered_ids():
    pd.DataFrame({"id": range(12), "file": NAMES, "v": list(X)}).to_parquet("x.parquet")
    labels = pd.DataFrame({"path": NAMES, "y": Y}).take(ORDER).assign(id=range(12))
    labels.to_csv("y.csv", index=False)
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)


def test_id_columns_that_give_two_orders_are_rejected():
    WIDE.assign(a_id=NAMES, b_id=ORDER * 7).to_parquet("x.parquet")
    labels = pd.DataFrame({"a_id": NAMES, "b_id": ORDER[::-1] * 7, "y": Y})
    labels.take(ORDER).to_csv("y.csv", index=False)
    with raises_in_command("--id-column"):
        load_files("x.parquet", ["y.csv"])
    assert load_labels("x.parquet", "y.csv", id_column="a_id") == mask_noise(Y)


def test_label_files_of_a_plain_array_must_have_the_same_order():
    np.save("x.npy", X)
    labels = pd.DataFrame({"file": NAMES, "y": Y})
    labels.to_csv("first.csv", index=False)
    labels.take(ORDER).to_csv("second.csv", index=False)
    with pytest.raises(ValueError, match=r"second\.csv: .*earlier label file.*another order"):
        load_files("x.npy", ["first.csv", "second.csv"])
    loaded = load_files("x.npy", ["first.csv", "second.csv"], id_column="file")
    assert [decode_labels(labels) for _, labels in loaded.labelings] == [mask_noise(Y)] * 2


def test_index_named_id_is_joined_with_a_column():
    WIDE.assign(id=NAMES).set_index("id").to_parquet("x.parquet")
    pd.DataFrame({"id": NAMES, "y": Y}).take(ORDER).to_csv("y.csv", index=False)
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)


def test_reordered_index_with_duplicates_is_rejected():
    table = WIDE.assign(y=Y).set_axis([*range(6)] * 2)
    table[list("abc")].to_csv("x.csv")
    table["y"].take(ORDER).to_csv("y.csv")
    with pytest.raises(ValueError, match="another order"):
        load_files("x.csv", ["y.csv"])


def test_multiindex_must_be_in_the_same_order():
    index = pd.MultiIndex.from_product([["p", "q"], NAMES[:6]])
    WIDE.set_axis(index).to_parquet("x.parquet")
    labels = pd.DataFrame({"y": Y}, index)
    labels.to_parquet("y.parquet")
    assert load_labels("x.parquet", "y.parquet") == mask_noise(Y)
    labels.take(ORDER).to_parquet("y.parquet")
    with pytest.raises(ValueError, match="another order"):
        load_files("x.parquet", ["y.parquet"])


def test_shuffled_row_numbers_are_rejected_if_vectors_have_no_ids():
    np.save("x.npy", X)
    pd.DataFrame({"row": range(12), "y": Y}).take(ORDER).to_csv("y.csv", index=False)
    for id_column in (None, "row"):
        with pytest.raises(ValueError, match=r"row numbers out of order.*Sort the labels"):
            load_files("x.npy", ["y.csv"], id_column=id_column)


def test_consistent_indexes_are_paired_by_position():
    WIDE.assign(id=ORDER * 3).to_csv("x.csv", index=False)
    pd.Series(Y, name="y").to_csv("y.csv")  # a fresh index
    assert load_labels("x.csv", "y.csv") == mask_noise(Y)
    WIDE.set_axis(ORDER).to_parquet("x.parquet")
    pd.Series(Y, ORDER, name="y").to_csv("y.csv")  # the same shuffled index
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)
    pd.DataFrame({"row": range(12), "y": Y}).to_csv("y.csv", index=False)  # from --labels-out
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)
    WIDE.set_axis(ORDER * 3).to_parquet("x.parquet")  # a filtered table, and a fresh index
    pd.Series(Y, name="y").to_csv("y.csv")
    assert load_labels("x.parquet", "y.csv") == mask_noise(Y)
