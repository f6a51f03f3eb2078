"""Calling scikit-learn and cuML estimators and pipelines, without importing either library."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_estimator(clusterer: Any) -> bool:
    return hasattr(clusterer, "fit")


def get_parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters called `name`, by full name. A pipeline's last step comes last."""
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    return {key: value for key, value in parameters.items() if key.rpartition("__")[2] == name}


def has_precomputed_input(estimator: Any) -> bool:
    """Return whether the estimator takes pairwise distances or affinities, not features."""
    settings = get_parameters(estimator, "metric") | get_parameters(estimator, "affinity")
    return any(str(value).startswith("precomputed") for value in settings.values())


def get_steps(estimator: Any) -> list[Any]:
    """Return the steps of nested pipelines in order, or any other estimator as one step."""
    if not hasattr(estimator, "steps"):
        return [estimator]
    steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
    return [inner for step in steps for inner in get_steps(step)]


def get_last_step_prefix(estimator: Any) -> str:
    """Return the prefix of the last step's parameter names, such as "kmeans__"."""
    if not hasattr(estimator, "steps"):
        return ""
    name, step = estimator.steps[-1]
    return f"{name}__{get_last_step_prefix(step)}"


def copy_if_writeable(X: Any) -> Any:
    """Return input that the callee may overwrite, as `StandardScaler(copy=False)` does.

    A read-only array is safe as it is, and may be a memory map that is too large to copy.
    """
    if isinstance(X, np.ndarray) and not X.flags.writeable:
        return X
    return X.copy() if hasattr(X, "copy") else copy.deepcopy(X)


def get_weight_arguments(method: Any, sample_weight: Any) -> dict[str, Any]:
    """Return `sample_weight` as a keyword argument, if it is given and `method` accepts it."""
    if sample_weight is None or "sample_weight" not in inspect.signature(method).parameters:
        return {}
    return {"sample_weight": copy_if_writeable(sample_weight)}


def fit_transformers(transformers: Sequence[Any], X: Any, sample_weight: Any) -> Any:
    """Fit the steps in order, as a pipeline does, and return the last one's output."""
    X = copy_if_writeable(X)
    for step in transformers:
        weights = get_weight_arguments(step.fit, sample_weight)
        if hasattr(step, "fit_transform"):
            X = step.fit_transform(X, **weights)
        else:
            X = step.fit(X, **weights).transform(X)
    return X


def apply_transformers(transformers: Sequence[Any], X: Any) -> Any:
    """Return the output of fitted steps, and leave `X` unchanged."""
    for index, step in enumerate(transformers):
        X = step.transform(X if index else copy_if_writeable(X))
    return X


def fit_labels(estimator: Any, X: Any, sample_weight: Any) -> Any:
    """Fit a clusterer, and return its labels for `X`, which is left unchanged."""
    weights = get_weight_arguments(estimator.fit, sample_weight)
    if sample_weight is not None and not weights:
        raise TypeError(
            f"{type(estimator).__name__}.fit has no sample_weight parameter. Omit sample_weight, "
            "or use a clusterer that has one. To weight only the scores, pass a function that "
            "fits the clusterer and returns its labels."
        )
    # HDBSCAN(copy=False) fails on read-only distances.
    estimator.fit(X.copy() if has_precomputed_input(estimator) else copy_if_writeable(X), **weights)
    return estimator.labels_ if hasattr(estimator, "labels_") else estimator.predict(X)
