"""The benchmarks' shared command line, targets and tables."""

import math
import sys

import pytest

from bench.harness import Targets, run_package
from bench.speed.manual import format_tables

MODULES = {
    "__init__": '"""Sample benchmarks."""',
    "helper": "import missing_library",
    "optional": '"""Needs a peer."""\nimport missing_library\nBENCHMARKS = {}',
    "custom": "def run_subcommand(arguments):\n    return len(arguments)",
    "rates": '''"""Rates, in % of runs."""
BENCHMARKS = {
    "high": lambda targets: targets.record("high rate", 99, "%", minimum=90),
    "low": lambda targets: targets.record("low rate", 10, "%", minimum=90),
}''',
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "sample").mkdir()
    for name, source in MODULES.items():
        (tmp_path / "sample" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "sample"
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]


def test_help_lists_subcommands_without_importing_them(package, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_package(package, [])
    output = capsys.readouterr().out
    assert "Needs a peer." in output and "Rates, in % of runs." in output
    assert "helper" not in output


def test_pattern_selects_benchmarks_and_a_miss_sets_the_exit_code(package, capsys):
    assert run_package(package, ["rates", "high"]) == 0
    assert "low rate" not in capsys.readouterr().out
    assert run_package(package, ["rates"]) == 1
    assert "| low rate | 10% | at least 90% | NO |" in capsys.readouterr().out
    assert run_package(package, ["custom", "--a", "--b"]) == 2
    with pytest.raises(SystemExit, match="2"):
        run_package(package, ["rates", "typo"])


@pytest.mark.parametrize("result", [1.01, math.nan])
def test_speedup_with_a_wrong_result_is_an_error(result):
    with pytest.raises(AssertionError, match="the score"):
        Targets().record_speedup("the score", lambda: result, lambda: 1.0, minimum=1)


def test_manual_tables_have_no_targets():
    targets = Targets()
    targets.record_times("score; peer", 0.504, 121.0, minimum=77)
    targets.record("import", 74.2, " ms", maximum=77)
    targets.record("check over score", 1.94, "x", maximum=77)
    tables = format_tables(targets.measurements).split("\n\n")
    assert [table.splitlines()[-1] for table in tables] == [
        "| import | 74 ms |",
        "| score; peer | 0.5 s | 120 s | 240x |",
        "| check over score | 1.9x |",
    ]
