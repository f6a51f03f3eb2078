"""The backend, resources and options of one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpu_clustval._backends.base import Backend
from gpu_clustval._execution.memory import MemoryBudget
from gpu_clustval._execution.progress import Progress
from gpu_clustval._inputs.options import Options


@dataclass(frozen=True)
class Context:
    backend: Backend
    memory: MemoryBudget
    progress: Progress
    # Of the original `X`, which may since have been gathered or transformed.
    check_result_order: Callable[[Any], Any] = lambda values: values
    options: Options = Options()  # noqa: RUF009
