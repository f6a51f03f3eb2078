"""The part of a report that says what to change, and the relabeling that applies it."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._engine import Dataset, PerRow, RowSilhouettes
from gpu_clustval._inputs.pairing import take_ids
from gpu_clustval._rendering.table import Table, make_object_column
from gpu_clustval._workflows.advice.batches import center_rows
from gpu_clustval._workflows.advice.exemplars import select_exemplars, select_precomputed_exemplars
from gpu_clustval._workflows.advice.merges import (
    MIN_MERGE_SIZE,
    CentroidGraph,
    PairTests,
    compare_pairs,
    find_connected_components,
)
from gpu_clustval._workflows.advice.samples import ClusterSampler
from gpu_clustval._workflows.advice.splits import Split, apply_splits, find_splits
from gpu_clustval._workflows.advice.structure import Structure
from gpu_clustval._workflows.evaluate.irregular_clusters import IrregularClusters
from gpu_clustval._workflows.evaluate.suspects import Suspects, find_suspects
from gpu_clustval._workflows.evaluate.verdict import (
    describe_changes,
    describe_silhouette,
    format_clusters,
)

_MAX_SAMPLE_ROWS = 1000  # of each cluster
_MIN_CURVED_FRACTION = 0.2  # of the tested pairs, for a warning about the silhouette


class Advice(NamedTuple):
    tables: dict[str, Table]  # by their names in `Report`
    sentences: list[str]
    notes: list[str]
    split_codes: PerRow | None  # of `apply_splits`, if there are splits
    refined_labels: np.ndarray  # by code


def compute_advice(
    sampler: ClusterSampler,
    structure: Structure,
    silhouettes: RowSilhouettes | None,
    ids: Any,
    n_suspects: int,
    n_exemplars: int,
) -> Advice:
    """Find the exemplars and, as far as the silhouettes and the metric allow, the other tables."""
    data, suspects, irregular = sampler.data, Suspects.create_empty(), None
    if silhouettes is not None and data.n_clusters > 1:
        irregular = IrregularClusters.from_silhouettes(data, silhouettes)
        if n_suspects:
            suspects = find_suspects(data, silhouettes, irregular, n_suspects)
    is_advised = irregular is not None and structure.has_structure is not False
    graph = CentroidGraph.from_dataset(data) if is_advised and data.metric.has_coordinates else None
    pair_tests = PairTests.create_empty() if graph is None else compare_pairs(sampler, graph)
    exemplars, splits = _inspect_clusters(sampler, graph, n_exemplars)
    splits.sort(key=lambda split: (-round(split.fraction * data.totals[split.code], 6), split.code))

    tables = _tabulate_pairs(data, pair_tests) | _tabulate_splits(data, splits, ids)
    tables["exemplars"] = _tabulate_rows({"cluster": data.clusters}, exemplars, ids)
    tables["suspects"] = Table(
        {
            "row": suspects.indices,
            "id": _get_ids(ids, suspects.indices),
            "cluster": data.clusters[suspects.codes],
            "fits_better": data.clusters[suspects.better_codes],
            "margin": suspects.margins,
            "silhouette": suspects.silhouettes,
        }
    )
    sentences, notes = [], []
    if silhouettes is None:
        notes.append("Merges, splits and suspects need the silhouette as an index.")
    elif irregular is not None and is_advised:
        is_curved = pair_tests.is_curved.sum() > _MIN_CURVED_FRACTION * len(pair_tests.pairs)
        sentences.append(describe_silhouette(silhouettes.result.score, is_curved))
        sentences += irregular.iter_sentences(data, [split.code for split in splits])
        sentences += describe_changes(tables, was_tested=bool(len(pair_tests.pairs)))
        notes += irregular.iter_notes(data)
        if graph is None:
            notes.append("Merges and splits were not assessed: they need coordinates.")
        elif (is_small := (data.sizes < MIN_MERGE_SIZE) & ~irregular.is_tiny).any():
            names = format_clusters(data.clusters[is_small])
            notes.append(f"Not tested for a merge, with under {MIN_MERGE_SIZE} rows: {names}.")
    labels = _build_label_table(data, pair_tests.pairs[pair_tests.is_merged], splits)
    return Advice(tables, sentences, notes, apply_splits(data, splits) if splits else None, labels)


def _inspect_clusters(
    sampler: ClusterSampler, graph: CentroidGraph | None, n_exemplars: int
) -> tuple[list[np.ndarray], list[Split]]:
    """Return each cluster's exemplars and, given `graph`, the splits. They share one sample."""
    data = sampler.data
    splits: list[Split] = []
    if data.n_clusters and not data.metric.has_features:
        return select_precomputed_exemplars(data, n_exemplars), splits
    exemplars = [np.zeros(0, int)] * data.n_clusters
    for clusters in sampler.iter_batches(np.arange(data.n_clusters)[:, None], _MAX_SAMPLE_ROWS):
        batch = center_rows(clusters.batch)
        selected = select_exemplars(batch, clusters.indices, n_exemplars, batch.host_mask)
        for code, indices in zip(clusters.tests, selected, strict=True):
            exemplars[code] = indices
        if graph is not None:
            splits += find_splits(data, graph, clusters, batch, n_exemplars)
    return exemplars, splits


def _tabulate_pairs(data: Dataset, tests: PairTests) -> dict[str, Table]:
    """Merges are sorted by the rows that they move, and confusable pairs by their confusion."""
    first, second = data.clusters[tests.pairs.T]
    columns = {"cluster": first, "other": second, "density": tests.densities}
    by_weight = (-data.totals[tests.pairs].min(axis=1)).argsort(kind="stable")
    by_confusion = (-tests.confusions).argsort(kind="stable")
    confusable = Table({**columns, "confusion": tests.confusions})
    return {
        "merge_candidates": Table(columns).take(by_weight[tests.is_merged[by_weight]]),
        "confusable_pairs": confusable.take(by_confusion[tests.is_confusable[by_confusion]]),
    }


def _tabulate_splits(data: Dataset, splits: list[Split], ids: Any) -> dict[str, Table]:
    labels = data.clusters[[split.code for split in splits]]
    columns = {
        "cluster": labels,
        "share": [split.fraction for split in splits],
        "density": [split.density for split in splits],
    }
    sides = {"cluster": labels.repeat(2), "side": np.tile(["larger", "smaller"], len(splits))}
    exemplars = [
        rows for each in splits for rows in (each.larger_exemplars, each.smaller_exemplars)
    ]
    return {
        "split_candidates": Table(columns),
        "split_exemplars": _tabulate_rows(sides, exemplars, ids),
    }


def _tabulate_rows(keys: dict[str, np.ndarray], groups: list[np.ndarray], ids: Any) -> Table:
    """Return a table of the row indices in `groups`, each with its group's `keys`."""
    indices, counts = np.concatenate([np.zeros(0, int), *groups]), list(map(len, groups))
    columns = {name: key.repeat(counts) for name, key in keys.items()}
    return Table({**columns, "row": indices, "id": _get_ids(ids, indices)})


def _get_ids(ids: Any, indices: np.ndarray) -> np.ndarray:
    return indices if ids is None else make_object_column(take_ids(ids, indices))


def _build_label_table(data: Dataset, merges: np.ndarray, splits: list[Split]) -> np.ndarray:
    """Return the label of each code of `apply_splits`. A merged group takes its largest's label."""
    k, table = data.n_clusters, data.labels_by_code
    components = find_connected_components(merges, k)
    by_weight = (-data.totals).argsort(kind="stable")
    largest = by_weight[np.unique(components[by_weight], return_index=True)[1]]
    merged = np.concatenate([table[largest[components]], table[k:]])
    if not splits:
        return merged
    used = table.tolist()
    is_numeric = all(isinstance(label, Real) for label in used)
    for split in splits:
        label = max(0, *used) + 1 if is_numeric else f"{used[split.code]}_2"
        while label in used:
            label = f"{label}_2"
        used.append(label)
    labels = [*merged[:k].tolist(), *used[len(table) - 1 :]]  # code k is noise
    return np.array(labels) if is_numeric or table.dtype.kind == "U" else make_object_column(labels)
