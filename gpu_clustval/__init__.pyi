from ._errors import BackendUnavailableError as BackendUnavailableError
from ._errors import DegenerateClusteringError as DegenerateClusteringError
from ._errors import JobTooLargeError as JobTooLargeError
from ._errors import SlowPathWarning as SlowPathWarning
from ._indices.agreement.matching import matched_accuracy_score as matched_accuracy_score
from ._indices.agreement.matching import purity_score as purity_score
from ._indices.agreement.mutual_info import adjusted_mutual_info_score as adjusted_mutual_info_score
from ._indices.agreement.mutual_info import completeness_score as completeness_score
from ._indices.agreement.mutual_info import (
    homogeneity_completeness_v_measure as homogeneity_completeness_v_measure,
)
from ._indices.agreement.mutual_info import homogeneity_score as homogeneity_score
from ._indices.agreement.mutual_info import (
    normalized_mutual_info_score as normalized_mutual_info_score,
)
from ._indices.agreement.mutual_info import v_measure_score as v_measure_score
from ._indices.agreement.pair_counting import adjusted_rand_score as adjusted_rand_score
from ._indices.calinski_harabasz import calinski_harabasz_score as calinski_harabasz_score
from ._indices.davies_bouldin import DaviesBouldinResult as DaviesBouldinResult
from ._indices.davies_bouldin import davies_bouldin as davies_bouldin
from ._indices.davies_bouldin import davies_bouldin_score as davies_bouldin_score
from ._indices.density.dbcv import DBCVResult as DBCVResult
from ._indices.density.dbcv import dbcv as dbcv
from ._indices.density.dbcv import dbcv_score as dbcv_score
from ._indices.density.dunn import dunn_score as dunn_score
from ._indices.inertia import InertiaResult as InertiaResult
from ._indices.inertia import inertia as inertia
from ._indices.lisi import LISIResult as LISIResult
from ._indices.lisi import lisi as lisi
from ._indices.neighbors import NeighborsResult as NeighborsResult
from ._indices.neighbors import nearest_neighbors as nearest_neighbors
from ._indices.overall import overall_score as overall_score
from ._indices.registry import INDICES as INDICES
from ._indices.silhouette.api import SilhouetteResult as SilhouetteResult
from ._indices.silhouette.api import silhouette as silhouette
from ._indices.silhouette.api import silhouette_samples as silhouette_samples
from ._indices.silhouette.api import silhouette_score as silhouette_score
from ._indices.silhouette.batch import batch_silhouette_score as batch_silhouette_score
from ._indices.silhouette.estimate import SilhouetteEstimate as SilhouetteEstimate
from ._indices.silhouette.estimate import estimate_silhouette as estimate_silhouette
from ._indices.simplified_silhouette import (
    simplified_silhouette_score as simplified_silhouette_score,
)
from ._rendering.table import Table as Table
from ._workflows.compare.comparison import compare as compare
from ._workflows.compare.result import Comparison as Comparison
from ._workflows.drift.alerts import Thresholds as Thresholds
from ._workflows.drift.monitor import DriftMonitor as DriftMonitor
from ._workflows.drift.results import DriftCheck as DriftCheck
from ._workflows.evaluate.evaluation import evaluate as evaluate
from ._workflows.evaluate.result import Report as Report
from ._workflows.plot import plot_drift as plot_drift
from ._workflows.plot import plot_selection as plot_selection
from ._workflows.plot import plot_silhouette as plot_silhouette
from ._workflows.plot import plot_similarity as plot_similarity
from ._workflows.selection.result import Selection as Selection
from ._workflows.selection.select_k import select_k as select_k
from ._workflows.selection.stability import Stability as Stability
from ._workflows.selection.stability import stability as stability
from ._workflows.selection.tune import Tuning as Tuning
from ._workflows.selection.tune import tune as tune

__version__: str
