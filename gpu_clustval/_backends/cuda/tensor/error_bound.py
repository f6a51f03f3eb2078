"""A row's mean distance to a cluster from rounded products, and the proof of its accuracy.

Let u be the centered row, r a centered member of the cluster, d = |u - r|, and E the weighted mean
over the members. The moments give D^2 = E[d^2] with no product, and

    E[d] = D (1 - V / 2)    for    V = E[(d / D - 1)^2].

The kernel computes V from distances d' with d'^2 = d^2 + e. Since d' - d = e / (d' + d),

    D^2 (V' - V) = E[e (1 - 2 D / (d' + d))] = E[e (1 - D / d')] - E[e^2 D / (d' (d' + d)^2)].

A pair with d'^2 <= f D^2, for the near fraction f, is recomputed and has e = 0. Over the other
pairs the kernel sums G = E[(1 - D / d')^2]. With R >= sqrt(E[e^2]) / D^2, Cauchy-Schwarz gives

    |V' - V| <= R sqrt(G) + R^2 / f^1.5.

So the error that all pairs share cancels, and the rest is scaled by the spread of the distances.

For R, split u = U + du and r = H + dr into their float16 high parts and remainders. Let s(H)^2 and
s(dr)^2 bound the largest eigenvalues of E[H H'] and E[dr dr'], and let q^2 = E|r|^4 >= (E|r|^2)^2.
The root mean square of each source of error in u.r is at most:

    one product      u.r - U.H = du.H + u.dr             |du| s(H) + |u| s(dr)
    three products   low.low, and the low parts' own     3 * 2^-22 |u| sqrt(q)
    truncation       c for each of m steps, times the    c |u| (m s(H) + sqrt(q))
                     partial sum or the largest product

e is twice their sum, plus the float32 rounding of the residuals, the norms and the last addition.
"""

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.cuda.launcher import divide_up

# Relative. A silhouette depends on two sums, and may be off by 2e-5.
ERROR_BUDGET = 1e-5
# By the number of products. With three, the bound holds for far nearer pairs.
NEAR_FRACTIONS = {1: 1 / 16, 3: 1 / 64}

_STEP_FEATURES = 16
# c. Tensor cores align a block of exact products with the accumulator, and truncate each term and
# the result. Hopper takes 16 products with 2 guard bits, and the others at least 4 with 1 (Fasi,
# Higham, Mikaitis and Pranesh, 2021; Khattak and Mikaitis, 2025).
_HOPPER_STEP_ERROR = 17 * 2.0**-25 + 2.0**-23
_STEP_ERROR = 4 * (5 * 2.0**-24 + 2.0**-23)
_TRUNCATION_MARGIN = 1.05  # covers the low terms' steps, since s(H)^2 >= E|H|^2 / 128
_SPECTRUM_MARGIN = 1.01  # covers the rounding of dr to float16, and that of G
_FLOAT32_ERROR = 1e-6  # in e, as a fraction of |u|^2 + |r|^2
_SUMMATION_ERROR = 2e-5  # of V, from at most 160 float32 additions in sequence and the root
_FIXED_ERROR = 1.2e-6  # in V, from D, from the near pairs and from the fixed point
_SAFE_SQUARES = (2.0**-70, 2.0**70)  # of D: no float32 term that matters leaves the normal range
_FIXED_POINT_SCALE, _INVALID_BIT = 2.0**44, 1 << 62  # as in kernels/tensor_sums.cu


def get_step_error(is_hopper: bool) -> float:
    return _TRUNCATION_MARGIN * (_HOPPER_STEP_ERROR if is_hopper else _STEP_ERROR)


def compute_product_error(feature_count: int, is_hopper: bool) -> float:
    """Return the largest truncation error of one dot product, as a fraction of |u| |r|."""
    return get_step_error(is_hopper) * (divide_up(feature_count, _STEP_FEATURES) + 1)


def bound_square_errors(
    terms: Array,
    spectra: Array,
    clusters: Array,
    feature_count: int,
    product_count: int,
    is_hopper: bool,
) -> Array:
    """Return R D^2 for each entry, given its row's `terms` and its index into `spectra`.

    A row of `spectra` is s(H)^2, s(dr)^2 and q^2.
    """
    xp = get_namespace(terms)
    high, low, fourth_root = (xp.sqrt(spectra) * _SPECTRUM_MARGIN).T
    deviation = xp.sqrt(fourth_root)
    step_count = divide_up(feature_count, _STEP_FEATURES)
    slopes = get_step_error(is_hopper) * (step_count * high + deviation)
    slopes += low if product_count == 1 else 3 * 2.0**-22 * deviation
    errors = xp.sqrt(terms[:, 0]) * (2 * slopes)[clusters]
    if product_count == 1:
        errors += xp.sqrt(terms[:, 3]) * (2 * high)[clusters]
    return errors + _FLOAT32_ERROR * (terms[:, 0] + fourth_root[clusters])


def compute_means(
    sums: Array, mean_squares: Array, square_errors: Array, product_count: int
) -> tuple[Array, Array]:
    """Return the mean distances from the kernel's `sums`, and which are within `ERROR_BUDGET`."""
    xp = get_namespace(sums)
    variances, spreads = (sums / _FIXED_POINT_SCALE).T
    relative = square_errors / mean_squares
    errors = relative * (xp.sqrt(spreads) + relative / NEAR_FRACTIONS[product_count] ** 1.5)
    errors += _SUMMATION_ERROR * variances + _FIXED_ERROR
    factors = 1 - variances / 2
    is_accurate = (errors <= 2 * ERROR_BUDGET * factors) & (sums[:, 1] < _INVALID_BIT)
    is_in_range = (mean_squares > _SAFE_SQUARES[0]) & (mean_squares < _SAFE_SQUARES[1])
    return xp.sqrt(mean_squares) * factors, is_accurate & is_in_range
