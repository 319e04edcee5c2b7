"""`find_order` on rows that were recorded from a token table."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tl_cyclic.activations import Activations
from tl_cyclic.geometry.order_documents import decorrelate_centroids
from tl_cyclic.provenance import ModelFingerprint

LABEL_COUNT = 12
WIDTH = 64
SOURCE = ModelFingerprint("synthetic", 1, WIDTH, False, False, (), True, "resid_post", True)


def as_recording(X, documents):
    keys = np.column_stack([np.full(len(X), 1), documents.astype(np.uint64)])
    return Activations(SOURCE, {0: torch.tensor(X).float()}, None, keys)


def make_mentions(rng, radius, span, document_count=120):
    """Return rows of documents that each mention `span` consecutive labels, and share an error."""
    documents = np.arange(document_count).repeat(span)
    labels = (documents + np.tile(np.arange(span), document_count)) % LABEL_COUNT
    X = rng.normal(size=(document_count, WIDTH))[documents]
    X += 0.3 * rng.normal(size=X.shape)
    angles = 2 * np.pi * labels / LABEL_COUNT
    X[:, :2] += radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return X, labels, documents


def test_find_order_rejects_ring_of_shared_documents():
    rng = np.random.default_rng(0)
    ring_counts = np.zeros(2)
    for _ in range(10):
        X, labels, documents = make_mentions(rng, radius=0, span=4)
        results = [tc.find_order(rows, labels) for rows in (X + 1, as_recording(X, documents))]
        ring_counts += [result.verdict in ("ring", "line") for result in results]
    assert ring_counts[0] >= 7  # the rows alone do show a ring
    assert ring_counts[1] <= 2


@pytest.mark.parametrize("span", [1, 4, LABEL_COUNT])
def test_find_order_finds_ring_for_any_number_of_mentions_per_document(span):
    X, labels, documents = make_mentions(np.random.default_rng(0), radius=4, span=span)
    result = tc.find_order(as_recording(X, documents), labels)
    assert result.verdict == "ring"
    assert set(np.diff(result.order) % LABEL_COUNT) in ({1}, {LABEL_COUNT - 1})


def test_find_order_resamples_documents():
    """Near copies of a mention in its document add no certainty, although independent rows do."""
    rng = np.random.default_rng(0)
    X, labels, documents = make_mentions(rng, radius=2, span=1, document_count=48)
    expected = tc.find_order(X, labels).table["certainty"].mean()
    X, labels, documents = (array.repeat(20, axis=0) for array in (X, labels, documents))
    X += 0.01 * rng.normal(size=X.shape)
    by_document = tc.find_order(as_recording(X, documents), labels).table["certainty"].mean()
    by_row = tc.find_order(X[:, ::-1], labels).table["certainty"].mean()  # not a recording
    assert by_document == pytest.approx(expected, abs=0.05)
    assert by_row > expected + 0.15


def test_find_order_has_no_certainty_with_one_document_per_label():
    rng = np.random.default_rng(0)
    labels = np.arange(LABEL_COUNT).repeat(5)
    recording = as_recording(rng.normal(size=(len(labels), WIDTH)), labels)
    assert tc.find_order(recording, labels).table["certainty"].isna().all()


def test_decorrelate_centroids_equals_mean_over_pairs_of_rows():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 4
    documents = rng.integers(8, size=40)
    X = rng.normal(size=(40, WIDTH)) + np.eye(4, WIDTH)[labels] * 5 + rng.normal(size=WIDTH)
    centroids = np.array([X[labels == label].mean(axis=0) for label in range(4)])
    products = (X - centroids.mean(axis=0)) @ (X - centroids.mean(axis=0)).T
    is_unshared = documents[:, None] != documents
    pairs = np.triu_indices(4, 1)
    expected = [
        products[np.outer(labels == first, labels == second) & is_unshared].mean()
        for first, second in zip(*pairs, strict=True)
    ]
    points = decorrelate_centroids(centroids, X, labels, documents)
    assert np.ptp((points @ points.T)[pairs] - expected) < 0.01
