"""The host memory that is still available to this process."""

import functools
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def get_free_host_memory() -> int:
    """Return the free bytes, counting the reclaimable page cache.

    A container, a Slurm job, a systemd unit or `ulimit` may allow far less than the machine has.
    """
    import psutil

    # The other half of the address space is for threads, and for libraries yet to be loaded.
    free = min(psutil.virtual_memory().available, get_free_address_space() / 2)
    return int(max(0, min([free, *_iter_free_cgroup_memory()])))


def get_free_address_space() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` still allow, whether touched or not."""
    free = math.inf
    if sys.platform == "linux":
        import resource

        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                import psutil

                free = min(free, limit - getattr(psutil.Process().memory_info(), used))
    return free


def _iter_free_cgroup_memory() -> Iterator[float]:
    try:
        groups = _find_cgroups(_PROCESS, (_PROCESS / "cgroup").read_text(errors="surrogateescape"))
    except OSError:  # not Linux
        return
    for version, directory in groups:
        with suppress(OSError, ValueError):  # a group without the memory controller
            yield (_get_free_v1_memory if version == "cgroup" else _get_free_v2_memory)(directory)


@functools.cache
def _find_cgroups(process: Path, memberships: str) -> list[tuple[str, Path]]:
    """Return the file system type and directory of the process's cgroups and their ancestors."""
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    groups = []
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        root, mount, version, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if version in paths and (version == "cgroup2" or "memory" in options):
            # A container's mount starts at its own cgroup, whatever its path on the host.
            group_path = paths[version]
            is_below = group_path.is_relative_to(root) and ".." not in group_path.parts
            relative_path = group_path.relative_to(root) if is_below else PurePosixPath()
            levels = relative_path, *relative_path.parents
            groups += [(version, Path(mount, level)) for level in levels]
    return groups


def _get_free_v1_memory(directory: Path) -> float:
    statistics = _read_statistics(directory)
    limit = min(
        _read_number(directory / "memory.limit_in_bytes"),
        statistics.get("hierarchical_memory_limit", math.inf),  # of parents that are not mounted
    )
    cache = _count_clean_cache(statistics, "total_", ("total_dirty", "total_writeback"))
    return limit - _read_number(directory / "memory.usage_in_bytes") + cache


def _get_free_v2_memory(directory: Path) -> float:
    limit = _read_number(directory / "memory.max")
    with suppress(FileNotFoundError):  # the kernel throttles a process beyond memory.high
        limit = min(limit, _read_number(directory / "memory.high"))
    if limit == math.inf:
        return limit
    cache = _count_clean_cache(_read_statistics(directory), "", ("file_dirty", "file_writeback"))
    return limit - _read_number(directory / "memory.current") + cache


def _read_number(file: Path) -> float:
    text = file.read_text().strip()
    return math.inf if text == "max" else int(text)


def _read_statistics(directory: Path) -> dict[str, int]:
    fields = (directory / "memory.stat").read_text().split()
    return dict(zip(fields[::2], map(int, fields[1::2]), strict=True))


def _count_clean_cache(statistics: dict[str, int], prefix: str, dirty_keys: tuple[str, ...]) -> int:
    """Return the bytes of clean page cache, active or inactive. They exclude shared memory."""
    cache = sum(statistics.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
    return max(0, cache - sum(statistics.get(name, 0) for name in dirty_keys))
