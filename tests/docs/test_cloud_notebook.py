"""The cloud notebook runs from top to bottom, but for the cell that calls pip."""

import json
import os
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOK = json.loads((ROOT / "examples" / "cloud_gpu.ipynb").read_text(encoding="utf-8"))
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_cells(changes):
        code = "\n".join(cell for cell in CELLS if '"pip"' not in cell)
        for old, new in ({'SOURCE = ".."': f"SOURCE = {str(ROOT)!r}"} | changes).items():
            assert old in code
            code = code.replace(old, new)
        exec(compile(code, "cloud_gpu.ipynb", "exec"), names := {})
        return names

    return run_cells


def test_without_a_gpu(run, capsys):
    report = run({'shutil.which("nvidia-smi")': "False"})["report"]
    assert {row["cluster"] for row in report.to_dict()["clusters"] if row["silhouette"] < 0.1} == {
        0,
        100,
    }
    assert "nothing to record" in capsys.readouterr().out


def test_on_an_emulated_gpu(run, device, tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '| Driver Version: 550.54.15    CUDA Version: 12.4 |'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    names = run(
        {
            "(1_000_000, 100)": "(200, 4)",
            '"bench.gpu",': '"bench.gpu.__main__", "costs", "--rehearse",',
            'importlib.util.find_spec("cupy")': "False",
        }
    )
    assert names["report"].backend == "cupy" and "cupy-cuda12x>=14" in names["packages"]
    assert "emulation.json" in zipfile.ZipFile("gpu_record.zip").namelist()


def test_source_directory_must_be_a_checkout(run):
    with pytest.raises(ValueError, match="set SOURCE"):
        run({'SOURCE = ".."': 'SOURCE = "."'})
