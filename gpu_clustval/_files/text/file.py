"""Opens a file as text: decompressed, within the size limits, and in one stated encoding."""

import codecs
import importlib
import io
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._files import limits
from gpu_clustval._files.names import format_names
from gpu_clustval._files.source import RejectedFileError, make_option_error, report_corruption
from gpu_clustval._inputs.error_formatting import format_value

COMPRESSION_MODULES = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd",
    ".zip": "zipfile",
}
_BLOCK_BYTES = 1 << 16


class TextFile:
    """The path of a text file and its encoding, which is UTF-8 if None."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, codecs.lookup(encoding or "utf-8").name
        if self.encoding == "utf-8":
            self.encoding = "utf-8-sig"  # skips a byte-order mark
        self._module_name = COMPRESSION_MODULES.get(path.suffix.lower())
        self.is_plain_utf8 = self.encoding == "utf-8-sig" and self._module_name is None

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self._open_bytes() as stream, io.TextIOWrapper(stream, self.encoding) as text:
                yield text
        except UnicodeError as error:
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):
                context = error.object[max(error.start - 12, 0) :][:24]
                cause = f"invalid bytes in {format_value(context)}"
            raise make_option_error(
                f"The file is not {self.encoding.removesuffix('-sig')} text ({cause}).",
                "Save it as UTF-8, or pass pandas.read_csv(path, encoding=...) instead.",
                "Save it as UTF-8, or state its encoding with --encoding, such as cp1252.",
            ) from error

    def check_limits(self) -> None:
        """Scan all the bytes, without decoding them."""
        with self._open_bytes() as stream:
            while stream.read1():
                pass

    def probe_limits(self) -> None:
        """Scan an uncompressed file only if a sampled line is long or contains a NUL byte."""
        stride, size = limits.MAX_LINE_BYTES // 2, self.path.stat().st_size
        with self.path.open("rb") as file:
            for offset in (*range(0, size, stride), size - 1):  # a long line covers a whole stride
                file.seek(offset)
                if len(line := file.readline(stride)) == stride or b"\0" in line:
                    return self.check_limits()

    def read_lines(self) -> Iterator[str]:
        """Yield every line. A file past a limit is rejected before the first."""
        self.check_limits()
        with self.open() as text:
            yield from text

    @contextmanager
    def _open_bytes(self) -> Iterator[Any]:
        if self._module_name == "compression.zstd" and sys.version_info < (3, 14):
            raise ImportError("Reading .zst needs Python 3.14 or later. Decompress it: zstd -d.")
        with ExitStack() as stack:
            file = stream = stack.enter_context(self.path.open("rb"))
            with report_corruption("compressed as its suffix implies"):
                if self._module_name == "zipfile":
                    stream = stack.enter_context(_open_single_member(zipfile.ZipFile(file)))
                elif self._module_name:
                    module = importlib.import_module(self._module_name)
                    stream = stack.enter_context(module.open(file))
            limits.check_loaded_size(self.path.stat().st_size, free_bytes := get_free_host_memory())
            yield _LimitedStream(stream, file, free_bytes, b"\0" in "a".encode(self.encoding))


class _LimitedStream(io.BufferedIOBase):
    """Checks the limits on each block of `stream`, which is `file` after decompression."""

    def __init__(self, stream: Any, file: Any, free_bytes: int, allows_nul: bool) -> None:
        self._stream, self._file = stream, file
        self._free_bytes, self._allows_nul = free_bytes, allows_nul
        self._offset = self._line_offset = 0

    def readable(self) -> bool:
        return True

    def read1(self, size: int = _BLOCK_BYTES, /) -> bytes:
        with report_corruption("compressed as its suffix implies"):
            block = self._stream.read(min(size, _BLOCK_BYTES))
        if (line_end := block.rfind(b"\n")) >= 0 or (line_end := block.rfind(b"\r")) >= 0:
            self._line_offset = self._offset + line_end + 1
        self._offset += len(block)
        if not self._allows_nul and b"\0" in block:
            raise make_option_error(
                "The file contains NUL bytes: it is binary, damaged, or UTF-16 text. Give a binary "
                "file its format's suffix, such as .npy or .csv.gz. For UTF-16, pass",
                "pandas.read_csv(path, encoding='utf-16') instead.",
                "--encoding utf-16.",
            )
        if self._offset - self._line_offset > limits.MAX_LINE_BYTES:
            raise RejectedFileError(
                f"The line at byte {self._line_offset:,} exceeds the limit of "
                f"{limits.MAX_LINE_BYTES >> 20} MiB. Write one row per line, or save it as .npy."
            )
        limits.check_compression_ratio(self._offset, self._file.tell())
        limits.check_loaded_size(self._offset, self._free_bytes)
        return block


def _open_single_member(archive: zipfile.ZipFile) -> Any:
    """Open the data file of an archive, ignoring directories and macOS metadata."""
    names = [
        member.filename
        for member in archive.infolist()
        if not (member.is_dir() or PurePosixPath(member.filename).name.startswith("."))
    ]
    if len(names) != 1:
        raise RejectedFileError(
            f"The archive must contain one file, and contains {format_names(names) or 'none'}. "
            "Extract it, and pass the file or the directory."
        )
    return archive.open(names[0])
