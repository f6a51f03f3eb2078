"""The advice of `gpu-clustval score`."""

import json

import numpy as np
import pandas as pd
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.workflows.evaluate.cases import plant_cut_and_join


def test_command_gives_the_same_advice_and_cluster_stability(tmp_path, capsys):
    X, labels = plant_cut_and_join(n=480)
    files = [str(tmp_path / name) for name in ("x.npy", "y.npy")]
    np.save(files[0], X)
    np.save(files[1], labels)
    flags = ["--scale", "standard", "--pca", "5", "--stability", "--random-state", "0", "--json"]
    assert main(["score", *files, *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = cv.evaluate(X, labels, scale="standard", pca=5)
    assert result["verdict"] == expected.verdict and result["split_candidates"]
    assert result["scores"] == pytest.approx(expected.scores)
    stability = {row["cluster"]: row["stability"] for row in result["clusters"]}
    assert stability[1] < 0.6 < min(stability[3], stability[4], stability[5])


def test_refined_labels_are_written_with_their_ids(tmp_path, capsys):
    X, labels = plant_cut_and_join(n=480)
    table = pd.DataFrame(X).add_prefix("x").assign(name=[f"doc{i}" for i in range(480)], y=labels)
    table.to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--labels-column", "y", "--id-column", "name", "--index", "inertia", "--json"]
    flags += ["--n-exemplars", "1", "--refined-labels", str(tmp_path / "refined.csv")]
    assert main(["score", str(tmp_path / "rows.csv"), *flags]) == 0
    assert len(json.loads(capsys.readouterr().out)["exemplars"]) == len(set(labels))
    refined = pd.read_csv(tmp_path / "refined.csv")
    assert refined["id"].tolist() == table["name"].tolist()
    assert (
        refined["cluster"].tolist()
        == cv.evaluate(X, labels).refine_labels().tolist()
        != list(labels)
    )
