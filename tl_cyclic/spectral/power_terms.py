"""Split some vectors into a function of each variable and, for two, of their sum and difference.

The fit is least squares on the indicators of each term's values, so it assumes no period. On a full
cyclic grid the terms are orthogonal, and it equals the two-dimensional Fourier transform. Elsewhere
some functions fit several terms, and go to the simplest: a trend in `a + b` is a trend in `a` plus
one in `b`. What fits only the sum and the difference, such as parity, is a term of its own. These
interaction terms have their main effects removed, so on any full grid each operand has its main
effect in a two-way analysis of variance.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int, Real
from scipy import sparse
from sklearn.utils import gen_batches

from tl_cyclic.errors import InvalidValueError

from .sweep import get_harmonic_numbers

SUM = "sum"
DIFFERENCE = "difference"
EITHER = "sum or difference"
REST = "rest"
MAX_LEVELS = 4_000  # of all the terms together
_TOLERANCE = 1e-9
_CHUNK_ELEMENTS = 2**21  # converted to float64 at a time
_CHUNK_COLUMNS = 256
Matrix = Float[np.ndarray, "level column"]


@dataclass(frozen=True, eq=False)
class Term:
    """A function space over one number's levels, with a basis that is orthonormal over the rows."""

    levels: Float[np.ndarray, " level"]
    index: Int[np.ndarray, " row"]
    basis: Matrix

    @classmethod
    def from_values(cls, numbers: Float[np.ndarray, " row"]) -> Term:
        """Build the space of all zero-mean functions of `numbers`."""
        levels, index = np.unique(numbers, return_inverse=True)
        if len(levels) > MAX_LEVELS:
            raise InvalidValueError(
                f"`values` may have at most {MAX_LEVELS:,} levels, got {len(levels):,}. Round them."
            )
        root_counts = np.sqrt(np.bincount(index))[:, None]
        return cls(levels, index, np.linalg.qr(root_counts, "complete")[0][:, 1:] / root_counts)

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def compute_overlap(self, other: Term) -> Matrix:
        """Compute the inner products of the two bases over the rows."""
        shape = len(self.levels), len(other.levels)
        counts = np.bincount(self.index * shape[1] + other.index, minlength=shape[0] * shape[1])
        return self.basis.T @ counts.reshape(shape) @ other.basis

    def split(self, others: Iterable[Term]) -> tuple[Term, Term]:
        """Return the functions outside the span of `others`, and those inside it."""
        others = list(others)
        overlaps = np.hstack([self.compute_overlap(other) for other in others])
        explained, vectors = np.linalg.eigh(overlaps @ _invert_gram(others) @ overlaps.T)
        is_unique = explained < 1 - _TOLERANCE
        unique = Term(self.levels, self.index, self.basis @ vectors[:, is_unique])
        shared = Term(self.levels, self.index, self.basis @ vectors[:, ~is_unique])
        return unique, shared

    def compute_waves(
        self, periods: Float[np.ndarray, " period"]
    ) -> Float[np.ndarray, "period 2 column"]:
        """Return the coordinates of each period's cosine and sine in `basis`."""
        angles = 2 * np.pi * (self.levels / periods[:, None] % 1)
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.bincount(self.index)
        coordinates = waves.reshape(-1, len(self.levels)) @ self.basis
        return coordinates.reshape(len(periods), 2, self.size)


def _build_gram(terms: list[Term]) -> Matrix:
    return np.block([[term.compute_overlap(other) for other in terms] for term in terms])


def _invert_gram(terms: list[Term]) -> Matrix:
    return np.linalg.pinv(_build_gram(terms), _TOLERANCE, hermitian=True)


def _orthonormalize_planes(
    waves: Float[np.ndarray, "period 2 column"], row_count: int
) -> Float[np.ndarray, "period 2 column"]:
    """Return orthonormal axes for each period's plane. An axis that it lacks is zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(waves @ waves.swapaxes(1, 2))
    scales = np.where(eigenvalues > _TOLERANCE * row_count, eigenvalues, np.inf) ** -0.5
    return scales[..., None] * (eigenvectors.swapaxes(1, 2) @ waves)


def _reduce_modulo(
    numbers: Float[np.ndarray, " row"], cycle: float | None
) -> Float[np.ndarray, " row"]:
    if cycle is None:
        return numbers.round(9)
    residues = (numbers % cycle).round(9)
    return np.where(residues == np.round(cycle, 9), 0, residues)


def _find_common_cycle(first: float, second: float) -> float | None:
    """Return the greatest common divisor of two cycles, or None if they have none."""
    ratio = Fraction(first / second).limit_denominator(MAX_LEVELS)
    if abs(ratio * second - first) > _TOLERANCE * first:
        return None
    return second / ratio.denominator


class Terms:
    """The decomposition's bases. They depend only on the values, so all layers can share them.

    Args:
        variables: The values of one or two variables, by name.
        periods: The periods at which sums of squares are reported.
        cycle: One modulus for all the variables, or one for each by name. The sum and the
            difference are taken modulo the greatest common divisor.
        check_pair_count: Whether to raise if there are too few distinct pairs.

    Attributes:
        terms: The terms, by name. The variables come first.
        cycles: Each term's modulus or None, by name.
    """

    def __init__(
        self,
        variables: Mapping[str, Float[np.ndarray, " row"]],
        periods: Float[np.ndarray, " period"],
        cycle: float | Mapping[str, float] | None,
        *,
        check_pair_count: bool = True,
    ) -> None:
        self._create_terms(variables, cycle)
        self.n_rows = len(next(iter(variables.values())))
        self.unobserved_fraction = 0.0
        if len(variables) == 2:
            first, second = variables
            self._separate_terms(first, second, check_pair_count)
        terms = list(self.terms.values())
        bounds = np.cumsum([0, *(term.size for term in terms)])
        self._blocks = [slice(*pair) for pair in pairwise(bounds)]
        self._variable_count = len(variables)

        gram = _build_gram(terms)
        waves = [term.compute_waves(periods) for term in terms]
        self._corrections: list[tuple[slice, Matrix, Matrix]] = []
        for term_index in range(len(variables), len(terms)):
            main_effects = self._compute_main_effects(list(self.terms)[term_index], variables)
            if np.abs(main_effects).max() > _TOLERANCE:  # a full cyclic grid has none
                waves[term_index] = self._add_correction(
                    self._blocks[term_index], main_effects, gram, waves[term_index]
                )
        gram = self._remove_main_effects(self._remove_main_effects(gram).T)
        self._solver = np.linalg.pinv(gram, _TOLERANCE, hermitian=True)
        self._planes = [
            _orthonormalize_planes(wave, self.n_rows)
            * self.has_periods(name, periods)[:, None, None]
            for name, wave in zip(self.terms, waves, strict=True)
        ]

    def has_periods(self, name: str, periods: Float[np.ndarray, " period"]) -> np.ndarray:
        """Mark the periods that divide the cycle of the term `name`, or all if it has none."""
        cycle = self.cycles[name]
        if cycle is None:
            return np.ones(len(periods), dtype=bool)
        return ~get_harmonic_numbers(periods, cycle).isna()

    def _create_terms(
        self,
        variables: Mapping[str, Float[np.ndarray, " row"]],
        cycle: float | Mapping[str, float] | None,
    ) -> None:
        numbers = dict(variables)
        self.cycles: dict[str, float | None] = {
            name: cycle[name] if isinstance(cycle, Mapping) else cycle for name in variables
        }
        if len(variables) == 2:
            a, b = variables.values()
            if isinstance(cycle, Mapping):
                common_cycle = _find_common_cycle(*cycle.values())
            else:
                common_cycle = cycle
            if cycle is not None and common_cycle is None:  # no function of a + b is periodic
                a = b = np.zeros(len(a))
            numbers |= {SUM: a + b, DIFFERENCE: a - b}
            self.cycles |= dict.fromkeys([SUM, DIFFERENCE, EITHER], common_cycle)
        numbers = {name: _reduce_modulo(numbers[name], self.cycles[name]) for name in numbers}
        level_count = sum(len(np.unique(column)) for column in numbers.values())
        if level_count > MAX_LEVELS:
            raise InvalidValueError(
                f"`values` and their sums have {level_count:,} levels, which is over "
                f"{MAX_LEVELS:,}. Round them."
            )
        self.terms = {name: Term.from_values(column) for name, column in numbers.items()}
        for name in variables:
            if not self.terms[name].size:
                raise InvalidValueError(f"{name} has only one value, so it has no spectrum.")

    def _separate_terms(self, first: str, second: str, check_pair_count: bool) -> None:
        """Assign each function that several terms span to the simplest of them."""
        a, b, total, difference = self.terms.values()
        n_pairs = len(np.unique(a.index * len(b.levels) + b.index))
        n_possible = len(a.levels) * len(b.levels)
        min_pairs = min(2 * sum(term.size for term in self.terms.values()), n_possible)
        if check_pair_count and n_pairs < min_pairs:
            raise InvalidValueError(
                f"{n_pairs:,} distinct pairs are too few to separate {first}, {second}, their sum "
                f"and their difference. Use {min_pairs:,} pairs, or operands with fewer values."
            )
        unique_sum, shared_term = total.split([a, b])[0].split([a, b, difference])
        unique_difference = difference.split([a, b, total])[0]
        self.terms |= {SUM: unique_sum, DIFFERENCE: unique_difference, EITHER: shared_term}
        self.terms = {name: term for name, term in self.terms.items() if term.size}
        self.unobserved_fraction = 1 - n_pairs / n_possible

    def _add_correction(
        self,
        block: slice,
        main_effects: Matrix,
        gram: Matrix,
        waves: Float[np.ndarray, "period 2 column"],
    ) -> Float[np.ndarray, "period 2 column"]:
        """Store the change of basis that frees one interaction term of its main effects.

        Returns:
            The `waves`, in the new basis, which is orthonormal over the rows too.
        """
        operands = slice(len(main_effects))
        cross_products = main_effects.T @ gram[operands, block]
        products = gram[block, block] - cross_products - cross_products.T
        products += main_effects.T @ gram[operands, operands] @ main_effects
        eigenvalues, eigenvectors = np.linalg.eigh(products)
        norms = np.sqrt(eigenvalues.clip(min=_TOLERANCE))
        self._corrections.append((block, main_effects, eigenvectors / norms))
        return np.tensordot(waves, eigenvectors * norms, axes=1)

    def _compute_main_effects(
        self, name: str, variables: Mapping[str, Float[np.ndarray, " row"]]
    ) -> Float[np.ndarray, "operand_column column"]:
        """Return the main effects of a term's functions, as coordinates in the operands' bases.

        They are taken over the full grid, weighted by the operands' marginal frequencies. Taken
        over a sample's own rows, they would include its chance correlations.
        """
        a, b = list(self.terms.values())[:2]
        term = self.terms[name]
        combine = np.subtract if name == DIFFERENCE else np.add
        # `levels` are rounded, so their sums can differ from the rounded sums of the values.
        level_values = [
            variables[operand][np.unique(self.terms[operand].index, return_index=True)[1]]
            for operand in variables
        ]
        values = _reduce_modulo(combine.outer(*level_values).ravel(), self.cycles[name])
        levels = term.levels.searchsorted(values).clip(max=len(term.levels) - 1)
        weights = np.outer(np.bincount(a.index), np.bincount(b.index)).ravel() / self.n_rows
        weights[term.levels[levels] != values] = 0  # a level that no row has
        indices = np.divmod(np.arange(len(values)), len(b.levels))
        effects = []
        for operand, index in zip((a, b), indices, strict=True):
            shape = len(operand.levels), len(term.levels)
            counts = sparse.coo_array((weights, (index, levels)), shape).toarray()
            effects.append(operand.basis.T @ counts @ term.basis)
        return np.vstack(effects)

    def _remove_main_effects(self, moments: Matrix) -> Matrix:
        """Convert inner products with the terms' bases to the corrected bases, in place."""
        for block, main_effects, whitening in self._corrections:
            operand_moments = moments[: len(main_effects)]
            moments[block] = whitening.T @ (moments[block] - main_effects.T @ operand_moments)
        return moments

    def split(
        self,
        rows: Real[np.ndarray, "row unit"],
        row_indices: Int[np.ndarray, " index"] | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return sums of squares: `[unit]` in all, `[term, unit]`, and `[term, period, unit]`.

        A term's sum is its covariance with the rows, so the terms are additive. For a sample of the
        pairs, each column fits some of the residual by chance, and that amount is subtracted.

        Args:
            rows: Vectors of any real dtype. They are converted to float64 one chunk at a time.
            row_indices: The rows that the values belong to. The default is all rows.
        """
        row_indices = np.arange(len(rows)) if row_indices is None else row_indices
        parts = [
            self._split_moments(*self._accumulate_moments(rows[:, columns], row_indices))
            for columns in gen_batches(rows.shape[1], _CHUNK_COLUMNS)
        ]
        totals, by_term, by_period = (
            np.concatenate(chunks, axis=-1) for chunks in zip(*parts, strict=True)
        )
        return totals, by_term, by_period

    def _accumulate_moments(
        self, rows: Real[np.ndarray, "row unit"], row_indices: Int[np.ndarray, " index"]
    ) -> tuple[Float[np.ndarray, " unit"], Float[np.ndarray, "column unit"]]:
        """Return the centered rows' sums of squares, and their inner products with the bases."""
        terms = list(self.terms.values())
        width = rows.shape[1]
        batches = list(gen_batches(self.n_rows, _CHUNK_ELEMENTS // width))
        mean = sum(rows[row_indices[batch]].sum(axis=0, dtype=np.float64) for batch in batches)
        mean = mean / self.n_rows
        totals = np.zeros(width)
        level_sums = [np.zeros((len(term.levels), width)) for term in terms]
        for batch in batches:
            centered = rows[row_indices[batch]] - mean
            totals += np.einsum("ru,ru->u", centered, centered)
            for term, sums in zip(terms, level_sums, strict=True):
                entries = np.ones(len(centered)), term.index[batch], np.arange(len(centered) + 1)
                sums += sparse.csc_array(entries, (len(sums), len(centered))) @ centered
        moments = [term.basis.T @ sums for term, sums in zip(terms, level_sums, strict=True)]
        return totals, self._remove_main_effects(np.vstack(moments))

    def _split_moments(
        self, totals: Float[np.ndarray, " unit"], moments: Float[np.ndarray, "column unit"]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        fits = self._solver @ moments
        by_term = np.stack([(fits[block] * moments[block]).sum(axis=0) for block in self._blocks])
        ranks = np.array([term.size for term in self.terms.values()])[:, None]
        degrees_of_freedom = max(self.n_rows - 1 - ranks.sum(), 1)
        chance = self.unobserved_fraction * (totals - by_term.sum(axis=0)) / degrees_of_freedom
        by_period = []
        for planes, block in zip(self._planes, self._blocks, strict=True):
            axes = planes.reshape(-1, planes.shape[2])
            by_axis = (axes @ fits[block]) * (axes @ moments[block])
            by_axis -= np.outer(axes.any(axis=1), chance)
            by_period.append(by_axis[::2] + by_axis[1::2])
        return totals, by_term - ranks * chance, np.stack(by_period)

    def clip_squares(self, squares: Float[np.ndarray, " term"]) -> Float[np.ndarray, " term"]:
        """Make the terms' sums of squares non-negative, and preserve their total.

        A term that is correlated with another can have a negative covariance with the rows. It is
        charged to the terms of the same kind first: the operands, or their interactions.
        """
        kinds = np.split(squares, [self._variable_count])
        return _clip_to_sum(np.concatenate([_clip_to_sum(kind) for kind in kinds]), squares.sum())


def _clip_to_sum(squares: np.ndarray, total: float | None = None) -> np.ndarray:
    """Clip `squares` at zero, and rescale them to `total`, which by default is their own sum."""
    total = squares.sum() if total is None else total
    clipped = squares.clip(min=0)
    return clipped * (total / clipped.sum()) if total > 0 else np.zeros_like(squares)
