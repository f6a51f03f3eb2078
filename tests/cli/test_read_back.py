"""The command's per-row outputs are valid label files for the vectors that they came from."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from gpu_clustval._cli.main import main
from tests.support import make_blobs

pytestmark = pytest.mark.usefixtures("in_tmp_path")

X, LABELS = make_blobs(24, 3, 3, spread=20)
TABLE = pd.DataFrame(X, columns=list("abc"))
PATTERNS = [
    "@u{}",
    "={}",
    "-x{}",
    "'{}",
    " +{} ",
    'a "{}',
    '"{}"',
    "a,\t{}",
    "a\n{}",
    "# {}",
    "a #{}",
    "é{}",
]
IDS = {
    "special characters": [PATTERNS[row % 12].format(row) for row in range(24)],
    "escaped": [f"@u{row}" for row in range(24)],
    "padded": [f"{row:03}" for row in range(24)],
    "bytes": [f"b{row}".encode() for row in range(24)],
    "dates": pd.date_range("2024-01-01", periods=24),
    "integers": np.arange(24)[::-1] - 2**62,
}


def run_score(arguments, capsys):
    capsys.readouterr()
    assert main(f"score {arguments} --json".split()) == 0, capsys.readouterr()
    return json.loads(capsys.readouterr().out)["scores"]["silhouette"]


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_labels_out_is_joined_by_id_to_reordered_vectors(ids, suffix, capsys):
    table = TABLE.assign(user=IDS[ids])
    table.to_parquet("x.parquet")
    assert main(f"select-k x.parquet --k 3 --id-column user --labels-out y.{suffix}".split()) == 0
    table.sample(frac=1, random_state=0).to_parquet("x.parquet", index=False)
    score = run_score(f"x.parquet y.{suffix} --id-column user", capsys)
    assert score == pytest.approx(metrics.silhouette_score(X, LABELS))


@pytest.mark.parametrize("index", [IDS["escaped"], np.arange(24)[::-1]])
@pytest.mark.parametrize("output", ["y.csv", "y.parquet", "y.npy"])
def test_labels_out_without_ids_is_paired_by_position(index, output, capsys):
    TABLE.set_axis(index).to_csv("x.csv")
    assert main(f"select-k x.csv --k 3 --labels-out {output}".split()) == 0
    assert run_score(f"x.csv {output}", capsys) == pytest.approx(
        metrics.silhouette_score(X, LABELS)
    )


@pytest.mark.parametrize("output", ["y.csv", "y.parquet", "y.npy"])
def test_text_labels_read_back(output, capsys):
    TABLE.assign(y=np.array(["=a", "b # c", "# d"])[LABELS]).to_parquet("x.parquet")
    assert main(["monitor", "m", "x.parquet", "--init", "--labels-column", "y"]) == 0
    assert main(["monitor", "m", "x.parquet", "--labels-out", output]) == 0
    score = run_score(f"x.parquet {output} --exclude y", capsys)
    assert score == pytest.approx(metrics.silhouette_score(X, LABELS))


def test_samples_read_back_with_their_noise(capsys):
    labels = np.array(["a", "b", "-1.0"])[LABELS]
    TABLE.assign(y=labels, id=IDS["escaped"]).to_parquet("x.parquet")
    expected = run_score("x.parquet --labels-column y --id-column id --samples y.csv", capsys)
    assert run_score("x.parquet y.csv --exclude y", capsys) == expected
