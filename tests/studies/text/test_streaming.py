"""Streamed sums give the same fits as stored activations."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import tl_cyclic as tc
from tl_cyclic.errors import InvalidValueError, ProvenanceError
from tl_cyclic.geometry import assign_folds


@pytest.fixture
def tokens(model):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefg\n"), length)) for length in [0, 200, *[40] * 10]]
    return tc.label_tokens(
        model, texts, count=tc.tasks.count_line_characters, source=np.arange(12) // 2
    )


@pytest.mark.usefixtures("small_token_budget")
@pytest.mark.parametrize(("period", "groups"), [(None, "document"), (4, "source")])
def test_score_ridge_equals_sklearn_on_recorded_rows(model, tokens, period, groups, monkeypatch):
    monkeypatch.setattr("tl_cyclic.studies.text.streaming._MIN_BLOCK_ROWS", 100)
    tokens.table["count"] = tokens.table["count"].where(tokens.table["token"] != "a")
    sums = tc.studies.accumulate_sums(model, tokens, "count", [1, -1], groups=groups, period=period)
    rows = tokens.query("token != 'a'")
    targets = rows.table["count"].to_numpy()
    if period:
        targets = np.c_[np.cos(targets * np.pi / 2), np.sin(targets * np.pi / 2)]
    splits = PredefinedSplit(assign_folds(rows.table[groups]))
    assert list(sums) == [1, 3]
    for layer, X in tc.record(model, rows, [1, 3]).items():
        predictions = cross_val_predict(Ridge(30), X.double().numpy(), targets, cv=splits)
        expected = r2_score(targets, predictions, multioutput="variance_weighted")
        assert tc.studies.score_ridge(sums[layer], [30])[0] == pytest.approx(expected, abs=1e-4)


def test_accumulate_sums_gives_curve_with_provenance(model, tokens):
    sums = tc.studies.accumulate_sums(model, tokens, "count", 1)
    curve = tc.CurveProbe().fit_sums(sums[1])
    activations = tc.record(model, tokens, [1, 2])
    expected = tc.CurveProbe().fit(activations[1], tokens.table["count"]).predict(activations[1])
    np.testing.assert_allclose(curve.predict(activations[1]), expected, atol=1e-2)
    with pytest.raises(ProvenanceError, match="layer 1"):
        curve.predict(activations[2])


def test_accumulate_sums_rejects_invalid_labels_and_excess_memory(model, tokens, monkeypatch):
    tokens.table["missing"] = None
    tokens.table["infinite"] = np.where(tokens.table["document"] == 3, np.inf, 1)
    for label, message in {
        "size": "`label` must be one of the columns",
        "token": "numeric column",
        "missing": "None of the 600 selected tokens",
        "infinite": "infinite in document 3",
    }.items():
        with pytest.raises(InvalidValueError, match=message):
            tc.studies.accumulate_sums(model, tokens, label, 0)
    monkeypatch.setattr("tl_cyclic.studies.text.streaming._BYTES_PER_SUM", 2**40)
    with pytest.raises(InvalidValueError, match="Pass fewer `layers`"):
        tc.studies.accumulate_sums(model, tokens, "count", None)
