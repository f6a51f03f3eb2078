"""`--encoding`, and the values of a config file."""

import json
from pathlib import Path

import pandas as pd
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.support import make_blobs

pytestmark = pytest.mark.usefixtures("in_tmp_path")

X, LABELS = make_blobs(120, 3, 3, spread=12, seed=3)
IDS = [f"Москва{index}" for index in range(120)]
TABLE = pd.DataFrame(X).add_prefix("x").assign(id=IDS, cluster=LABELS)


@pytest.mark.parametrize(
    "commands",
    [
        ["score x.csv --labels-column cluster --samples out.csv"],
        ["select-k x.csv --exclude cluster --k 2-3 --labels-out out.csv"],
        [
            "monitor m.monitor x.csv --labels-column cluster --init",
            "monitor m.monitor x.csv --labels-out out.csv",
        ],
    ],
)
def test_ids_are_decoded_by_the_flag_and_written_as_utf8(commands, capsys):
    TABLE.to_csv("x.csv", index=False, encoding="cp1251")
    for command in commands:
        assert main([*command.split(), "--id-column", "id"]) == 1
        assert "--encoding" in capsys.readouterr().err
        assert main([*command.split(), "--id-column", "id", "--encoding", "cp1251"]) == 0
    assert pd.read_csv("out.csv", encoding="utf-8")["id"].tolist() == IDS


def test_flag_applies_to_label_files_and_shards():
    Path("parts").mkdir()
    options = {"index": False, "encoding": "utf-16"}
    for index in range(2):
        TABLE.drop(columns="cluster")[60 * index :][:60].to_csv(f"parts/{index}.csv", **options)
    TABLE[["id", "cluster"]].to_csv("y.csv", **options)
    assert main(["compare", "parts", "y.csv", "--encoding", "UTF-16"]) == 0


@pytest.mark.parametrize("name", ["cyrillic-1", "base64", ""])
def test_unknown_encoding_is_a_usage_error(name, capsys):
    assert main(["score", "x.csv", "--encoding", name]) == 2
    assert f"Unknown encoding {name!r}" in capsys.readouterr().err


def test_python_error_names_the_python_remedy():
    TABLE.to_csv("x.csv", index=False, encoding="cp1251")
    with pytest.raises(ValueError, match=r"not utf-8 .*pandas\.read_csv\(path, encoding="):
        cv.silhouette_score("x.csv", "cluster")


def test_config_sets_the_encoding_and_has_no_base_60_or_octal_numbers(capsys):
    pytest.importorskip("yaml")
    TABLE.rename(columns={"cluster": "010"}).to_csv("x.csv", index=False, encoding="cp1251")
    Path("c.yaml").write_text(
        "encoding: 1251\nexclude: [010]\nk_range: 2:4\nn_init: &count 5\nrandom_state: *count"
    )
    assert main(["select-k", "x.csv", "--config", "c.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best_k"] == 3
