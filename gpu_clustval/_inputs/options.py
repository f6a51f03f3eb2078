"""The keywords that all public functions share, and the validation of scalar arguments."""

import difflib
import inspect
import math
import numbers
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

type MetricLike = str | Callable[..., Any] | None
type Seed = int | np.random.Generator | np.random.RandomState | None

DEFAULT_SEED = 0
MIN_MEMORY_LIMIT = 1_000_000
_MAX_LISTED_CHOICES = 50
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# Other libraries' names for these keywords.
_KEYWORD_ALIASES = {
    "random_state": ("seed", "random_seed", "rng"),
    "n_jobs": ("n_threads", "num_threads", "threads", "workers", "num_workers"),
    "sample_weight": ("weight", "weights"),
    "memory_limit": ("chunksize", "chunk_size", "batch_size", "working_memory"),
    "backend": ("device",),
    "metric": ("distance", "affinity"),
    "progress": ("verbose",),
    "truth": ("labels_true", "y_true"),
    "ks": ("k", "k_range", "n_clusters"),
}


_COMMON_OPTIONS = (
    "backend",
    "noise",
    "convention",
    "sample_weight",
    "memory_limit",
    "progress",
    "n_jobs",
    "use_rep",
)


class _Default:
    def __repr__(self) -> str:
        return "default"

    def __reduce__(self) -> str:
        return "DEFAULT"  # unpickles to the same object


# `noise=None` means no noise labels, so the convention's default needs a sentinel.
DEFAULT: Any = _Default()


class FittedRep(str):
    """The `use_rep` of an earlier fit. Later rows may lack it, unless they are an AnnData."""


def resolve_use_rep(given: str | None, fitted: str | None) -> str | None:
    """Return the `use_rep` for rows that follow a fit, so that they are read as its rows were."""
    return FittedRep(fitted) if given is None and fitted is not None else given


@dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """The keywords that the public functions share, as given. `check_inputs` validates them."""

    metric: MetricLike = None
    metric_kwargs: Mapping[str, Any] = field(default_factory=dict)
    noise: Any = DEFAULT
    convention: str | None = None
    sample_weight: Any = None
    use_rep: str | None = None
    backend: str = "auto"
    memory_limit: int | str | None = None
    progress: bool | None = None
    n_jobs: int | None = None
    random_state: Seed = DEFAULT_SEED

    def __post_init__(self) -> None:
        _check_random_state(self.random_state)  # even if this call draws nothing

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Collect the options from a public function's `locals()`, and reject unknown keywords."""
        keywords = dict(arguments.get("metric_kwargs", {}))
        # A function that does not declare a common option receives it in `**metric_kwargs`.
        common = {name: keywords.pop(name) for name in _COMMON_OPTIONS if name in keywords}
        if keywords and (accepted := _get_metric_keywords(arguments.get("metric"))) is not None:
            for key in keywords.keys() - accepted:
                declared = arguments.keys() - {"self", "cls", "metric_kwargs"}
                raise create_unknown_option_error(key, [*declared, *accepted, *_COMMON_OPTIONS])
        names = arguments.keys() & {"metric", "random_state", *_COMMON_OPTIONS}
        return cls(**{name: arguments[name] for name in names} | common, metric_kwargs=keywords)

    @property
    def has_features(self) -> bool:
        """Whether `X` holds features, and not precomputed distances."""
        return self.metric != "precomputed"

    def with_default_seed(self) -> "Options":
        """Return options under which `random_state=None` gives a repeatable result."""
        return replace(self, random_state=DEFAULT_SEED) if self.random_state is None else self

    @cached_property
    def _seed(self) -> int:
        """Cached, so that a retry repeats the draws and the caller's generator advances once."""
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(1 << 62, dtype=np.int64))
        if isinstance(self.random_state, np.random.Generator | None):
            return int(np.random.default_rng(self.random_state).integers(1 << 62))
        return int(self.random_state)

    def create_rng(self, purpose: str) -> "np.random.Generator":
        """Return a new generator that `random_state` and `purpose` determine."""
        return create_rng(purpose, self._seed)


def create_rng(purpose: str, seed: int = DEFAULT_SEED) -> "np.random.Generator":
    """Return a generator that is independent of other purposes and of `default_rng(seed)`."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), seed])


def _get_metric_keywords(metric: MetricLike) -> list[str] | None:
    """Return the keywords that a metric may take, or None if it may take any."""
    if not callable(metric):
        return ["p", "w", "V", "VI"]
    try:
        parameters = inspect.signature(metric, follow_wrapped=False).parameters
    except (TypeError, ValueError):  # a compiled function may have no signature
        return None
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else list(parameters)[2:]


def format_suggestion(word: object, known: Iterable[str]) -> str:
    """Return the end of an error message: the closest of the `known` names, or a list of them."""
    known = sorted(known)
    folded = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(str(word).lower(), folded, n=1):
        return f"did you mean {folded[nearest[0]]!r}?"
    ending = ", ..." if len(known) > _MAX_LISTED_CHOICES else "."
    return f"use one of {', '.join(known[:_MAX_LISTED_CHOICES])}{ending}"


def create_unknown_option_error(key: str, known: Iterable[str]) -> TypeError:
    """Return the error for a keyword that is none of those `known`."""
    known = set(known)
    intended = next(
        (name for name, others in _KEYWORD_ALIASES.items() if key.lower() in others), key
    )
    if intended != key and intended not in known:  # a close match would mislead
        return TypeError(f"Unknown option {key!r}: use one of {', '.join(sorted(known))}.")
    return TypeError(f"Unknown option {key!r}: {format_suggestion(intended, known)}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = tuple(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown: {format_suggestion(value, choices)}")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value`, which must be an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} must be a whole number of at least {minimum}.")
    return int(value)


def check_between(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value`, which must be strictly between `low` and `high`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low < float(value) < high
    ):
        bounds = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name}={value!r} must be a number {bounds}.")
    return float(value)


def parse_memory_limit(limit: int | float | str | None) -> int | None:
    """Return `memory_limit=` in bytes."""
    if limit is None:
        return None
    match = _SIZE_PATTERN.fullmatch(str(limit).replace("e+", "e"))
    if match is None:
        raise ValueError(
            f"memory_limit={limit!r} is not a size: give bytes, or text such as '2GB'."
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    n_bytes = int(float(number) * (1024 if binary else 1000) ** power)
    if n_bytes < MIN_MEMORY_LIMIT:
        raise ValueError(f"memory_limit={limit!r} is {n_bytes} bytes: allow at least '1MB'.")
    return n_bytes


def format_bytes(n_bytes: float) -> str:
    power = min(4, int(math.log10(max(n_bytes, 1)) // 3))
    return f"{n_bytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def parse_n_jobs(n_jobs: int | None) -> int | None:
    """Return the thread limit of `n_jobs=`. None and negative numbers set no limit."""
    if n_jobs is None or (isinstance(n_jobs, numbers.Integral) and n_jobs < 0):
        return None
    return check_count("n_jobs", n_jobs)


def _check_random_state(random_state: Any) -> None:
    if isinstance(random_state, numbers.Integral):
        is_valid = not isinstance(random_state, bool) and int(random_state) >= 0
    else:
        is_valid = random_state is None or isinstance(
            random_state, np.random.Generator | np.random.RandomState
        )
    if not is_valid:
        raise ValueError(
            f"random_state={random_state!r} must be a non-negative integer, a NumPy Generator or "
            "RandomState, or None."
        )
