"""The working memory of one call."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_clustval._backends.base import Backend
from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._errors import JobTooLargeError
from gpu_clustval._inputs.options import format_bytes

# Querying the free memory takes longer than a small job, so this much is assumed to be free.
_ASSUMED_FREE_BYTES = 1 << 27
_FREE_MEMORY_FRACTION = 0.75
# A CPU thread's tiles may take a quarter of this.
_BYTES_PER_THREAD = 96_000_000


def get_max_threads(limit: int | None) -> int:
    """Return the maximum number of CPU threads under the memory `limit`."""
    cores = os.cpu_count() or 1
    return cores if limit is None else max(1, min(cores, limit // _BYTES_PER_THREAD))


@dataclass(frozen=True)
class MemoryBudget:
    """`memory_limit=`, or a fraction of the free memory. It applies to host and device alike."""

    backend: Backend
    limit: int | None
    device_limit: int | None  # lower than `limit` after an out-of-memory error
    reserved: int = 0  # allocated until the call returns

    @cached_property
    def total(self) -> int:
        if self.limit is not None and not self.backend.has_own_memory:
            return self.limit
        free = int(_FREE_MEMORY_FRACTION * self.backend.get_free_memory())
        return min(free, self.device_limit or free)

    @property
    def is_unconstrained(self) -> bool:
        """Whether small requests can be granted without querying the free memory."""
        return self.limit is None and not self.backend.has_own_memory

    def with_reserved(self, n_bytes: int) -> "MemoryBudget":
        """Return the budget with another `n_bytes` reserved."""
        budget = replace(self, reserved=self.reserved + n_bytes)
        if "total" in vars(self):  # a new query would count the reserved bytes twice
            vars(budget)["total"] = self.total
        return budget

    def grant_bytes(self, fraction: float, n_bytes: float) -> int:
        """Return `n_bytes`, or `fraction` of the backend's unreserved memory if that is less."""
        if self.is_unconstrained and n_bytes <= fraction * _ASSUMED_FREE_BYTES:
            return int(n_bytes)
        return int(min(n_bytes, fraction * max(self.total - self.reserved, self.total / 8)))

    def can_fit(self, fraction: float, n_bytes: float) -> bool:
        return self.grant_bytes(fraction, n_bytes) >= int(n_bytes)

    def require_bytes(self, n_bytes: float, purpose: str, on_host: bool = False) -> None:
        """Raise `JobTooLargeError` unless an indivisible allocation of `n_bytes` fits."""
        if self.is_unconstrained and n_bytes <= _ASSUMED_FREE_BYTES // 4:
            return
        available = self.total
        if on_host and self.backend.has_own_memory:
            available = self.limit or get_free_host_memory()
        if n_bytes > available:
            remedy = "raise memory_limit" if self.limit else "free some memory, or use Dask"
            raise JobTooLargeError(
                f"This job needs {format_bytes(n_bytes)} for {purpose}, and "
                f"{format_bytes(available)} is available: {remedy}."
            )
