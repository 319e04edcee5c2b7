"""The published protocols, compared with the tutorial's prompts and with scikit-learn."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict

import tl_cyclic as tc
from tests.model_factories import N_LAYERS, build_tiny_model
from tests.synthetic_data import compute_circle_features
from tl_cyclic.studies.published.protocol_tasks import build_tutorial_tasks
from tl_cyclic.studies.published.reference import PUBLISHED_METRICS
from tl_cyclic.studies.published.study import _compute_accuracy_metrics


def test_build_tutorial_tasks_matches_published_prompts():
    tasks = build_tutorial_tasks()
    assert {name: len(task) for name, task in tasks.items()} == {
        "months": 276,
        "weekdays": 161,
        "sums to 34": 276,
        "sums to 200": 900,
    }
    assert tasks["months"].table.iloc[-1][["prompt", "answer", "total"]].tolist() == [
        "Q: What is three months after January?\nA: April\n"
        "Q: What is five months after October?\nA: March\n"
        "Q: What is twenty-three months after December?\nA:",
        " November",
        34,
    ]
    assert "five days after Saturday?\nA: Thursday\n" in tasks["weekdays"].prompts[0]
    assert tasks["sums to 34"].prompts[-1] == "12+15=27\n43+21=64\n11+23="


def test_published_study_adds_published_values_beside_any_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.model_factories.CONTEXT_LENGTH", 512)
    model = build_tiny_model(model.family)
    study = tc.studies.published_study(model, layer=2 - N_LAYERS, max_prompts=24)
    assert study.layer == 2
    table = study.table.set_index(["protocol", "task", "measure"])
    assert table["published"].count() == len(PUBLISHED_METRICS)
    assert set(table.dropna(subset="published")["published_model"]) == {"Llama-3.1-8B"}
    page = tc.report.write(study, tmp_path).read_text("utf-8")
    assert "<td>0.61</td>" in page
    assert "<th>published for Llama-3.1-8B at layer 18</th>" in page

    verdicts = study.verdicts().set_index("question")
    assert verdicts["verdict"].tolist() == ["cannot tell"] * 3 + ["not solved"] * 4
    top1 = study.accuracies["paper", "addition"].table["top1"]
    expected_bounds = binomtest(top1.sum(), len(top1)).proportion_ci(method="wilson")
    bounds = table.loc[("paper", "addition", "top-1 accuracy"), ["low", "high"]]
    assert bounds.tolist() == pytest.approx(list(expected_bounds), abs=0.03)
    assert study.settings["prompts"]

    months = study.accuracies["tutorial", "months"].task
    activations = tc.record(model, months, 2)[2].double().numpy()
    features = compute_circle_features(months.table["total"], [12])
    folds = KFold(5, shuffle=True, random_state=0)
    expected_r2 = max(
        r2_score(features, cross_val_predict(Ridge(alpha), activations, features, cv=folds))
        for alpha in np.geomspace(1e1, 1e6, 12)
    )
    assert table["yours"]["tutorial", "months", "R² at 12"] == pytest.approx(expected_r2, abs=1e-4)


def test_compute_accuracy_metrics_split_by_wrap():
    task = build_tutorial_tasks()["months"]
    start, offset = task.table["start"], task.table["offset"]
    # Correct if the answer is later in the same year, or the offset is 20.
    table = task.table.assign(top1=(start + offset <= 11) | (offset == 20))
    metrics = _compute_accuracy_metrics(("tutorial", "months"), tc.Accuracy(table, task, None))
    assert {measure: value for _, _, measure, value, *_ in metrics} == pytest.approx(
        {
            "top-1 accuracy": (66 + 12) / 276,
            "top-1 accuracy, sum does not wrap": 1,
            "top-1 accuracy, sum wraps": 0,
            "top-1 accuracy, offset beyond one cycle": 1 / 11,
        }
    )
