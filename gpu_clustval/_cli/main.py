"""The entry point, which converts every exception to a one-line message and an exit code."""

import argparse
import errno
import io
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import gpu_clustval
from gpu_clustval._backends.host_memory import get_free_address_space
from gpu_clustval._cli import compare, doctor, monitor, score, select_k
from gpu_clustval._cli.common import PROGRAM, ExitCode, UsageError, print_message
from gpu_clustval._rendering.formatting import to_json

_COMMANDS = {
    "score": score,
    "compare": compare,
    "select-k": select_k,
    "monitor": monitor,
    "doctor": doctor,
}
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def _parse_arguments(tokens: list[str]) -> argparse.Namespace:
    parser = _Parser(prog=PROGRAM, description="Evaluate, compare and monitor clusterings.")
    parser.add_argument("--version", action="version", version=gpu_clustval.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
        if tokens[:1] == [name]:  # a parser with subcommands cannot parse intermixed arguments
            return command.parse_intermixed_args(tokens[1:], argparse.Namespace(command=name))
    return parser.parse_args(tokens)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_message(f"warning: {message}")


def main(argv: Sequence[str] | None = None) -> int:
    tokens = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may be in any script
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments = _parse_arguments(tokens)
            code = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.ERROR
    except KeyboardInterrupt:
        code, message = ExitCode.INTERRUPTED, "interrupted"
    except UsageError as error:
        code, message = ExitCode.USAGE, str(error)
    except Exception as error:
        if os.environ.get("GPU_CLUSTVAL_TRACEBACK"):
            raise
        code, message = ExitCode.ERROR, _describe_error(error)
    print_message(f"error: {message}")
    if "--json" in tokens:
        print(to_json({"error": message}))
    return code


def _describe_error(error: Exception) -> str:
    name = type(error).__name__
    message = " ".join(str(getattr(error, "command_message", error)).split()) or name
    codes = [getattr(cause, "errno", None) for cause in (error, error.__cause__)]
    is_out_of_memory = isinstance(error, MemoryError) or errno.ENOMEM in codes
    if is_out_of_memory and get_free_address_space() < math.inf:
        return f"{message} (ulimit is set, and counts mapped files too: try raising it)"
    if isinstance(error, (*_EXPECTED_ERRORS, gpu_clustval.BackendUnavailableError)):
        return message
    return f"{name}: {message} (set GPU_CLUSTVAL_TRACEBACK=1 for details)"
