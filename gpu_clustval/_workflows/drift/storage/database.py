"""A monitor on disk: one SQLite database, specified in docs/monitor-file.md.

A new file is written under a temporary name and renamed. Every later change (new checks, a
migration or another baseline) is one transaction. An interrupted write therefore leaves the old
state or the new one, and several processes can append checks.
"""

import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from gpu_clustval._files.writer import write_atomically
from gpu_clustval._rendering.formatting import to_json
from gpu_clustval._workflows.drift.alerts import THRESHOLD_NAMES, Thresholds
from gpu_clustval._workflows.drift.profiles import Profile
from gpu_clustval._workflows.drift.storage import format1

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"GCVM", "big")
_TIMEOUT_SECONDS = 60
_TABLES = {
    "entries": "name TEXT PRIMARY KEY, encoding TEXT NOT NULL, data BLOB NOT NULL",
    "checks": "id TEXT PRIMARY KEY, result TEXT NOT NULL",
    "checksum": "sha256 TEXT NOT NULL",
}
_PROFILE_KINDS = ("labelled", "assigned")
# SQLite would apply these files to any later file of the same name.
_JOURNAL_SUFFIXES = ("-journal", "-wal", "-shm")
# EXTRA also syncs the directory once the journal is deleted, without which a power loss can roll
# back a commit. On macOS, only `fullfsync` flushes the drive's cache.
_BEGIN_WRITE = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; BEGIN IMMEDIATE"
_OVERWRITE_REMEDY = "use another name, or pass overwrite=True to replace it"


class Contents(NamedTuple):
    id: str
    settings: Mapping[str, Any]
    profiles: Mapping[str, Profile]
    checks: Sequence[Mapping[str, Any]]  # each has an "id"
    entries: Mapping[str, Any]  # the other entries by name: arrays or JSON values


class Snapshot(NamedTuple):
    """A monitor as it was last read from or saved to a file: the base of a three-way merge."""

    settings: Mapping[str, Any]
    check_ids: frozenset[str]

    @classmethod
    def from_contents(cls, contents: Contents) -> "Snapshot":
        settings = json.loads(to_json(contents.settings, None))
        return cls(settings, frozenset(check["id"] for check in contents.checks))


class _UnreadableError(ValueError):
    """The file is another program's, is damaged, or has a later format."""


def read_monitor(path: Path) -> Contents:
    """Return the validated contents of a file of any format, without migrating it."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no baseline at {path}: check the path, or save one first."
        )
    with _open_transaction(path, "read") as database:
        return _read_contents(database, path)


def write_monitor(
    path: Path, contents: Contents, overwrite: bool, base: Snapshot | None = None
) -> None:
    """Apply the changes since `base` to this baseline's file, or else create the file."""
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: a monitor needs a regular file.")
    exists = path.exists()
    if exists and path.stat().st_size:
        try:
            with _open_transaction(path, "written") as database:
                current = _read_contents(database, path)
                if current.id == contents.id:
                    _merge_changes(database, path, current, contents, base)
                elif overwrite:
                    _replace_contents(database, contents)
                else:
                    raise FileExistsError(
                        f"{path} holds another baseline, with {len(current.checks)} checks in its "
                        f"history: {_OVERWRITE_REMEDY}."
                    )
            return
        except _UnreadableError as error:
            if not overwrite:
                raise FileExistsError(f"{error} To save, {_OVERWRITE_REMEDY}.") from error
    _create_file(path, contents, overwrite or exists)


def append_checks(path: Path, baseline_id: str, checks: Sequence[Mapping[str, Any]]) -> None:
    """Append to the history of the baseline `baseline_id`, without changing its settings."""
    with _open_transaction(path, "written") as database:
        current = _read_contents(database, path)
        if current.id != baseline_id:
            raise FileExistsError(
                f"{path} was given another baseline during this check: run the check again."
            )
        _update_contents(database, current, current.settings, checks)


def _open_database(path: str | Path, options: str) -> closing[sqlite3.Connection]:
    uri = f"file:{quote(os.fsencode(path), safe='')}?{options}"
    return closing(sqlite3.connect(uri, timeout=_TIMEOUT_SECONDS, isolation_level=None, uri=True))


@contextmanager
def _open_transaction(path: Path, action: str) -> Iterator[sqlite3.Connection]:
    """Yield a file that is being "read" or "written", and commit on leaving without an error."""
    try:
        with _open_database(path, "mode=rw") as database:
            database.text_factory = bytes
            database.execute("PRAGMA trusted_schema = OFF")
            database.executescript("BEGIN" if action == "read" else _BEGIN_WRITE)
            yield database
            database.commit()
    except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote the damage
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
            # Locked, full or read-only: the file itself is intact.
            raise OSError(f"{path} could not be {action}: {error}.") from error
        raise _create_damage_error(path, error) from error


def _create_damage_error(path: Path, cause: object) -> _UnreadableError:
    return _UnreadableError(
        f"{path} is not a drift baseline, or is damaged ({cause}): restore it from a copy, or "
        "make a new baseline."
    )


def _read_pragma(database: sqlite3.Connection, name: str) -> Any:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _read_contents(database: sqlite3.Connection, path: Path) -> Contents:
    if _read_pragma(database, "application_id") != _APPLICATION_ID:
        raise _create_damage_error(path, "its application_id is not a monitor's")
    version = _read_pragma(database, "user_version")
    if version > FORMAT_VERSION:
        raise _UnreadableError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade gpu_clustval."
        )
    # SQLite itself would pad a truncated last page with zeros.
    if path.stat().st_size % _read_pragma(database, "page_size"):
        raise _create_damage_error(path, "it is truncated")
    if _read_pragma(database, "integrity_check(1)") != b"ok":
        raise _create_damage_error(path, "it fails SQLite's integrity check")
    try:
        if version == 1:
            return Contents(*format1.read_tables(database), entries={})
        if database.execute("SELECT sha256 FROM checksum").fetchall() != [
            (_compute_checksum(database),)
        ]:
            raise ValueError("its checksum does not match")
        return _decode_contents(database)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise _create_damage_error(path, error) from error


def _compute_checksum(database: sqlite3.Connection) -> bytes:
    """Hash every cell of the entries and the checks, each after its length."""
    digest = hashlib.sha256()
    for query in (
        "SELECT name, encoding, data FROM entries ORDER BY name",
        "SELECT id, result FROM checks ORDER BY rowid",
    ):
        for row in database.execute(query):
            for cell in row:
                digest.update(len(cell).to_bytes(8, "little"))
                digest.update(cell)
    return digest.hexdigest().encode()


def _decode_contents(database: sqlite3.Connection) -> Contents:
    entries = {
        name.decode(): np.load(io.BytesIO(data)) if encoding == b"npy" else json.loads(data)
        for name, encoding, data in database.execute("SELECT name, encoding, data FROM entries")
    }
    profiles = {}
    for kind in _PROFILE_KINDS:
        names = {field.name: f"{kind}/{field.name}" for field in fields(Profile)}
        values = {field: entries.pop(name) for field, name in names.items() if name in entries}
        values["davies_bouldin"] = float(values["davies_bouldin"])
        profiles[kind] = Profile(**values)
    results = database.execute("SELECT result FROM checks ORDER BY rowid")
    checks = [json.loads(result) for (result,) in results]
    return Contents(entries.pop("id"), entries.pop("settings"), profiles, checks, entries)


def _collect_entries(contents: Contents) -> dict[str, Any]:
    entries = {**contents.entries, "id": contents.id, "settings": contents.settings}
    for kind, profile in contents.profiles.items():
        values = {field.name: getattr(profile, field.name) for field in fields(profile)}
        values["davies_bouldin"] = np.array(profile.davies_bouldin)  # JSON has no NaN
        entries |= {f"{kind}/{name}": value for name, value in values.items() if value is not None}
    return entries


def _encode_entry(value: Any) -> tuple[str, bytes]:
    if not isinstance(value, np.ndarray):
        return "json", to_json(value, None).encode()
    data = io.BytesIO()
    np.save(data, value, allow_pickle=False)
    return "npy", data.getvalue()


def _insert_rows(
    database: sqlite3.Connection, entries: Mapping[str, Any], checks: Sequence[Mapping[str, Any]]
) -> None:
    database.executemany(
        "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)",
        ((name, *_encode_entry(value)) for name, value in entries.items()),
    )
    database.executemany(
        "INSERT OR IGNORE INTO checks VALUES (?, ?)",
        ((check["id"], to_json(check, None)) for check in checks),
    )
    database.execute("DELETE FROM checksum")
    database.execute("INSERT INTO checksum VALUES (?)", (_compute_checksum(database).decode(),))


def _merge_changes(
    database: sqlite3.Connection,
    path: Path,
    current: Contents,
    contents: Contents,
    base: Snapshot | None,
) -> None:
    """Apply the changes from `base` to `contents`, and keep other writers' changes in `current`."""
    base = base or Snapshot(current.settings, frozenset())
    latest, settings = Snapshot.from_contents(contents), dict(current.settings)
    for name in base.settings.keys() - latest.settings.keys():
        settings.pop(name, None)
    for name, value in latest.settings.items():
        if name not in base.settings or value != base.settings[name]:
            settings[name] = value
    try:
        Thresholds(**{name: float(settings[name]) for name in THRESHOLD_NAMES if name in settings})
    except ValueError as error:
        raise ValueError(
            f"Another writer saved a threshold to {path} that conflicts with this monitor's: "
            f"{error} Nothing was saved."
        ) from error
    added = [check for check in contents.checks if check["id"] not in base.check_ids]
    removed_ids = base.check_ids - latest.check_ids
    database.executemany("DELETE FROM checks WHERE id = ?", zip(removed_ids))
    kept = [check for check in current.checks if check["id"] not in removed_ids]
    _update_contents(database, current._replace(checks=kept), settings, added)
    if removed_ids:  # deleted rows stay in free pages until the file is rebuilt
        database.commit()
        database.execute("VACUUM")


def _update_contents(
    database: sqlite3.Connection,
    current: Contents,
    settings: Mapping[str, Any],
    checks: Sequence[Mapping[str, Any]],
) -> None:
    if _read_pragma(database, "user_version") < FORMAT_VERSION:
        _replace_contents(database, current)
    saved = {check["id"] for check in current.checks}
    _insert_rows(
        database, {"settings": settings}, [check for check in checks if check["id"] not in saved]
    )


def _replace_contents(database: sqlite3.Connection, contents: Contents) -> None:
    """Replace all tables by `contents`, in the current format."""
    database.execute("PRAGMA secure_delete = ON")  # a centroid can be a row of the old data
    for table in (*format1.TABLES, *_TABLES):
        database.execute(f"DROP TABLE IF EXISTS {table}")
    for table, columns in _TABLES.items():
        database.execute(f"CREATE TABLE {table} ({columns})")
    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    _insert_rows(database, _collect_entries(contents), contents.checks)


def _create_file(path: Path, contents: Contents, overwrite: bool) -> None:
    with write_atomically(path, overwrite) as temporary:
        try:
            # The writer locks and syncs this file, and discards it on failure.
            with _open_database(temporary.name, "nolock=1") as database:
                database.text_factory = bytes
                database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
                _replace_contents(database, contents)
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise OSError(str(error)) from error
        if overwrite or not path.exists():
            for suffix in _JOURNAL_SUFFIXES:
                Path(os.path.realpath(path) + suffix).unlink(missing_ok=True)
