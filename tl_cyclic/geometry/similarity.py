"""Compare two rings by the Gram matrices of their centroids, which need no shared basis.

The order of a ring explains the circulant part of its Gram matrix: the part that depends only on
the number of labels between two labels. In the Fourier basis that part is the diagonal, which holds
the power of each harmonic. The off-diagonal entries are the ring's irregularities. Multiplying
harmonic `k` by `exp(2πi·k·s/n)` rotates the labels by `s`, and conjugation reflects them. Those
`2n` alignments are too few for a test of a short cycle, so the null also gives each harmonic an
independent random phase, as the surrogate data of a stationary series does.
"""

from dataclasses import dataclass
from math import factorial

import numpy as np
import pandas as pd
from jaxtyping import Complex, Float, Int
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import pdist, squareform
from sklearn.utils.validation import check_is_fitted

from tl_cyclic import plots
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, format_number, tabulate_verdicts
from tl_cyclic.settings import attach_settings

from .curve import Curve, Points
from .manifold import CyclicManifold

_DRAW_COUNT = 1999
_ELEMENTS_PER_CHUNK = 2**18
_TIE_TOLERANCE = 1e-9
_MIN_RESIDUAL_NORM = 1e-5  # relative to the Gram matrix: anything less is float32 rounding error
_PLOT_POINTS_PER_LABEL = 40


@dataclass(frozen=True, eq=False, repr=False)
class ManifoldComparison(Result):
    """The result of `compare_manifolds`.

    Attributes:
        table: Each `measure` with its `value`, and its mean under the null, `control`. "cka" is the
            linear centered kernel alignment, and "distance_correlation" is the Pearson correlation
            of the distances between labels. The `p_value` of both is over permutations of the
            labels. "residual_correlation" compares the Gram matrices without the part that the
            order explains, and its `p_value` is over random phases of the harmonics.
        harmonics: Each `harmonic`'s share of the variance of the `first` and the `second` ring.
        alignment_rank: The rank of the true alignment by "residual_correlation", among all the
            rotations and reflections of the labels. The best is 1.
        labels: The labels in order.
        points: Both rings' centroids, `[2, label, axis]`, scaled to unit norm. The second is
            rotated onto the principal axes of the first by orthogonal Procrustes.
        alpha: The significance level of the verdicts.
    """

    table: pd.DataFrame
    harmonics: pd.DataFrame
    alignment_rank: int
    labels: np.ndarray
    points: Float[np.ndarray, "2 label axis"]
    alpha: float

    def verdicts(self) -> pd.DataFrame:
        """Return whether the rings agree at all, and whether they agree beyond their order."""
        cka, _, residual = self.table.to_dict("records")
        label_count = len(self.labels)
        alignment_count = 2 * label_count
        agreement = "agree" if cka["p_value"] <= self.alpha else "not detected"
        # Every rotation and reflection of a regular ring ties with the true alignment.
        if cka["p_value"] > self.alpha and alignment_count / factorial(label_count) > self.alpha:
            agreement = CANNOT_TELL
        is_best = self.alignment_rank <= max(1, self.alpha * alignment_count)
        beyond_order = "agree" if is_best and residual["p_value"] <= self.alpha else "not detected"
        residual_detail = (
            f"Without what the order explains, the Gram matrices have a correlation of "
            f"{residual['value']:.2f} (p = {format_number(residual['p_value'])} against random "
            f"phases), and the true alignment ranks {self.alignment_rank} of {alignment_count} "
            "rotations and reflections."
        )
        if np.isnan(residual["value"]):
            beyond_order = CANNOT_TELL
            residual_detail = "The order explains all of one ring, so no residual can be compared."
        cka_detail = (
            f"The CKA is {cka['value']:.2f}, against {cka['control']:.2f} for shuffled labels "
            f"(p = {format_number(cka['p_value'])}). Any two rings in the same order pass this."
        )
        rows = [
            ("agreement", cka, agreement, cka_detail),
            ("beyond order", residual, beyond_order, residual_detail),
        ]
        return tabulate_verdicts(
            Verdict(question, row["value"], control=row["control"], verdict=verdict, detail=detail)
            for question, row, verdict, detail in rows
        )

    def summary(self) -> str:
        """Return one line for each verdict."""
        rows = self.verdicts().itertuples()
        return "\n".join(f"{row.question}: {row.verdict}. {row.detail}" for row in rows)

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the first ring in its principal plane, and the second after it is aligned."""
        label_count = len(self.labels)
        parameters = np.linspace(0, label_count, _PLOT_POINTS_PER_LABEL * label_count + 1)
        first, second = (
            plots.Outline(points, self.labels, Curve(points)(parameters)) for points in self.points
        )
        no_rows = first.centroids[:0]
        return plots.plot_ring(first, no_rows, np.empty(0), {}, {"second, aligned": second}, ax)


@attach_settings
def compare_manifolds(
    first: CyclicManifold, second: CyclicManifold, *, alpha: float = 0.05, seed: int = 0
) -> ManifoldComparison:
    """Compare the same ring in two models, layers or tasks, of any widths.

    Any two rings with the same order of labels agree far above chance. A second test therefore asks
    whether they also share irregularities, such as a gap before the weekend.

    Args:
        first, second: Fitted closed manifolds with the same labels in the same cyclic order.
        alpha: The significance level of both verdicts.
        seed: The seed of the permutations and the random phases.

    Example:
        >>> angles = 2 * np.pi * np.arange(7) / 7
        >>> circle = np.column_stack([np.cos(angles), np.sin(angles)])
        >>> first = tc.CyclicManifold().fit(circle, range(7))
        >>> second = tc.CyclicManifold().fit(np.tile(circle, 3), range(7))
        >>> tc.compare_manifolds(first, second).verdicts()["verdict"].tolist()
        ['agree', 'cannot tell']

    References:
        Kornblith et al. 2019, on centered kernel alignment (arXiv 1905.00414).
    """
    if not 1 / (_DRAW_COUNT + 1) <= alpha < 1:
        raise InvalidValueError(
            f"`alpha` must be at least {1 / (_DRAW_COUNT + 1)} and below 1; got {alpha}."
        )
    points = _align_points(first, second)
    grams = points @ points.mT
    distances = np.array([squareform(pdist(ring)) for ring in points])
    rng = np.random.default_rng(seed)
    label_count = len(first.classes_)
    identity = np.arange(label_count)
    orders = np.vstack([identity, rng.permuted(np.tile(identity, (_DRAW_COUNT, 1)), axis=1)])
    is_pair = identity[:, None] != identity
    centered_distances = is_pair * (distances - distances[:, is_pair].mean(axis=1)[:, None, None])
    transforms = np.fft.fft(points, axis=1, norm="ortho")
    spectra = transforms @ transforms.conj().mT
    residual_null, alignments = _correlate_residuals(spectra, rng)
    statistics = {
        "cka": _correlate_permuted(grams, grams, orders),
        "distance_correlation": _correlate_permuted(centered_distances, distances, orders),
        "residual_correlation": np.r_[alignments[0], residual_null],
    }
    table = pd.DataFrame(
        [
            (measure, values[0], values[1:].mean(), _get_rank(values) / len(values))
            for measure, values in statistics.items()
        ],
        columns=["measure", "value", "control", "p_value"],
    )
    table["p_value"] = table["p_value"].where(table["value"].notna())
    folded_harmonics = np.minimum(identity, label_count - identity)
    power = pd.DataFrame(spectra.diagonal(axis1=1, axis2=2).real.T, columns=["first", "second"])
    harmonics = power.groupby(folded_harmonics).sum()[1:].rename_axis("harmonic").reset_index()
    return ManifoldComparison(
        table, harmonics, _get_rank(alignments), first.classes_, points, alpha
    )


def _align_points(
    first: CyclicManifold, second: CyclicManifold
) -> Float[np.ndarray, "2 label axis"]:
    """Validate the manifolds, and return `ManifoldComparison.points`."""
    for name, manifold in {"first": first, "second": second}.items():
        if not isinstance(manifold, CyclicManifold):
            raise InvalidTypeError(
                f"`{name}` must be a fitted CyclicManifold; got a {type(manifold).__name__}."
            )
        check_is_fitted(manifold)
        if not manifold.curve_.closed:
            raise InvalidValueError(f"`{name}` must be a closed manifold; got closed=False.")
    label_count = len(first.classes_)
    indices = pd.Index(second.classes_).get_indexer(first.classes_)
    steps = set((np.diff(indices) % label_count).tolist())
    has_same_labels = len(second.classes_) == label_count and indices.min() >= 0
    if not has_same_labels or steps not in ({1}, {label_count - 1}):
        raise InvalidValueError(
            "`first` and `second` must have the same labels in the same cyclic order; got "
            f"{first.classes_.tolist()!r:.100} and {second.classes_.tolist()!r:.100}."
        )
    rings: list[Points] = [first.curve_.points, second.curve_.points[indices]]
    axis_count = max(ring.shape[1] for ring in rings)
    reference, other = (
        np.pad(ring / np.linalg.norm(ring), ((0, 0), (0, axis_count - ring.shape[1])))
        for ring in (ring.astype(np.float64) for ring in rings)
    )
    return np.stack([reference, other @ orthogonal_procrustes(other, reference)[0]])


def _compute_norm_product(residuals: np.ndarray, matrices: np.ndarray) -> float:
    """Multiply the two `residuals`' norms. The result is NaN if one is only rounding error."""
    norms = np.linalg.matrix_norm(residuals)
    is_defined = (norms > _MIN_RESIDUAL_NORM * np.linalg.matrix_norm(matrices)).all()
    return float(norms.prod()) if is_defined else np.nan


def _correlate_permuted(
    centered: Float[np.ndarray, "2 label label"],
    matrices: Float[np.ndarray, "2 label label"],
    orders: Int[np.ndarray, "order label"],
) -> Float[np.ndarray, " order"]:
    """Return the cosine of the two `centered` matrices, with the second's labels in each order."""
    first, second = centered
    chunk_count = min(1 + len(orders) * first.size // _ELEMENTS_PER_CHUNK, len(orders))
    products = [
        np.tensordot(second[chunk[:, :, None], chunk[:, None]], first)
        for chunk in np.array_split(orders, chunk_count)
    ]
    return np.concatenate(products) / _compute_norm_product(centered, matrices)


def _correlate_residuals(
    spectra: Complex[np.ndarray, "2 harmonic harmonic"], rng: np.random.Generator
) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, " alignment"]]:
    """Correlate the off-diagonal parts of `spectra` under random phases, and in every alignment.

    The first alignment is the true one.
    """
    label_count = spectra.shape[1]
    harmonics = np.arange(label_count)
    residuals = spectra * (harmonics[:, None] != harmonics)
    norm_product = _compute_norm_product(residuals, spectra)

    def correlate_phases(phases: Float[np.ndarray, "draw harmonic"]) -> np.ndarray:
        """Return the correlations `[2, draw]`, without and with a reflection."""
        factors = np.exp(1j * phases)
        products = residuals[0].conj() * np.stack([residuals[1], residuals[1].conj()])
        return np.vecdot(factors, factors @ products).real / norm_product

    # Real centroids need opposite phases at harmonics k and n − k, so that of n/2 is 0 or π.
    phases = rng.uniform(0, 2 * np.pi, (_DRAW_COUNT, label_count))
    phases -= phases[:, -harmonics]
    if label_count % 2 == 0:
        phases[:, label_count // 2] = np.pi * rng.integers(2, size=_DRAW_COUNT)
    null = np.where(rng.random(_DRAW_COUNT) < 0.5, *correlate_phases(phases))
    rotations = 2 * np.pi * np.outer(harmonics, harmonics) / label_count
    return null, correlate_phases(rotations).ravel()


def _get_rank(values: Float[np.ndarray, " draw"]) -> int:
    """Return the number of `values` that are not below the first, which includes the first."""
    return int(np.count_nonzero(~(values < values[0] - _TIE_TOLERANCE)))
