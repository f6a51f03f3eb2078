"""Input past a limit is rejected, and input below it is read, under caps on memory and CPU time."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import gpu_clustval as cv
from gpu_clustval._files import limits, load_files

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.usefixtures("in_tmp_path")

MEMORY_CAP_BYTES, CPU_CAP_SECONDS = 3 << 30, 60


def run_capped(*arguments):
    """Return the command's JSON output. The system kills it at either cap."""
    launcher = (
        "import resource, sys\n"
        f"resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP_BYTES},) * 2)\n"
        f"resource.setrlimit(resource.RLIMIT_CPU, ({CPU_CAP_SECONDS},) * 2)\n"
        "from gpu_clustval._cli.main import main\n"
        "sys.exit(main())"
    )
    environment = {"PYTHONPATH": str(Path(cv.__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", launcher, *arguments, "--backend", "numpy", "--json"],
        env=os.environ | environment,
        capture_output=True,
        check=False,
    )
    assert process.returncode in (0, 1), process.stderr
    return json.loads(process.stdout)


def write_repeated(name, line, prefix=b""):
    """Write 1 GiB of `line`, as about 1 MB of concatenated gzip members."""
    member = gzip.compress(line * ((1 << 20) // len(line)))
    Path(name).write_bytes(gzip.compress(prefix) + member * 1024)


def write_stray_cell(name):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append([0.5, 1.5])
    workbook.active["ZZ1048576"] = 1
    workbook.save(name)


def write_expanding_workbook(name):
    pytest.importorskip("openpyxl").Workbook().save(name)
    with zipfile.ZipFile(name, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * (130 << 20))


def write_oversized_file(name):
    Path(name).write_text("0.5,1.5\n" * 100_000)
    os.truncate(name, 2 * MEMORY_CAP_BYTES)  # a sparse file, which takes no disk space


def write_hdf5_cycle(name):
    with pytest.importorskip("h5py").File(name, "w") as file:
        file["group/parent"] = file["/"]


def make_writer(text):
    return lambda name: Path(name).write_text(text)


SPARSE_RECORD = '{"v": {"type": 0, "size": 2000000000, "indices": [1], "values": [1.0]}}\n'
RATIO, LINE = "compression ratio exceeds the limit of 150", "exceeds the limit of 8 MiB"
COLUMNS, DEPTH = "exceeds the limit of 200,000", "depth exceeds the limit of 32"
PAST_A_LIMIT = {
    "regular.csv.gz": (lambda name: write_repeated(name, b"1.5,2.5\n"), RATIO),
    "irregular.csv.gz": (lambda name: write_repeated(name, b"1.5,2.5\n", b"1,2 # note\n"), RATIO),
    "x.jsonl.gz": (lambda name: write_repeated(name, b"[1, 2]\n"), RATIO),
    "one_line.csv.gz": (lambda name: write_repeated(name, b"1,"), LINE),
    "first_line.csv": (make_writer("1.5," * 3_000_000), LINE),
    "last_line.csv": (make_writer("1.5,2.5\n" * 100_000 + "2.5," + "0" * 12_000_000), LINE),
    "columns.csv": (make_writer(("1," * 1_000_000 + "1\n") * 5), COLUMNS),
    "keys.jsonl": (make_writer("".join(f'{{"k{i}": 1}}\n' for i in range(200_001))), COLUMNS),
    "oversized.csv": (write_oversized_file, "exceeds the limit of .*, the free memory"),
    "stray_cell.xlsx": (write_stray_cell, "exceeds the limit of 50,000,000 cells"),
    "expanding.xlsx": (write_expanding_workbook, RATIO),
    "sparse.jsonl": (make_writer(SPARSE_RECORD * 3), "exceeds the limit of 16,777,216"),
    "nested.jsonl": (make_writer("[" * 500_000 + "]" * 500_000), DEPTH),
    "cycle.h5": (write_hdf5_cycle, DEPTH),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_error_names_the_file_and_the_limit(name):
    write, message = PAST_A_LIMIT[name]
    write(name)
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        raise ValueError(run_capped("select-k", name)["error"])


ALIASES = "exclude: [&a0 [name], " + ", ".join(
    f"&a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)
)
MERGES = "thresholds: [&a0 {k: 1}, " + ", ".join(
    f"&a{level + 1} {{<<: [{', '.join([f'*a{level}'] * 9)}]}}" for level in range(12)
)
CONFIGS = {
    "aliases": (ALIASES + "]", "limit of 1 MiB"),
    "merge keys": (MERGES + "]", "limit of 1 MiB"),
    "size": ("exclude: [" + "name, " * 1_000_000 + "]", "limit of 1 MiB"),
    "circular alias": ("exclude: &a [*a]", DEPTH),
    "depth 40": ("exclude: " + "[" * 40 + "]" * 40, DEPTH),
    "depth 100,000": ("exclude: " + "[" * 100_000 + "]" * 100_000, DEPTH),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_config_past_a_limit_is_rejected(case):
    pytest.importorskip("yaml")
    text, message = CONFIGS[case]
    Path("c.yaml").write_text(text)
    error = run_capped("select-k", "x.npy", "--config", "c.yaml")["error"]
    assert error.startswith("c.yaml: ") and message in error


def test_long_sparse_vectors_stay_sparse():
    """As a dense matrix, these rows would take 8 GB."""
    n_rows, n_features = 4000, 1 << 18
    rng, labels = np.random.default_rng(0), np.arange(n_rows) % 2
    indices = np.c_[labels, rng.integers(2, n_features, n_rows)]
    values = rng.random((n_rows, 2)) + 1
    with Path("x.jsonl").open("w") as file:
        for row_indices, row_values in zip(indices.tolist(), values.tolist(), strict=True):
            vector = {"type": 0, "size": n_features, "indices": row_indices, "values": row_values}
            print(json.dumps({"v": vector, "y": row_indices[0]}), file=file)
    expected = sparse.csr_array(
        (values.ravel(), indices.ravel(), np.arange(n_rows + 1) * 2), (n_rows, n_features)
    )
    rows = load_files("x.jsonl", labels_columns=["y"]).rows
    assert rows.sparse and (rows.read(0, n_rows) != expected).nnz == 0
    result = run_capped("compare", "x.jsonl", "--labels-column", "y", "--index", "silhouette")
    assert "error" not in result


@pytest.mark.parametrize(
    "cell",
    ["1" * 500_000 + "x", "(1,[" * 200_000, "1 " * 90_000 + "x#"],
    ids=["digits", "brackets", "spaces"],
)
def test_long_cell_below_the_limit_is_parsed_in_linear_time(cell):
    Path("x.csv").write_text(f"{cell}\n" * 3)
    assert run_capped("select-k", "x.csv")["error"].startswith("x.csv: ")


def test_brackets_in_json_strings_are_not_nesting():
    Path("x.jsonl").write_text(json.dumps({"v": [1, 2], "id": '\\"' + "[{" * 50}))
    assert load_files("x.jsonl").rows.shape == (1, 2)


@pytest.mark.parametrize("name", ["x.npz", "sparse.npz", "x.feather", "y.parquet"])
def test_compressed_binary_data_is_limited_by_free_memory(name, monkeypatch):
    import pandas as pd

    zeros = np.zeros((200_000, 2))
    np.savez_compressed("x.npz", zeros)
    sparse.save_npz("sparse.npz", sparse.csr_array(zeros + 1))
    pd.DataFrame(zeros, columns=["a", "b"]).to_feather("x.feather", compression="zstd")
    pd.DataFrame(zeros, columns=["a", "y"]).to_parquet("y.parquet")
    for module in (limits, sys.modules["gpu_clustval._files.formats.columnar"]):
        monkeypatch.setattr(module, "get_free_host_memory", lambda: 1_000_000)
    with pytest.raises(cv.JobTooLargeError, match=f"^{name}: .*limit of 1 MB, the free memory"):
        load_files(name, labels_columns=["y"] if name == "y.parquet" else [])


def test_circular_list_in_a_torch_file_is_rejected(torch):
    content = [torch.ones(3, 2)]
    content.append(content)
    torch.save(content, "x.pt")
    with pytest.raises(ValueError, match=rf"^x\.pt: .*{DEPTH}"):
        load_files("x.pt")
