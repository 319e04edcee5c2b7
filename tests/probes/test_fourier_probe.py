"""`FourierProbe` recovers synthetic Fourier features, and validates its input."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_fourier_data
from tl_cyclic.probes import check_separable


def test_fourier_probe_equals_ridge_on_nonconstant_features():
    X, values, _ = make_fourier_data()
    probe = tc.FourierProbe((10, 2, 5), alphas=[3.0]).fit(X, values)
    expected = Ridge(3.0).fit(X, compute_circle_features(values, (2, 5, 10))).predict(X)
    assert list(probe.get_feature_names_out()) == ["cos_2", "cos_5", "sin_5", "cos_10", "sin_10"]
    assert_allclose(probe.transform(X), expected, atol=1e-9)


def test_fourier_probe_patterns_recover_encoding_directions():
    X, values, directions = make_fourier_data(n_rows=5000)
    probe = tc.FourierProbe().fit(X, values)
    assert_allclose(probe.patterns_, directions, atol=0.05)
    assert np.corrcoef(probe.coef_[0], directions[0])[0, 1] < 0.9


def test_fourier_probe_predicts_held_out_values_modulo_periods():
    X, values, _ = make_fourier_data()
    probe = tc.FourierProbe().fit(X[:200], values[:200])
    assert (probe.predict(X[200:]) % 10 == values[200:] % 10).all()
    assert probe.score(X[200:], values[200:]) > 0.95
    assert probe.score(X[200:], values[200:] + 1) < 0


def test_fourier_probe_scores_single_held_out_value():
    X, values, _ = make_fourier_data()
    is_seven = values % 10 == 7
    probe = tc.FourierProbe().fit(X[~is_seven], values[~is_seven])
    assert probe.score(X[is_seven], values[is_seven]) > 0.95
    assert probe.score(X[is_seven], values[is_seven] + 3) < 0


def test_fourier_probe_grid_search_selects_true_period():
    X, values, _ = make_fourier_data(periods=(7,))
    pipeline = make_pipeline(StandardScaler(), tc.FourierProbe())
    search = GridSearchCV(pipeline, {"fourierprobe__periods": [(6,), (7,), (8,)]}).fit(X, values)
    assert search.best_params_ == {"fourierprobe__periods": (7,)}


def test_row_sketch_matches_only_training_rows_after_rounding():
    X, values, _ = make_fourier_data()
    X[::2] += 1e4  # two distant clusters, as from two templates
    sketch = tc.FourierProbe().fit(X[:200], values[:200]).fingerprints_
    assert sketch.match(X.astype(np.float32)).tolist() == [True] * 200 + [False] * 100


@pytest.mark.parametrize(
    ("periods", "values", "message"),
    [
        ((2, 5), np.full(300, 7), "constant"),
        ((2, 5), 5 * np.arange(300), "constant modulo 5"),
        ((0, 5), np.arange(300), "positive"),
        ((), np.arange(300), "one or more"),
        ((2,), np.array(["May", "June"] * 150), "must be numbers"),
    ],
)
def test_fourier_probe_rejects_invalid_input(periods, values, message):
    with pytest.raises(ValueError, match=message):
        tc.FourierProbe(periods).fit(make_fourier_data()[0], values)


def test_check_separable_suggests_separating_period():
    check_separable(range(10), (2, 5, 10))
    with pytest.raises(ValueError, match=r"cannot tell 1 from 11.*period 20"):
        check_separable(range(1, 13), (2, 5, 10))
    check_separable(range(1, 13), (2, 5, 10, 20))
    with pytest.raises(ValueError, match="period 30"):
        check_separable(range(24), (2, 5, 10))
    check_separable(range(24), (2, 5, 10, 30))


def test_fourier_probe_fit_imports_neither_torch_nor_transformer_lens():
    script = (
        "import sys, numpy as np, tl_cyclic as tc;"
        "repr(tc.FourierProbe().fit(np.eye(20), range(20)).anywhere()); tc.tasks.months();"
        "print({'torch', 'transformer_lens', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
