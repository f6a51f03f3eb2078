"""The base class that renders a workflow's result as text, JSON and HTML."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from gpu_clustval._rendering import pages
from gpu_clustval._rendering.formatting import to_json
from gpu_clustval._rendering.pages import Figure, Section


class Document(ABC):
    """A result that consists of a verdict, figures and tables."""

    _title: ClassVar[str] = "Clustering report"

    @abstractmethod
    def _build_sections(self) -> list[Section]:
        """Return the verdict's section, followed by the detail sections."""

    def _build_figures(self) -> list[Figure]:
        """Return the figures that follow the verdict in HTML."""
        return []

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the result as built-in Python types.

        Returns
        -------
        dict
            Tables are lists of rows. Per-row arrays are omitted.
        """

    def to_json(self) -> str:
        """Return `to_dict` as valid JSON.

        Returns
        -------
        str
            The JSON text. Infinity is the string "Infinity", and NaN is null.
        """
        return to_json(self.to_dict())

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, title: str | None = None
    ) -> str:
        """Return the result as a self-contained HTML page.

        It holds the verdict, figures, and tables that can be sorted and searched. It needs no
        other file and no network, and stays under 2 MB.

        Parameters
        ----------
        path : str or path-like, optional
            A file to write the page to. The write is atomic: on failure, the old file remains.
        title : str, optional
            The page's heading, such as the name of the data and the model.

        Returns
        -------
        str
            The page's HTML.
        """
        title = self._title if title is None else str(title)
        page = pages.render_page(title, self._title, self._build_sections(), self._build_figures())
        if path is not None:
            from gpu_clustval._files.writer import write_atomically

            with write_atomically(Path(path)) as file:
                file.write(page.encode())
        return page

    def __repr__(self) -> str:
        return "\n\n".join(map(pages.render_text, self._build_sections()))

    def _repr_html_(self) -> str:
        return pages.render_cell(self._title, self._build_sections(), self._build_figures())
