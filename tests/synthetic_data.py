"""Synthetic activations with known Fourier features."""

import numpy as np


def compute_circle_features(values, periods):
    """Return the cosine and sine of each period, without the constant sine of period 2."""
    columns = []
    for period in periods:
        angles = 2 * np.pi * np.asarray(values) / period
        columns.append(np.cos(angles))
        if period != 2:
            columns.append(np.sin(angles))
    return np.asfortranarray(np.column_stack(columns))


def make_fourier_data(periods=(2, 5, 10), n_rows=300, width=32, noise=0.3, seed=0):
    """Return activations, their values, and the encoding direction of each feature."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 200, n_rows)
    features = compute_circle_features(values, periods)
    directions = rng.normal(size=(features.shape[1], width))
    # Correlated noise, so that the decoding directions differ from the encoding directions.
    errors = rng.normal(size=(n_rows, width)) @ rng.normal(size=(width, width)) / width**0.5
    return features @ directions + noise * errors + rng.normal(size=width), values, directions


def make_ring_data(period=7, rows_per_label=30, width=24, noise=0.0, seed=0):
    """Return rows on a unit circle, their labels, and an orthonormal basis, its plane first."""
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(width, width)))[0]
    labels = np.arange(period).repeat(rows_per_label)
    rows = compute_circle_features(labels, [period]) @ basis[:2]
    return rows + noise * rng.normal(size=rows.shape), labels, basis
