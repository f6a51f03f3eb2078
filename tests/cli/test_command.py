"""The command, from files to exit codes."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.support import make_blobs
from tests.workflows.evaluate.test_reports import reject_constant

X, LABELS = make_blobs(400, 4, 4, spread=12, seed=3)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Create input files, and return a function that returns (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    for name, array in {
        "x": X,
        "y": LABELS,
        "merged": LABELS // 2,
        "moved": X + 0.4,
        "far": X + 9,
    }.items():
        np.save(name, array)

    def run_command(line, *extra_arguments):
        code = main([*line.split(), *extra_arguments])
        out, err = capsys.readouterr()
        return (
            code,
            json.loads(out, parse_constant=reject_constant) if "--json" in line else out,
            err,
        )

    return run_command


def test_score(run, backend_name):
    code, result, err = run(f"score x.npy --metric cosine y.npy --backend {backend_name} --json")
    assert (code, err, result["backend"]) == (0, "", backend_name)
    assert result["scores"] == pytest.approx(cv.evaluate(X, LABELS, metric="cosine").scores)


def test_ambiguous_column_is_resolved_by_flag_or_config_key(run):
    pd.DataFrame(X).add_prefix("f").assign(Target=LABELS).to_csv("x.csv", index=False)
    code, _, err = run("select-k x.csv --k 2-5")
    assert code == 1 and "--exclude Target" in err
    Path("c.yaml").write_text("exclude: [Target]\nrandom_state: 0")
    expected = run("select-k x.npy --k 2-5 --random-state 0 --json")[1]["best_k"]
    assert run("select-k x.csv --k 2-5 --config c.yaml --json")[1]["best_k"] == expected
    scores = run("score x.csv y.npy --exclude target --json")[1]["scores"]
    assert scores == pytest.approx(cv.evaluate(X, LABELS).scores)


@pytest.fixture
def twelve_shards(run):
    Path("parts").mkdir()
    table = pd.DataFrame(X).add_prefix("f").assign(id=range(400), cluster=LABELS)
    for number in range(12):
        table[34 * number : 34 * number + 34].to_parquet(f"parts/part-{number}.parquet")
    np.save("as_pandas.npy", pd.read_parquet("parts")["cluster"])


def test_positional_output_requires_shard_order(run, twelve_shards):
    line = "score parts --labels-column cluster"
    assert run(line)[0] == run(f"{line} --id-column id --samples s.csv")[0] == 0
    for extra_arguments in ("--samples s.csv", "--id-column id --samples s.npy"):
        code, _, err = run(f"{line} {extra_arguments}")
        assert code == 1 and "--shard-order" in err
    for vectors in ("parts", "parts/*.parquet"):
        code, _, err = run(f"score {vectors} y.npy --samples parts/s.parquet")
        assert code == 2 and "would be read as a shard" in err


def test_workers_read_the_same_columns_in_the_same_order(run, twelve_shards):
    distributed = pytest.importorskip("distributed")

    local = {"n_workers": 1, "processes": False, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(protocol="tcp", **local) as cluster:
        line = "score parts as_pandas.npy --exclude cluster --shard-order text --json"
        result = run(line, "--scheduler", cluster.scheduler_address)[1]
    assert result["scores"] == pytest.approx(cv.evaluate(X, LABELS).scores)


def test_indices_truth_noise_and_estimate(run):
    result = run(
        "score x.npy y.npy --index dunn DBCV --index ami --truth merged.npy --noise 3 --json"
    )[1]
    assert list(result["scores"]) == ["dunn", "dbcv", "adjusted_mutual_info"]
    assert (
        result["scores"]["dunn"] == cv.dunn_score(X, LABELS, noise=3) and result["n_noise"] == 100
    )
    result = run("score x.npy y.npy --estimate --tolerance 0.1 --random-state 0 --json")[1]
    assert result["scores"]["silhouette"] == pytest.approx(cv.silhouette_score(X, LABELS), abs=0.1)
    assert "silhouette" in result["clusters"][0]


def test_columns_of_a_table_and_per_row_output(run):
    names = np.array(["=1+1", "<b>", "@x", "-1"])[LABELS]
    frame = pd.DataFrame(X, columns=list("abcd")).assign(
        Group=names, Truth=LABELS, doc=[f"+d{i}" for i in range(400)]
    )
    frame.to_csv("table.csv", sep=";", decimal=",", index=False)
    line = "score table.csv --labels-column group --truth Truth --id-column doc"
    line += " --html page.html --json --samples"
    for name in ("out.csv", "out.parquet"):
        code, result, _ = run(line, name)
        assert (code, result["scores"]["adjusted_rand"]) == (0, 1)
    expected = cv.silhouette(X, names)
    written = pd.read_parquet("out.parquet")
    assert (
        written["cluster"].tolist() == names.tolist()
        and written["neighbor"].tolist() == expected.neighbor.tolist()
    )
    with open("out.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["cluster"] for row in rows} == {"'=1+1", "<b>", "'@x", "-1"} and rows[0][
        "id"
    ] == "'+d0"
    np.testing.assert_allclose(
        [float(row["silhouette"]) for row in rows], expected.samples, atol=1e-12
    )
    assert "&lt;b&gt;" in Path("page.html").read_text(encoding="utf-8")


def test_samples_keep_each_kind_of_noise(run):
    labels = np.load("y.npy")
    labels[:4] = -1, -2, -2, -1
    np.save("noisy.npy", labels)
    assert run("score x.npy noisy.npy --samples out.csv")[0] == 0
    assert pd.read_csv("out.csv")["cluster"].tolist() == labels.tolist()


@pytest.mark.parametrize(
    "line",
    [
        "table.csv gold.csv --labels-column found --truth gold.v2",
        "table.csv --labels-column found --truth gold.csv",
        "x.npy both.csv --truth GOLD --labels-column found",
    ],
)
def test_truth_column_is_not_used_as_labels(run, line):
    pd.DataFrame(X, columns=list("abcd")).assign(found=LABELS).to_csv("table.csv", index=False)
    pd.DataFrame({"gold.v2": LABELS // 2}).to_csv("gold.csv", index=False)
    pd.DataFrame({"gold": LABELS // 2, "found": LABELS}).to_csv("both.csv", index=False)
    result = run(f"score {line} --index homogeneity --json")[1]
    assert (result["n_clusters"], result["scores"]["homogeneity"]) == (4, 1)


def test_requirements(run):
    assert run("score x.npy y.npy --require silhouette>=0.2 --require noise_share<0.1")[0] == 0
    code, result, err = run("score x.npy y.npy --json --require dunn>99")
    assert (code, result["requirements"][0]["met"]) == (3, False) and "failed: dunn>99" in err


def test_an_infinite_score_is_valid_json(run):
    np.save("points", LABELS * 1.5)
    assert run("score points.npy y.npy --json")[1]["scores"]["calinski_harabasz"] == "Infinity"


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("score missing.npy y.npy", 1, "missing.npy"),
        ("score x.npy", 2, "--labels-column"),
        ("score y.npy x.npy", 1, "x.npy"),
        ("score x.npy y.npy --metric cosin", 1, "did you mean 'cosine'"),
        ("score x.npy merged.npy --noise 0", 1, "--no-noise"),
        ("score x.npy y.npy --require silhouette", 2, "not a comparison"),
        ("score x.npy y.npy --index ari", 1, "--truth"),
        ("score x.npy y.npy --samples y.npy", 2, "would lose data"),
        ("score [xy].npy merged.npy --samples y.npy", 2, "would lose data"),
        ("score x.npy y.npy --html nowhere/page.html", 1, "that exists"),
        ("score x.npy y.npy --wat", 2, "--wat"),
        ("select-k x.npy --k ten", 1, "2-10"),
        ("monitor typo.db x.npy", 1, "--init"),
        ("monitor y.npy x.npy", 1, "not a drift baseline"),
    ],
)
def test_an_error_is_one_line(run, line, code, message):
    result, out, err = run(line)
    assert (result, out, err.count("\n")) == (code, "", 1) and message in err
    assert message in run(f"{line} --json")[1]["error"]


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert "pip install" in run("select-k x.npy --config any.yaml")[2]


def test_compare(run):
    assert run("compare x.npy y.npy merged.npy --json")[1]["best"]["silhouette"] == "y"
    assert "ari_with_best" in run("compare x.npy y.npy merged.npy")[1]


CONFIG = """
primary_index: davies_bouldin
k_range: [2, 6]
Scale: Standard
method: consensus
consensus_indices: [silhouette, dunn]
n_init: "2"
max_iter: 1e2
random_state: 0
sample_size: 1000
baseline_score: 0.0001
thresholds: {warning: 1.1, critical: 1.0e+9}
"""


def test_select_k_with_a_config_that_flags_override(run):
    Path("c.yaml").write_text(CONFIG)
    result = run("select-k x.npy --config c.yaml --labels-out best.npy --json")[1]
    assert ([row["k"] for row in result["table"]], list(result["votes"])) == (
        [2, 3, 4, 5, 6],
        ["davies_bouldin", "silhouette", "dunn"],
    )
    assert cv.adjusted_rand_score(np.load("best.npy"), LABELS) == 1
    result = run("select-k x.npy --config c.yaml --k 3,4,9 --method elbow --json")[1]
    assert ([row["k"] for row in result["table"]], result["method"]) == ([3, 4, 9], "elbow")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_inti: 3", "did you mean 'n_init'"),
        ("restarts: 3", "did you mean 'n_init'"),
        ("thresholds: {critcal: 2}", "did you mean 'critical'"),
        ("a: [", "not valid YAML"),
        ("- 1", "keys and values"),
        ("n_init: many", "n_init='many'"),
        ("metric: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_bad_configs(run, text, message):
    Path("c.yaml").write_text(text)
    code, _, err = run("select-k x.npy --config c.yaml")
    assert code == 1 and message in err


def test_monitor_has_an_exit_code_for_each_status(run):
    Path("c.yaml").write_text(CONFIG)
    assert run("monitor m.db x.npy y.npy --init --scale standard")[0] == 0
    assert run("monitor m.db x.npy y.npy --init")[0] == 2
    lines = [
        "x.npy",
        "moved.npy y.npy",
        "far.npy --json",
        "x.npy --config c.yaml",
        "x.npy --config c.yaml --warning 1e8",
        "x.npy",
    ]
    assert [run(f"monitor m.db {line}")[0] for line in lines] == [0, 4, 5, 4, 0, 0]
    assert len(cv.DriftMonitor.load("m.db").history) == 6


def test_doctor(run, backend_name, request):
    code, result, _ = run("doctor --rows 96 --json")
    assert code == 0 and result["healthy"]
    assert bool(result["checks"]) == (result["backend"] == "cupy")
    assert backend_name in ("numpy", result["backend"])


def test_doctor_detects_incorrect_kernel(run, device, monkeypatch):
    from gpu_clustval._backends.cuda.backend import CudaBackend

    original = CudaBackend.compute_centroid_distances
    monkeypatch.setattr(CudaBackend, "compute_centroid_distances", lambda *a: original(*a) * 1.001)
    code, out, _ = run("doctor --rows 96")
    assert code == 1 and "DISAGREES" in out


@pytest.mark.skipif(sys.platform == "win32", reason="a child process cannot be sent Ctrl-C alone")
def test_ctrl_c(run):
    np.save("many", np.random.default_rng(0).normal(size=(400_000, 20)).astype(np.float32))
    np.save("halves", np.arange(400_000) % 2)
    code = (
        "import signal, sys; from gpu_clustval._cli.main import main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.stderr.isatty = lambda: True; "
        "sys.exit(main('score many.npy halves.npy --backend numpy'.split()))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as process:
        process.stderr.read(1)  # the bar has appeared
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 130 and "interrupted" in err and "Traceback" not in err
