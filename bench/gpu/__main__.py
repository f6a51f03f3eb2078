"""Check and time the CUDA backend on a real GPU, and write a record and the complete logs.

It needs no network. Each stage runs in a process of its own, under a time limit, and the record is
written after every result, so a run that crashes or times out keeps its results.
"""

import argparse
import datetime
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import gpu_clustval as cv
from bench.gpu.stages import RESULT_PREFIX, ROOT, STAGES, build_stage_command, select_device
from bench.harness import find_subcommands, run_package
from gpu_clustval._backends.cuda.probe import describe_device

REHEARSAL_NOTICE = "EMULATION on the CPU, in miniature. No GPU ran, and no time here is a GPU's."


def kill_process_tree(process: subprocess.Popen[str]) -> None:
    """Kill a stage, and the test workers or the sanitizer that it started."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def run_logged(
    command: list[str], log: Path, seconds: float, on_result: Callable[[dict[str, Any]], None]
) -> str | None:
    """Run a stage, copying its output to `log` as it comes. Return why it ended early, or None."""
    # JAX would take three quarters of the GPU's memory in each process that imports it.
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        log.open("w", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(command, cwd=ROOT, env=environment, errors="replace", **output) as process,
    ):
        deadline, timer = (
            time.monotonic() + seconds,
            threading.Timer(seconds, kill_process_tree, [process]),
        )
        timer.start()
        try:
            for line in process.stdout:
                file.write(line)
                if line.startswith(RESULT_PREFIX) and line.endswith("\n"):
                    on_result(json.loads(line.removeprefix(RESULT_PREFIX)))
            process.wait()
        finally:
            timer.cancel()
            if process.poll() is None:
                kill_process_tree(process)
    if process.returncode == 0:
        return None
    if time.monotonic() >= deadline:
        return f"stopped after {seconds:.0f} s"
    return f"exited with {process.returncode}"


def compute_source_digest() -> str:
    """Hash the sources, since a GPU machine may have them without their Git history."""
    paths = sorted([*ROOT.glob("gpu_clustval/**/*.py"), *ROOT.glob("kernels/*")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


class Record:
    """One device's file. A stage that runs again replaces its own part of it."""

    def __init__(self, directory: Path, device: dict[str, str], rehearsal: bool) -> None:
        name = "emulation" if rehearsal else re.sub(r"\W+", "-", device["device"]).lower()
        self.path, self._rehearsal = directory / f"{name}.json", rehearsal
        previous_record = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.stages: dict[str, Any] = previous_record.get("stages", {})
        self._header = ({"notice": REHEARSAL_NOTICE} if rehearsal else {}) | device

    def save(self) -> None:
        temporary_path = self.path.with_suffix(".tmp")
        temporary_path.write_text(
            json.dumps({**self._header, "stages": self.stages}, indent=1) + "\n"
        )
        temporary_path.replace(self.path)

    def run_stage(self, name: str, seconds: float) -> None:
        log, start_time = self.path.with_suffix(f".{name}.log"), time.monotonic()
        results: dict[str, dict[str, Any]] = {}
        stage = self.stages[name] = {
            "date": datetime.date.today().isoformat(),
            "version": cv.__version__,
            "sources": compute_source_digest(),
            "log": log.name,
            "outcome": "interrupted",
            "results": results,
        }

        def add_result(result: dict[str, Any]) -> None:
            work = result.pop("work")
            print(f"  {work}: {json.dumps(result)}", flush=True)
            results.setdefault(work, {}).update(result)
            self.save()

        print(f"{name}, for up to {seconds:.0f} s", flush=True)
        self.save()
        early_end = run_logged(build_stage_command(name, self._rehearsal), log, seconds, add_result)
        failed = [work for work, result in results.items() if not result.get("passed", True)]
        stage["outcome"] = early_end or ("failed" if failed or not results else "passed")
        stage["seconds"] = round(time.monotonic() - start_time, 1)
        stage["failed"] = failed
        stage["missed_h100_targets"] = [
            work for work, result in results.items() if result.get("meets_h100_target") is False
        ]
        self.save()

    def print_summary(self, names: list[str]) -> None:
        print(f"\n{REHEARSAL_NOTICE if self._rehearsal else self._header['device']}")
        for name in names:
            stage = self.stages[name]
            print(f"{name:<10}{stage['seconds']:>6.0f} s  {stage['outcome']}")
            for work in stage["failed"]:
                print(f"    failed: {work}")
            for work in stage["missed_h100_targets"]:
                print(f"    short of the H100 target: {work}")
        print(f"The record is {self.path}, and the logs are in the same directory.")


def parse_arguments(command_line: list[str] | None) -> argparse.Namespace:
    stages = "\n".join(f"  {name:<10} {stage.run.__doc__}" for name, stage in STAGES.items())
    subcommands = ", ".join(find_subcommands("bench.gpu"))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages, by priority:\n{stages}\n\nwithout a GPU: {subcommands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", help="the stages to run; all of them by default")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "bench" / "records", help="the output directory"
    )
    parser.add_argument("--seconds", type=float, default=570, help="the limit for the whole run")
    parser.add_argument("--rehearse", action="store_true", help="run in miniature, in emulation")
    arguments = parser.parse_args(command_line)
    for name in set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {name!r}: choose among {', '.join(STAGES)}")
    return arguments


def main(command_line: list[str] | None = None) -> int:
    command_line = sys.argv[1:] if command_line is None else command_line
    if command_line and command_line[0] in find_subcommands("bench.gpu"):
        return run_package("bench.gpu", command_line)
    arguments = parse_arguments(command_line)
    deadline = time.monotonic() + arguments.seconds
    with select_device(arguments.rehearse):
        device = describe_device()
    if "problem" in device:
        raise SystemExit(f"This needs a GPU, or --rehearse. {device['problem']}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = Record(arguments.out, device, arguments.rehearse)
    names = list(dict.fromkeys(arguments.stages or STAGES))
    for position, name in enumerate(names):
        # Later stages have lower priority, so their planned seconds have half the weight.
        stage_seconds, later_seconds = (
            STAGES[name].seconds,
            sum(STAGES[n].seconds for n in names[position + 1 :]),
        )
        record.run_stage(
            name,
            max(deadline - time.monotonic(), 0)
            * stage_seconds
            / (stage_seconds + later_seconds / 2),
        )
    record.print_summary(names)
    return int(any(record.stages[name]["outcome"] != "passed" for name in names))


if __name__ == "__main__":
    sys.exit(main())
