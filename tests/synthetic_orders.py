"""Synthetic centroids with a known shape, in their true order if they have one."""

import numpy as np

WIDTH = 64


def _sample_phases(rng, label_count):
    """Return increasing values from 0 to 1, with steps that differ by up to a factor of two."""
    steps = rng.uniform(1, 2, label_count)
    return (steps.cumsum() - steps[0]) / steps.sum()


def _embed_angles(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


def sample_ring(rng, label_count):
    """Sample an ellipse with a second harmonic."""
    angles = 2 * np.pi * _sample_phases(rng, label_count)
    ellipse = _embed_angles(angles) * [1, rng.uniform(0.7, 1)]
    return np.hstack([ellipse, rng.uniform(0, 0.5) * _embed_angles(2 * angles)])


def sample_line(rng, label_count):
    """Sample a straight line with linear or logarithmic spacing."""
    phases = _sample_phases(rng, label_count)
    return (np.log1p(9 * phases) if rng.random() < 0.5 else phases)[:, None]


def sample_horseshoe(rng, label_count):
    """Sample an arc of 180 to 270 degrees."""
    phases = _sample_phases(rng, label_count)
    return _embed_angles(rng.uniform(1, 1.5) * np.pi * phases / phases[-1])


def sample_cloud(rng, label_count):
    """Sample a Gaussian that is isotropic in 2 to 64 dimensions, or has a 1/k spectrum."""
    if rng.random() < 0.25:
        return rng.standard_normal((label_count, WIDTH)) / np.sqrt(np.arange(1, WIDTH + 1))
    return rng.standard_normal((label_count, round(2 ** rng.uniform(1, 6))))


def sample_clusters(rng, label_count):
    """Sample a mixture of 2 to 6 Gaussians."""
    cluster_count = rng.integers(2, min(6, label_count // 2) + 1)
    extra_ids = rng.integers(cluster_count, size=label_count - cluster_count)
    centers = rng.standard_normal((cluster_count, WIDTH))[np.r_[:cluster_count, extra_ids]]
    return centers + rng.uniform(0.1, 1) * rng.standard_normal((label_count, WIDTH))


def sample_tree(rng, label_count):
    """Sample the leaves of a random binary tree, with an independent offset on each branch."""
    offset = rng.uniform(0.3, 1) * rng.standard_normal(WIDTH)
    if label_count == 1:
        return offset[None]
    left_count = rng.integers(1, label_count)
    subtrees = [sample_tree(rng, left_count), sample_tree(rng, label_count - left_count)]
    return offset + np.vstack(subtrees)


def sample_saturating_line(rng, label_count):
    """Sample a straight line whose steps shrink toward one end, or toward both."""
    phases = _sample_phases(rng, label_count) - rng.choice([0, 0, 0.5])
    return np.tanh(rng.uniform(1.5, 3.5) * phases)[:, None]


def _sample_lattice(rng, label_count):
    """Return the cell centers, in the unit square, of a lattice of about `label_count` cells.

    Each side has at least 3 cells, and at most twice as many as the other. Also return the sides.
    """
    row_count = max(round(np.sqrt(label_count / rng.uniform(1, 2))), 3)
    sides = np.array([row_count, np.clip(label_count // row_count, 3, 2 * row_count)])
    return (np.indices(sides).reshape(2, -1).T + 0.5) / sides, sides


def sample_grid(rng, label_count):
    """Sample a grid: its coordinates, or its two smoothest Laplacian eigenvectors."""
    coordinates, sides = _sample_lattice(rng, label_count)
    return coordinates * sides if rng.random() < 0.5 else np.cos(np.pi * coordinates)


def sample_torus(rng, label_count):
    """Sample a lattice on the product of two circles, one with up to twice the other's radius."""
    first, second = 2 * np.pi * _sample_lattice(rng, label_count)[0].T
    return np.hstack([rng.uniform(0.5, 1) * _embed_angles(first), _embed_angles(second)])


def sample_sheet(rng, label_count):
    """Sample a jittered grid that is bent along its longer side, by up to half a turn."""
    coordinates, sides = _sample_lattice(rng, label_count)
    height, length = (coordinates * sides + rng.uniform(-0.4, 0.4, coordinates.shape)).T
    radius = sides[1] / rng.uniform(0.1, np.pi)
    return np.column_stack([height, radius * _embed_angles(length / radius)])


EXPECTED_VERDICTS = {
    sample_ring: "ring",
    sample_line: "line",
    sample_horseshoe: "line",
    sample_saturating_line: "line",
    sample_grid: "multidimensional",
    sample_torus: "multidimensional",
    sample_sheet: "multidimensional",
    sample_cloud: "unordered",
    sample_clusters: "unordered",
    sample_tree: "unordered",
}


def make_centroids(sample_shape, seed, label_count=None, noise_range=(0.05, 0.5), noise_rows=None):
    """Rotate a shape at random, and add noise whose variance is `noise_range` times the shape's.

    By default `label_count` is drawn from 7 to 30. The noise is isotropic and Gaussian, or else a
    sample of `noise_rows`.
    """
    rng = np.random.default_rng(seed)
    label_count = label_count or rng.integers(7, 31)
    points = sample_shape(rng, label_count)
    points = (points - points.mean(axis=0)) / np.sqrt(points.var(axis=0).sum())
    width = 4 * WIDTH if noise_rows is None else noise_rows.shape[1]
    rotation = np.linalg.qr(rng.standard_normal((width, points.shape[1]))).Q
    noise_variance = rng.uniform(*noise_range)
    if noise_rows is None:
        noise = rng.standard_normal((len(points), width)) / np.sqrt(width)
    else:
        noise = rng.choice(noise_rows, len(points), replace=False)
        noise = noise / np.sqrt(noise.var(axis=0).sum())
    return points @ rotation.T + np.sqrt(noise_variance) * noise + rng.standard_normal(width)
