"""Draw the manual's figures: `python -m docs.figures.draw`.

Every score in a title is computed here, by the package. The report's figure needs chromium.
"""

import base64
import io
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Circle
from PIL import Image
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_moons

import gpu_clustval as cv
from gpu_clustval.sklearn import contingency_matrix
from tests.rendering import browser

DIRECTORY = Path(__file__).parent
# Okabe and Ito's colors, which color-blind readers can tell apart. The last is for noise.
COLORS = np.array(["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#BBBBBB"])
FOREGROUND, ACCENT = "#222222", "#D55E00"

BLOBS, LABELS = make_blobs(
    75, centers=[(0, 0), (4.6, 1.4), (10, -0.4)], cluster_std=[0.8, 0.7, 0.9], random_state=4
)
MEMBERS = [BLOBS[np.equal(LABELS, group)] for group in range(3)]
CENTROIDS = np.array([rows.mean(axis=0) for rows in MEMBERS])
EXAMPLE_ROW = np.argmax(np.where(LABELS == 0, BLOBS.sum(axis=1), -np.inf))
MOONS, MOON_LABELS = make_moons(240, noise=0.05, random_state=0)
KMEANS_LABELS = KMeans(2, random_state=0).fit_predict(MOONS)


def make_panels(count, height=2.6):
    figure, axes = plt.subplots(1, count, figsize=(8, height), layout="constrained")
    return figure, axes


def draw_points(ax, X, labels, title):
    ax.scatter(*X.T, c=COLORS[labels], s=14, linewidths=0, zorder=2)
    ax.set_title(title, fontsize=11)
    ax.set_aspect("equal")
    ax.axis("off")


def draw_lines(ax, start, ends, color, width=0.6):
    for end in np.atleast_2d(ends):
        ax.plot(*np.transpose([start, end]), color=color, linewidth=width, zorder=1)


def draw_markers(ax, points, marker="X"):
    ax.scatter(*np.atleast_2d(points).T, c=FOREGROUND, marker=marker, s=55, linewidths=0, zorder=3)


def draw_text(ax, position, text, color=FOREGROUND):
    background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    ax.text(*position, text, color=color, ha="center", va="center", fontsize=11, bbox=background)


def draw_silhouette():
    figure, ax = make_panels(1)
    value = cv.silhouette_samples(BLOBS, LABELS)[EXAMPLE_ROW]
    score = cv.silhouette_score(BLOBS, LABELS)
    draw_points(
        ax, BLOBS, LABELS, f"The black row's silhouette is {value:.2f}; the mean is {score:.2f}"
    )
    for group, name in enumerate("ab"):
        draw_lines(ax, BLOBS[EXAMPLE_ROW], MEMBERS[group], COLORS[group])
        draw_text(ax, (BLOBS[EXAMPLE_ROW] + CENTROIDS[group]) / 2, f"${name}$")
    draw_markers(ax, BLOBS[EXAMPLE_ROW], "o")
    return figure


def draw_simplified_silhouette():
    figure, ax = make_panels(1)
    score = cv.simplified_silhouette_score(BLOBS, LABELS)
    draw_points(ax, BLOBS, LABELS, f"Simplified silhouette {score:.2f}")
    for group, name in enumerate("ab"):
        draw_lines(ax, BLOBS[EXAMPLE_ROW], CENTROIDS[group], COLORS[group], 2)
        draw_text(ax, (BLOBS[EXAMPLE_ROW] + CENTROIDS[group]) / 2, f"${name}$")
    draw_markers(ax, CENTROIDS)
    draw_markers(ax, BLOBS[EXAMPLE_ROW], "o")
    return figure


def draw_davies_bouldin():
    figure, ax = make_panels(1)
    result = cv.davies_bouldin(BLOBS, LABELS)
    draw_points(
        ax, BLOBS, LABELS, f"Davies-Bouldin {result.score:.2f}; each circle's radius is $S$"
    )
    for centroid, radius in zip(result.centroids, result.scatter, strict=True):
        ax.add_patch(Circle(centroid, radius, fill=False, color=FOREGROUND))
    for pair in {frozenset(pair) for pair in enumerate(result.worst_neighbor)}:
        ends = result.centroids[sorted(pair)]
        draw_lines(ax, *ends, ACCENT, 2)
        draw_text(ax, ends.mean(axis=0), "$M$", ACCENT)
    draw_markers(ax, result.centroids)
    return figure


def draw_calinski_harabasz():
    figure, (within, between) = make_panels(2, 2)
    figure.suptitle(f"Calinski-Harabasz {cv.calinski_harabasz_score(BLOBS, LABELS):.0f}")
    draw_points(
        within, BLOBS, LABELS, f"$W$, the inertia, is {cv.inertia(BLOBS, LABELS).score:.0f}"
    )
    draw_points(between, BLOBS, LABELS, "$B$ counts each line once for each row")
    for group, centroid in enumerate(CENTROIDS):
        draw_lines(within, centroid, MEMBERS[group], COLORS[group])
    draw_lines(between, BLOBS.mean(axis=0), CENTROIDS, ACCENT, 2)
    draw_markers(within, CENTROIDS)
    draw_markers(between, CENTROIDS)
    draw_markers(between, BLOBS.mean(axis=0), "s")
    return figure


def draw_dunn():
    figure, ax = make_panels(1)
    draw_points(ax, BLOBS, LABELS, f"Dunn {cv.dunn_score(BLOBS, LABELS):.2f}")
    distances, is_same_cluster = cdist(BLOBS, BLOBS), LABELS[:, None] == LABELS
    for name, position, color in [
        ("gap", np.where(is_same_cluster, np.inf, distances).argmin(), ACCENT),
        ("diameter", np.where(is_same_cluster, distances, 0).argmax(), FOREGROUND),
    ]:
        ends = BLOBS[list(np.unravel_index(position, distances.shape))]
        draw_lines(ax, *ends, color, 2)
        draw_text(ax, ends.mean(axis=0) - [0, 0.4], name, color)
    return figure


def draw_dbcv():
    figure, axes = make_panels(2)
    for ax, labels in zip(axes, [MOON_LABELS, KMEANS_LABELS], strict=True):
        density, compactness = cv.dbcv_score(MOONS, labels), cv.silhouette_score(MOONS, labels)
        draw_points(ax, MOONS, labels, f"DBCV {density:.2f}, silhouette {compactness:.2f}")
        for group in range(2):
            rows = MOONS[labels == group]
            for i, j in zip(*minimum_spanning_tree(cdist(rows, rows)).nonzero(), strict=True):
                draw_lines(ax, rows[i], rows[j], FOREGROUND, 0.8)
    return figure


def draw_overall():
    figure, axes = make_panels(3, 1.9)
    cores = np.where(np.abs(MOONS[:, 0] - MOON_LABELS) < 0.6, MOON_LABELS, -1)
    for ax, (name, labels) in zip(
        axes,
        {"The moons": MOON_LABELS, "k-means": KMEANS_LABELS, "Mostly noise": cores}.items(),
        strict=True,
    ):
        draw_points(ax, MOONS, labels, f"{name}: {cv.overall_score(MOONS, labels):.2f}")
    return figure


def draw_agreement():
    figure, axes = make_panels(3, 3.2)
    classes = np.repeat([0, 1, 2], 30)
    candidates = {
        "Each class split in two": np.arange(90) // 15,
        "Two classes merged": np.minimum(classes, 1),
        "Random": np.random.default_rng(0).integers(6, size=90),
    }
    for ax, (name, labels) in zip(axes, candidates.items(), strict=True):
        table = contingency_matrix(classes, labels)
        ax.imshow(table, cmap="Blues", vmin=0, vmax=60, aspect="auto")
        for (i, j), count in np.ndenumerate(table):
            ax.text(j, i, count, ha="center", va="center")
        scores = {
            "ARI": cv.adjusted_rand_score,
            "AMI": cv.adjusted_mutual_info_score,
            "NMI, V-measure": cv.normalized_mutual_info_score,
            "homogeneity": cv.homogeneity_score,
            "completeness": cv.completeness_score,
            "matched accuracy": cv.matched_accuracy_score,
            "purity": cv.purity_score,
        }
        lines = [f"{index:<17}{score(classes, labels):z5.2f}" for index, score in scores.items()]
        ax.set(xticks=[], yticks=[])
        ax.set_title(name, fontsize=11)
        ax.set_xlabel("\n".join(lines), family="monospace")
    return figure


def evaluate_debian_sections():
    data = np.load(DIRECTORY.parents[1] / "examples" / "debian_packages.npz")
    return cv.evaluate(data["X"], data["section"], metric="cosine", ids=data["package"])


def draw_tutorial():
    figure, ax = make_panels(1, 4)
    cv.plot_silhouette(evaluate_debian_sections(), ax=ax)
    return figure


def capture_report():
    """Return a screenshot of the report's page, down to the end of its figures."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        page = Path(directory, "report.html")
        evaluate_debian_sections().to_html(page, title="Debian packages by section")
        with browser.start_browser(Path(directory, "profile")) as chromium:
            chromium.open(page)
            bottom = chromium.evaluate(
                "document.querySelector('.figures').getBoundingClientRect().bottom"
            )
            clip = {"x": 0, "y": 0, "width": 1180, "height": round(bottom) + 10, "scale": 1}
            return base64.b64decode(chromium.call("Page.captureScreenshot", clip=clip)["data"])


def encode_png(figure):
    image = io.BytesIO()
    figure.savefig(image, dpi=110, bbox_inches="tight")
    plt.close(figure)
    return image.getvalue()


def save_png(png, path):
    """Write the image with a palette, to keep it small."""
    with Image.open(io.BytesIO(png)) as full:
        full.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(
            path, optimize=True
        )


if __name__ == "__main__":
    for draw in [
        draw_silhouette,
        draw_simplified_silhouette,
        draw_davies_bouldin,
        draw_calinski_harabasz,
        draw_dunn,
        draw_dbcv,
        draw_overall,
        draw_agreement,
        draw_tutorial,
    ]:
        save_png(encode_png(draw()), DIRECTORY / f"{draw.__name__.removeprefix('draw_')}.png")
    save_png(capture_report(), DIRECTORY.parent / "report.png")
