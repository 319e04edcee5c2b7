"""One small object of each saved type.

`python -m tests.storage.samples` writes the fixtures of the current format version.
"""

from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader, build_letter_task
from tests.handcrafted_torus import build_torus_model, build_torus_tasks
from tests.model_factories import build_tiny_model
from tests.synthetic_data import make_fourier_data
from tests.toy_models import TASK, build_pizza_model, build_pizza_weights
from tl_cyclic.activations.file_format import FORMAT_VERSION as RECORDING_VERSION
from tl_cyclic.storage.files import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"


def build_samples(base_model):
    model = build_letter_reader(base_model)
    task = build_letter_task().sample(40)
    X, values, _ = make_fourier_data(n_rows=40, width=8)
    fourier = tc.studies.fourier_study(model, task, periods=[5], layers=[2], swept=[2, 5])
    mechanism = tc.studies.mechanism_study(model, build_letter_task().sample(80), rank=2, steps=20)
    activations = tc.record(model, task, [2])
    key = ("tutorial", "months")
    pairs = tc.minimal_pairs(["a1", "22b"], tc.strip_digits, ["x", "y"])
    ring = tc.CyclicManifold(labels=list("abc")).fit(X, np.array(list("abc"))[values % 3])
    placebo = tc.Placebo(tc.FourierEdit(fourier.probe, by=1), seed=3)
    pentagon = tc.CyclicManifold(period=5).fit(X, values % 5)
    lines = [f"{index}abcd\nefg\nhijkl\nm" for index in range(8)]
    tokens = tc.label_tokens(base_model, lines, count=tc.tasks.count_line_characters)
    return {
        "edit": tc.ManifoldEdit(ring, to="b", start="a", fraction=0.5),
        "intervention": tc.Intervention(placebo, 2)
        + mechanism.subspace.swap(activations[2][0])
        + mechanism.neurons.ablation("mean"),
        "periods": [
            tc.edits.RemovePeriods(fourier.probe),
            tc.edits.KeepPeriods(fourier.probe).placebo(),
        ],
        "X": X,
        "ridge": tc.RidgeProbe(cv=KFold(3)).fit(X, values),
        "probe": tc.FourierProbe().fit(X, values),
        "ring": ring,
        "activations": activations,
        "fourier": fourier,
        "mechanism": mechanism,
        "published": tc.PublishedStudy(
            "tiny", 2, fourier.table, {key: fourier.unedited}, {key: fourier.spectrum}, {}, None
        ),
        "transfer": tc.transfer(model, fourier.probe, fourier.test, layer=2),
        "patch": tc.studies.patch_across(model, mechanism.subspace, mechanism.subspace),
        "walk": tc.walk(model, task, layer=2, steps=3, methods="project", max_prompts=5),
        "discovery": tc.studies.discover(model, list("abcdef"), contexts="a{word}", layers=2),
        "text": tc.steer_text(model, "a", abs, gate=task.cycle, layer=2, max_new_tokens=2),
        "pairs": tc.compare_pairs(model, pairs, tc.Neurons(1)),
        "modular": tc.studies.modular_study(
            build_pizza_model(), TASK, checkpoints=[build_pizza_weights()]
        ),
        "power": tc.power_spectrum(X, values, [2, 5]),
        "chat": tc.tasks.months(offsets=[1], shots=1, chat=True),
        "ids": TASK.sample(3),
        "additions": [tc.edits.Add(X[0]), tc.edits.Project(X[:2].T, X[2])],
        "curve": tc.CurveProbe().fit(X, values),
        "tokens": tokens,
        "line": tc.studies.text_study(base_model, tokens, "count", layers=0),
        "audit": tc.studies.audit_manifold(model, task, 2, questions=["decodability", "shape"]),
        "cross_talk": tc.studies.measure_cross_talk(
            build_torus_model(base_model), build_torus_tasks(), layer=1, max_prompts=10
        ),
        "similarity": tc.compare_manifolds(pentagon, pentagon),
        "counts": tc.probes.compare_counts([5, 9], [100, 90], [0, 0], [80, 70]),
    }


def compute_outputs(objects):
    X = objects["X"]
    return {name: objects[name].transform(X) for name in ("ridge", "probe", "ring")}


if __name__ == "__main__":
    base_model = build_tiny_model("llama")
    samples = build_samples(base_model)
    tc.save(
        samples | {"outputs": compute_outputs(samples)},
        FIXTURES / f"format_{FORMAT_VERSION}.safetensors",
    )
    recording_directory = FIXTURES / f"recording_{RECORDING_VERSION}"
    if not recording_directory.exists():
        prompts = samples["fourier"].unedited.task.prompts[:2]
        tc.record(build_letter_reader(base_model), prompts, 2, folder=recording_directory)
