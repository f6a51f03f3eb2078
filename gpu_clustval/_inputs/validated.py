"""A call's arguments after validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu_clustval._inputs.conventions import Convention
from gpu_clustval._inputs.dask.rows import DaskRows
from gpu_clustval._inputs.metrics import Metric
from gpu_clustval._inputs.options import Options
from gpu_clustval._inputs.rows import Rows


@dataclass(frozen=True)
class Inputs:
    """`X`, the per-row arguments, and the keywords that every function shares."""

    rows: Rows
    per_row: Mapping[str, Any]  # labels, ids and "sample_weight" by name, in the rows' order
    metric: Metric
    convention: Convention
    options: Options
    memory_limit: int | None  # in bytes
    max_threads: int | None

    @property
    def is_distributed(self) -> bool:
        return isinstance(self.rows, DaskRows)

    @property
    def sample_weight(self) -> Any:
        return self.per_row["sample_weight"]
