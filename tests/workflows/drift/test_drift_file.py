"""A monitor's file: its formats, concurrent writers, interruptions and corruption."""

import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._workflows.drift.storage import database as drift_file
from tests.files.test_writer import limit_file_size
from tests.workflows.drift.test_drift import make_sampler

VERSION_1 = Path(__file__).parents[2] / "fixtures" / "monitor_v1.sqlite"
ROWS, LABELS = np.tile([[0, 1], [0, -1], [10, 1], [10, -1]], (50, 1)), np.tile(list("aabb"), 50)


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def saved(request, tmp_path):
    """The same monitor, with two checks, in each format."""
    path = tmp_path / "drift #1?.db"
    if request.param == 1:
        shutil.copyfile(VERSION_1, path)
    else:
        cv.DriftMonitor.load(VERSION_1).save(path)
    return path


def run_sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement, values).fetchall()


def read_contents(path):
    stored = drift_file.read_monitor(path)
    entries = drift_file._collect_entries(stored).items()
    return {name: np.asarray(value).tolist() for name, value in entries}, stored.checks


def make_other_monitor():
    return cv.DriftMonitor([0, 1, 5, 6], [0, 0, 1, 1])


def test_save_round_trips_and_keeps_other_writers_checks(tmp_path):
    draw, path = make_sampler(), tmp_path / "monitor.db"
    monitor = cv.DriftMonitor(
        *draw(),
        metric="minkowski",
        p=np.inf,
        noise=3,
        thresholds=cv.Thresholds(warning=1.2),
        baseline_score=0.9,
    )
    monitor.check(*draw())
    monitor.save(path)
    first, second = cv.DriftMonitor.load(path), cv.DriftMonitor.load(path)
    assert (first.history, first.thresholds) == (monitor.history, monitor.thresholds)
    X, labels = draw()
    assert (
        first.check(X, labels).ratio
        == second.check(X, labels).ratio
        == monitor.check(X, labels).ratio
    )
    first.save(path)
    second.save(path)
    assert len(cv.DriftMonitor.load(path).history) == 3
    assert [file.name for file in tmp_path.iterdir()] == ["monitor.db"]
    with pytest.raises(ValueError, match="another metric"):
        cv.DriftMonitor.load(path, metric="cosine")


def test_format_1_file_loads_completely():
    monitor = cv.DriftMonitor.load(VERSION_1)
    assert [check.status for check in monitor.history] == ["ok", "critical"]
    assert monitor.thresholds == cv.Thresholds(warning=1.25)
    X, labels = np.tile([[0, 1], [0, -1], [10, 1], [10, -1]], (50, 1)), np.tile(list("aabb"), 50)
    assert monitor.check(X, labels).ratio == monitor.check(X).ratio == pytest.approx(1)
    assert "vanished: b" in " ".join(monitor.check(X[labels == "a"]).reasons)


def test_format_1_is_migrated_by_saving_and_not_by_reading(tmp_path):
    path = Path(shutil.copyfile(VERSION_1, tmp_path / "old"))
    monitor = cv.DriftMonitor.load(path)
    assert path.read_bytes() == VERSION_1.read_bytes()
    monitor.save(path)
    assert run_sql(path, "PRAGMA user_version") == [(2,)]
    assert read_contents(path) == read_contents(VERSION_1)
    assert cv.DriftMonitor.load(path).check(ROWS, LABELS).status == "ok"


def test_format_2_file_loads_completely():
    assert read_contents(VERSION_1.with_name("monitor_v2.sqlite")) == read_contents(VERSION_1)


def test_checksum_matches_the_documented_algorithm():
    path = VERSION_1.with_name("monitor_v2.sqlite")
    rows = sorted(run_sql(path, "SELECT * FROM entries")) + run_sql(path, "SELECT * FROM checks")
    cells = [cell.encode() if isinstance(cell, str) else cell for row in rows for cell in row]
    digest = hashlib.sha256(b"".join(len(cell).to_bytes(8, "little") + cell for cell in cells))
    assert run_sql(path, "SELECT * FROM checksum") == [(digest.hexdigest(),)]


def test_unknown_entries_are_kept_and_unknown_settings_rejected(tmp_path):
    path, copy, stored = tmp_path / "later", tmp_path / "copy", drift_file.read_monitor(VERSION_1)
    extras = {"columns": ["x", "é"], "labelled/quantiles": np.eye(2, dtype=np.float32)}
    checks = [{**check, "far_rows": 3} for check in stored.checks]
    drift_file.write_monitor(path, stored._replace(entries=extras, checks=checks), overwrite=False)
    before, monitor = read_contents(path), cv.DriftMonitor.load(path)
    monitor.save(path)
    monitor.save(copy)
    assert read_contents(path) == before and read_contents(copy)[0] == before[0]
    assert before[0]["labelled/quantiles"] == [[1, 0], [0, 1]]
    drift_file.write_monitor(path, stored._replace(settings={**stored.settings, "warp": 2}), False)
    with pytest.raises(ValueError, match=r"later has the setting 'warp'.*upgrade"):
        cv.DriftMonitor.load(path)
    run_sql(path, "PRAGMA user_version = 3")
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        cv.DriftMonitor.load(path)


def test_another_baseline_needs_overwrite(saved):
    before, first = saved.read_bytes(), cv.DriftMonitor.load(saved)
    with pytest.raises(FileExistsError, match=r"2 checks.*overwrite=True"):
        make_other_monitor().save(saved)
    assert saved.read_bytes() == before
    make_other_monitor().save(saved, overwrite=True)
    with pytest.raises(FileExistsError, match="during this check"):
        drift_file.append_checks(saved, first._id, [first.check(ROWS).to_dict()])
    assert cv.DriftMonitor.load(saved).history == []


def test_any_other_file_needs_overwrite_unless_it_is_empty(tmp_path):
    path = tmp_path / "notes"
    path.write_text("a year of notes" * 99)
    with pytest.raises(FileExistsError, match=r"not a drift baseline.*overwrite=True"):
        make_other_monitor().save(path)
    assert path.read_text() == "a year of notes" * 99
    make_other_monitor().save(path, overwrite=True)
    assert cv.DriftMonitor.load(path).history == []
    path.write_bytes(b"")
    make_other_monitor().save(path)
    assert cv.DriftMonitor.load(path).history == []


def test_concurrent_writers_lose_no_check(saved):
    def add(_):
        monitor = cv.DriftMonitor.load(saved)
        monitor.check(ROWS)
        monitor.save(saved)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(8)))
    assert len(cv.DriftMonitor.load(saved).history) == 10


def test_full_disk_loses_nothing(saved):
    before, large = read_contents(saved), cv.DriftMonitor(*make_sampler(d=900)(200))
    for path in (saved, saved.with_name("new")):
        with limit_file_size(60_000), pytest.raises(OSError, match="could not be written"):
            large.save(path, overwrite=True)
    assert read_contents(saved) == before and os.listdir(saved.parent) == [saved.name]


INTERRUPTED_WRITE_SCRIPT = """
import os, sys, gpu_clustval as cv
from gpu_clustval._workflows.drift.storage import database as drift_file

def exit_during_write(database, *_):
    database.execute("PRAGMA cache_size = 1")  # so that the pages reach the file
    rows = [(str(i), "x" * 999) for i in range(999)]
    database.executemany("INSERT INTO checks VALUES (?, ?)", rows)
    os._exit(9)

drift_file._insert_rows = exit_during_write
path, same = sys.argv[1:]
monitor = cv.DriftMonitor.load(path) if same else cv.DriftMonitor([0, 1, 5, 6], [0, 0, 1, 1])
monitor.save(path, overwrite=True)
"""


def interrupt_write(path, same_baseline="yes"):
    command = [sys.executable, "-c", INTERRUPTED_WRITE_SCRIPT, path, same_baseline]
    assert subprocess.run(command).returncode == 9
    assert Path(f"{path}-journal").exists()


@pytest.mark.parametrize("same_baseline", ["yes", ""])
def test_interrupted_write_or_migration_loses_nothing(saved, same_baseline):
    interrupt_write(saved, same_baseline)
    assert read_contents(saved) == read_contents(VERSION_1)


@pytest.mark.parametrize("old_file", ["removed", "emptied", "overwritten"])
def test_new_baseline_ignores_the_journal_of_an_interrupted_write(old_file, tmp_path):
    path, monitor = Path(shutil.copyfile(VERSION_1, tmp_path / "m")), make_other_monitor()
    interrupt_write(path)
    if old_file == "removed":
        path.unlink()
    if old_file == "emptied":
        path.write_bytes(b"")
    monitor.save(path, overwrite=old_file == "overwritten")
    monitor.save(tmp_path / "clean")
    assert read_contents(path) == read_contents(tmp_path / "clean")


def test_truncated_file_is_rejected(saved):
    original = saved.read_bytes()
    for size in (*range(0, len(original), 512), 15, len(original) - 1):
        saved.write_bytes(original[:size])
        with pytest.raises(ValueError, match=r"db is not a drift baseline, or is damaged"):
            cv.DriftMonitor.load(saved)
    with pytest.raises(FileNotFoundError):
        cv.DriftMonitor.load(saved.with_name("missing"))


def test_flipped_bit_is_rejected_or_harmless(saved):
    """In format 1 a flip may give another plausible value, but never a raw error."""
    original, before = saved.read_bytes(), read_contents(saved)
    has_checksum = run_sql(saved, "PRAGMA user_version") == [(2,)]
    rng, n_rejected = np.random.default_rng(0), 0
    for position in (*range(100), *rng.choice(np.flatnonzero(list(original)), 400)):
        damaged = bytearray(original)
        damaged[position] ^= 1 << rng.integers(8)
        saved.write_bytes(damaged)
        try:
            cv.DriftMonitor.load(saved)
        except (ValueError, OSError) as error:
            assert str(saved) in str(error)
            n_rejected += 1
        else:
            assert not has_checksum or read_contents(saved) == before
    assert n_rejected > 250


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("centroids", [0, 0, 10.5, 0]),
        ("centroids", [0, 0, 1e300, 0]),
        ("centroids", [0, np.nan, 10, 0]),
        ("variances", [1, 2.0]),
        ("variances", [1, np.inf]),
        ("variances", [1, -1.0]),
        ("concentrations", [1, 2.0]),
        ("sizes", [100, 101]),
    ],
)
def test_inconsistent_format_1_statistics_are_rejected(column, values, tmp_path):
    path = shutil.copyfile(VERSION_1, tmp_path / "m")
    run_sql(path, f"UPDATE profiles SET {column} = ? WHERE rowid = 1", np.array(values).tobytes())
    with pytest.raises(ValueError, match="damaged"):
        cv.DriftMonitor.load(path)


def test_unequal_format_1_scores_of_one_partition_are_rejected(tmp_path):
    path = shutil.copyfile(VERSION_1, tmp_path / "m")
    run_sql(path, "UPDATE profiles SET davies_bouldin = 0.1 WHERE rowid = 1")
    with pytest.raises(ValueError, match="damaged"):
        cv.DriftMonitor.load(path)


def test_save_does_not_recompute_the_checksum_of_a_damaged_file(tmp_path):
    path, monitor = tmp_path / "m", cv.DriftMonitor.load(VERSION_1)
    monitor.save(path)
    run_sql(path, "DELETE FROM checks WHERE rowid = 1")
    with pytest.raises(FileExistsError, match="checksum"):
        monitor.save(path)
    monitor.save(path, overwrite=True)
    assert read_contents(path) == read_contents(VERSION_1)


def test_command_makes_and_replaces_a_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x", ROWS)
    np.save("y", LABELS)

    def run(flags):
        return main(f"monitor m.db x.npy y.npy {flags}".split())

    assert run("--init --html page.html") == 0
    assert "200 rows of 2 features in 2 clusters" in Path("page.html").read_text()
    assert run("--warning 1.01") == 0
    assert cv.DriftMonitor.load("m.db").thresholds == cv.Thresholds()
    assert run("--init") == 2 and "--overwrite" in capsys.readouterr().err
    assert run("--overwrite") == run("--init --overwrite --sample-size 9") == 2
    assert run("--html m.db") == 2
    assert len(cv.DriftMonitor.load("m.db").history) == 1
    assert run("--init --overwrite") == 0
    assert cv.DriftMonitor.load("m.db").history == []


def test_loaded_monitor_validates_batches_like_the_original(tmp_path):
    X, labels = make_sampler(d=3, k=7)(700)
    frame, labels = pd.DataFrame(X, columns=list("abc")), pd.Series(labels)
    original = cv.DriftMonitor(frame, labels)
    original.save(tmp_path / "m")
    for monitor in (original, cv.DriftMonitor.load(tmp_path / "m")):
        assert monitor.check(frame).status == monitor.check(X).status == "ok"
        assert monitor.check(frame[["a", "c", "b"]]).ratio == monitor.check(frame).ratio
        with pytest.raises(ValueError, match="lacks the column 'c' and has the column 'd'"):
            monitor.check(frame.rename(columns={"c": "d"}))
        with pytest.raises(ValueError, match="noise="):
            monitor.check(frame, labels - 3)
        with pytest.raises(ValueError, match="index"):
            monitor.check(frame, labels[::-1])


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_save_and_load_use_no_deprecated_sqlite_call(tmp_path):
    make_other_monitor().save(tmp_path / "m")
    assert cv.DriftMonitor.load(tmp_path / "m").predict([0, 6]).tolist() == [0, 1]


def test_saving_applies_only_this_monitors_changes(saved):
    stale = cv.DriftMonitor.load(saved)
    cv.DriftMonitor.load(
        saved, thresholds=cv.Thresholds(warning=1.1), baseline_score=0.3, noise=7
    ).save(saved)
    stale.check(ROWS)
    stale.save(saved)
    stale.thresholds = replace(stale.thresholds, critical=2)
    stale.save(saved.parent / "." / saved.name)
    merged = cv.DriftMonitor.load(saved)
    assert merged.thresholds == cv.Thresholds(warning=1.1, critical=2)
    assert (merged.baseline_score, len(merged.history)) == (0.3, 3)
    assert merged.check(ROWS, np.where(LABELS == "a", 7, 8)).noise_change == 0.5


def test_changed_threshold_is_saved_to_every_copy(saved):
    monitor, copy = cv.DriftMonitor.load(saved), saved.with_name("copy")
    monitor.save(copy)
    monitor.thresholds = cv.Thresholds(warning=1.5)
    for path in (saved, copy):
        monitor.save(path)
        assert cv.DriftMonitor.load(path).thresholds.warning == 1.5


def test_conflicting_thresholds_are_rejected(saved):
    stale = cv.DriftMonitor.load(saved, thresholds=cv.Thresholds(warning=1.25, critical=1.4))
    cv.DriftMonitor.load(saved, thresholds=cv.Thresholds(warning=1.5)).save(saved)
    with pytest.raises(ValueError, match=r"Another writer.*warning=1.5 is above critical=1.4"):
        stale.save(saved)
    assert cv.DriftMonitor.load(saved).thresholds == cv.Thresholds(warning=1.5)


def test_cleared_history_is_erased_and_other_writers_checks_are_kept(saved):
    monitor, other = cv.DriftMonitor.load(saved), cv.DriftMonitor.load(saved)
    cleared_ids = [check.id for check in monitor.history]
    kept = other.check(ROWS)
    other.save(saved)
    monitor.history.clear()
    monitor.save(saved)
    other.save(saved)
    assert [check.id for check in cv.DriftMonitor.load(saved).history] == [kept.id]
    assert not any(check_id.encode() in saved.read_bytes() for check_id in cleared_ids)


def test_commits_are_durable(saved, monkeypatch):
    settings = []

    class RecordingConnection(sqlite3.Connection):
        def commit(self):
            if self.total_changes:
                for name in ("synchronous", "fullfsync"):
                    settings.extend(self.execute(f"PRAGMA {name}").fetchone())
            super().commit()

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=RecordingConnection))
    cv.DriftMonitor.load(saved).save(saved)
    assert settings == [3, 1]  # EXTRA, and ON


def test_cosine_baseline_that_scaled_unnormalized_rows_keeps_that_order(tmp_path):
    X, labels = make_sampler(d=3, k=3, spread=5)(600)
    rows, path = X + 100, tmp_path / "m"
    scaler = StandardScaler().fit(rows)
    monitor = cv.DriftMonitor(scaler.transform(rows), labels, metric="cosine")
    monitor.save(path)
    stored = drift_file.read_monitor(path)
    entries = {"transform/centres": scaler.mean_, "transform/scales": scaler.scale_}
    entries["transform"] = stored.entries["transform"] | {"scale": "standard"}
    assert "input_angle" not in entries["transform"]
    drift_file.write_monitor(
        tmp_path / "old", stored._replace(entries=stored.entries | entries), False
    )
    actual = cv.DriftMonitor.load(tmp_path / "old").predict(rows)
    assert np.array_equal(actual, monitor.predict(scaler.transform(rows)))


def make_fixture_batch():
    """Return the batch of the first check in monitor_v2_features.sqlite, and its labels."""
    rng, codes = np.random.default_rng(1), np.arange(600) % 3
    rows = 5 + 4 * np.eye(3).repeat(11, axis=1)[codes] + rng.normal(size=(600, 33))
    return pd.DataFrame(rows.round(3)).add_prefix("x"), np.array(list("abc"))[codes]


def test_format_2_file_with_transform_and_feature_statistics_reproduces_its_checks(tmp_path):
    path = shutil.copy(VERSION_1.with_name("monitor_v2_features.sqlite"), tmp_path)
    monitor, (X, labels) = cv.DriftMonitor.load(path), make_fixture_batch()
    stored_checks = list(monitor.history)
    assert [check.status for check in stored_checks] == ["ok", "critical", "critical"]
    assert monitor.thresholds == cv.Thresholds(far_warning=0.02)
    assert monitor.predict(X.iloc[:, ::-1]).tolist() == labels.tolist()
    with_outliers = X.copy()
    with_outliers.iloc[::10, :5] += 12
    with_outliers.iloc[::10, 28:] -= 12
    batches = [(X, None), (X.assign(x0=X.x0 + 3), labels), (with_outliers, None)]
    for expected, batch in zip(stored_checks, batches, strict=True):
        actual = monitor.check(*batch)
        assert actual.status == expected.status
        for name in ("ratio", "far_share", "feature_change"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name))
    monitor.save(path)
    assert cv.DriftMonitor.load(path).history[:3] == stored_checks
