"""Every stage of bench.gpu runs in emulation, so that errors in the script show without a GPU."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import gpu_clustval as cv
from bench.gpu import __main__ as gpu
from bench.gpu import cases as gpu_cases
from bench.gpu import stages as gpu_stages
from gpu_clustval._backends.cuda import costs as cuda_costs
from gpu_clustval._backends.cuda.self_test_cases import SELF_TESTS
from tests.emulation import find_emulation_error
from tests.emulation.fixtures import skip_outside_ci
from tests.support import make_blobs

# A sitecustomize module that hides the packages that GPU machines usually lack.
WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder

ABSENT = {"polars", "zarr", "dask", "distributed", "anndata", "duckdb"}

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ABSENT else super().find_spec(name, path, target)

    @staticmethod
    def find_distributions(*arguments):
        return (d for d in PathFinder.find_distributions(*arguments) if d.name not in ABSENT)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    skip_outside_ci(find_emulation_error())
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CI", raising=False)

    def run(*arguments):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
        code = gpu.main([*arguments, "--rehearse", "--out", str(tmp_path)])
        return code, json.loads((tmp_path / "emulation.json").read_text())

    return run


def get_stage_results(rehearse, stage, directory):
    code, record = rehearse(stage)
    assert code == 0, (directory / record["stages"][stage]["log"]).read_text()[-5000:]
    assert "EMULATION" in record["notice"] and "not a GPU" in record["device"]
    return record["stages"][stage]["results"]


@pytest.mark.parametrize("stage", ["wgmma", "blobs", "tensors", "sanitizer", "tests", "timings"])
def test_a_stage_runs_alone(rehearse, tmp_path, stage):
    if stage == "tensors":
        pytest.importorskip("torch")
    assert all(result["passed"] for result in get_stage_results(rehearse, stage, tmp_path).values())


def test_quick_stage_checks_every_kernel_and_profiles_every_target(rehearse, tmp_path):
    results = get_stage_results(rehearse, "quick", tmp_path)
    assert {work.split()[0] for work in results} == {*SELF_TESTS, "an"}
    timed = [result for result in results.values() if "h100_target_seconds" in result]
    assert {result["h100_target_seconds"] for result in timed} == {
        0.15,
        1.2,
        0.04,
        0.4,
        0.5,
        1.5,
        2,
        4,
    }
    for result in timed:
        assert 0 < result["profile"]["kernel_seconds"] < result["profile"]["wall_seconds"]
    assert not any("meets_h100_target" in result for result in results.values())


def test_every_cost_constant_is_measured(rehearse, tmp_path):
    constants = {name for name in vars(cuda_costs) if "STEPS" in name}
    assert set(get_stage_results(rehearse, "costs", tmp_path)) == constants


def test_stage_timeout_keeps_results_and_kills_processes(rehearse, tmp_path, monkeypatch):
    script = (
        "import json, subprocess, sys;"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']);"
        "print('RESULT', json.dumps({'work': 'first', 'child': child.pid}));"
        "print('last words', file=sys.stderr); child.wait()"
    )
    monkeypatch.setattr(gpu, "build_stage_command", lambda *_: [sys.executable, "-c", script])
    code, record = rehearse("costs", "--seconds", "3")
    stage = record["stages"]["costs"]
    assert code == 1 and stage["outcome"].startswith("stopped after")
    assert "last words" in (tmp_path / stage["log"]).read_text()
    child = stage["results"]["first"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"

    monkeypatch.setattr(gpu, "build_stage_command", lambda *_: [sys.executable, "-c", "exit(3)"])
    stages = rehearse("quick")[1]["stages"]
    assert stages["costs"] == stage and stages["quick"]["outcome"] == "exited with 3"


def test_the_sanitizer_runs_each_tool_and_a_finding_fails_it(device, monkeypatch):
    commands = []

    def run(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, int("racecheck" in command))

    monkeypatch.setattr(gpu_stages.shutil, "which", lambda name, **_: name)
    monkeypatch.setattr(gpu_stages, "_compile_timed", lambda kernel: 0)
    monkeypatch.setattr(gpu_stages.subprocess, "run", run)
    passed = {result["work"]: result["passed"] for result in gpu_stages.run_sanitizer(False)}
    assert passed == {"memcheck": True, "racecheck": False, "synccheck": True, "initcheck": True}
    assert all(command[-1] == "sanitized" for command in commands)


def test_incorrect_result_fails_its_case(device, monkeypatch):
    original = cv.silhouette_samples
    monkeypatch.setattr(cv, "silhouette_samples", lambda *a, **k: original(*a, **k) + 1e-4)
    results = gpu_cases.measure_case(next(gpu_cases.list_blob_cases(True)), {}, 0)
    assert [result["passed"] for result in results if "passed" in result] == [True, False]
    gpu_cases._make_blobs.cache_clear()


def test_the_torch_peer_computes_the_silhouette():
    pytest.importorskip("torch")
    X, labels = make_blobs()
    assert gpu_cases.compute_torch_silhouette(X, labels) == pytest.approx(
        cv.silhouette_score(X, labels)
    )
