"""Tests of the modular study on handcrafted and trained toy models."""

import gc
import json
import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy.stats import binomtest, ttest_1samp
from sklearn.decomposition import PCA
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.toy_models import (
    CONFIG,
    KEY_HARMONICS,
    MODULUS,
    TASK,
    build_pizza_model,
    build_pizza_weights,
    get_trained_toy,
)
from tl_cyclic.cli import app
from tl_cyclic.studies.modular import modular_study
from tl_cyclic.tasks import modular_addition

PAIR_INDICES = np.arange(MODULUS**2)
STARTS, OFFSETS = np.divmod(PAIR_INDICES, MODULUS)
ANSWERS = (STARTS + OFFSETS) % MODULUS


@cache
def get_pizza_study():
    return modular_study(build_pizza_model(), TASK)


@cache
def get_memorizing_toy():
    return tc.studies.train_toy(TASK, steps=100)


def compute_reference_losses(logits):
    return -torch.tensor(logits).log_softmax(1).numpy()[PAIR_INDICES, ANSWERS]


def test_modular_study_recovers_handcrafted_pizza_circuit():
    study = get_pizza_study()
    assert (study.frequencies, study.algorithm) == (KEY_HARMONICS, "pizza")
    assert (study.gradient_symmetricity, study.circularity) == pytest.approx((1, 1), abs=1e-3)
    embedding_power = study.table.set_index("harmonic")["embedding"][KEY_HARMONICS]
    assert embedding_power.tolist() == pytest.approx([0.5] * 2)
    assert study.neurons["harmonic"].tolist() == np.repeat(KEY_HARMONICS, 32).tolist()
    top1 = study.steering.table["top1"]
    assert top1[0] > 0.9 > 0.2 > top1[1]
    assert study.measures["restricted_control"] > 2.5 > 1 > study.restricted_loss


def test_modular_study_verdicts_confirm_handcrafted_pizza_circuit():
    study = get_pizza_study()
    verdicts = study.verdicts()
    expected = ["solved", "found", "sufficient", "necessary", "steers", "pizza"]
    assert verdicts["verdict"].tolist() == expected
    assert verdicts["low"].notna().tolist() == [False] * 4 + [True] * 2
    assert study.settings["thresholds"]["min_circularity"] == 0.995
    swapped = {"restricted_loss": study.excluded_loss, "excluded_loss": study.restricted_loss}
    verdicts = replace(study, measures=study.measures | swapped, n_pairs=100).verdicts()
    assert verdicts["verdict"][2:4].tolist() == ["not sufficient", "not necessary"]
    assert verdicts["low"][0] == pytest.approx(binomtest(100, 100).proportion_ci(0.95, "wilson")[0])


def test_modular_study_verdicts_report_memorization():
    toy = get_memorizing_toy()
    verdicts = modular_study(toy.model, TASK, train=toy.train).verdicts()
    assert verdicts["verdict"].tolist() == ["memorizes", "none", "cannot tell"]


@pytest.mark.parametrize(
    ("values", "algorithm", "finding"),
    [
        ((0.29, 0.99, 0.996, 1.0), "pizza", "indicates the “pizza”"),
        ((0.51, 0.3, 0.996, 1.0), "clock", "indicates the “clock”"),
        ((0.45, 0.3, 1.0, 1.0), "unclear", "a clock needs them above 0.5"),
        ((0.9, 0.996, 1.0, 1.0), "unclear", "Gradient symmetricity is 0.996"),
        ((0.1, 0.3, 1.0, 1.0), "unclear", "symmetricity above 0.98"),
        ((0.9, 0.3, 0.97, 1.0), "unclear", "both need circular embeddings"),
        ((0.1, 1.0, 1.0, 0.98), "unclear", "accuracy is below 99%"),
        ((np.nan, 1.0, 1.0, 1.0), "unclear", "requires addition on every pair"),
        ((0.1, np.nan, np.nan, 1.0), "unclear", "was not measured"),
    ],
)
def test_modular_study_algorithm_follows_thresholds(values, algorithm, finding):
    study = get_pizza_study()
    names = ("distance_irrelevance", "gradient_symmetricity", "circularity", "accuracy")
    study = replace(study, measures=study.measures | dict(zip(names, values, strict=True)))
    assert study.algorithm == algorithm
    assert finding in study.summary()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modular_study_symmetricity_and_circularity_match_autograd_and_pca(mode):
    modulus = 10
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tc.lens.toy_model(CONFIG | {"n_layers": 2, "initializer_range": 0.3})
    task = modular_addition(modulus, equals=MODULUS)
    with mode():
        study = modular_study(model, task)
    assert all(weight.grad is None for weight in model.parameters())

    inputs = []

    def capture_input(activation, hook):
        inputs.append(activation.detach().requires_grad_())
        return inputs[0]

    rng = np.random.default_rng(0)
    tokens = torch.tensor(task.prompts)[rng.permutation(len(task))]
    logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_resid_pre", capture_input)])
    selected = logits[range(len(task)), -1, rng.integers(modulus, size=len(task))]
    (gradients,) = torch.autograd.grad(selected.sum(), inputs)
    cosines = torch.cosine_similarity(gradients[:, 0], gradients[:, 1])
    assert study.gradient_symmetricity == pytest.approx(cosines.mean().item(), abs=1e-4)

    bounds = [study.measures[f"gradient_symmetricity_{end}"] for end in ("low", "high")]
    expected_bounds = ttest_1samp(cosines.numpy(), 0).confidence_interval()
    assert bounds == pytest.approx(expected_bounds, abs=1e-4)

    components = PCA(4).fit_transform(model.W_E[:modulus].detach().double().numpy())
    power = np.abs(np.fft.fft(components, axis=0)) ** 2
    peaks = np.max([power[list({k, modulus - k})].sum(axis=0) for k in range(1, 6)], axis=0)
    assert study.circularity == pytest.approx(np.mean(peaks / power.sum(axis=0)), abs=1e-3)


def test_modular_study_findings_report_first_step_below_loss_threshold():
    losses = {"train_loss": [3, 1, 0], "restricted_loss": [3, 3, 1], "test_loss": [3, 3, 3]}
    study = replace(get_pizza_study(), progress=pd.DataFrame({"step": [0, 50, 90]} | losses))
    expected = "at step 50 for the training loss and at step 90 for the restricted loss."
    assert expected in study.findings()[-1]


def test_modular_study_measures_match_forward_pass_and_numpy_fft():
    model, train = get_trained_toy()
    study = modular_study(model, TASK, train=train)
    with torch.no_grad():
        logits, activations = model.run_with_cache(torch.tensor(TASK.prompts))
    logits = logits[:, -1].double().numpy()
    spectrum = np.fft.fft2(logits.reshape(MODULUS, MODULUS, MODULUS), axes=(0, 1))
    key_mask = np.zeros((MODULUS, MODULUS, 1))
    for k in study.frequencies:
        key_mask[[k, -k], [k, -k]] = 1
    projection = np.fft.ifft2(spectrum * key_mask, axes=(0, 1)).real.reshape(-1, MODULUS)

    train_mask = np.isin(PAIR_INDICES, train.table.eval(f"start * {MODULUS} + offset"))
    correct_logits = logits[PAIR_INDICES, ANSWERS]
    distances = (STARTS - OFFSETS) % MODULUS
    deviations = [correct_logits[distances == distance].std() for distance in range(MODULUS)]
    expected = {
        "train_loss": compute_reference_losses(logits)[train_mask].mean(),
        "test_loss": compute_reference_losses(logits)[~train_mask].mean(),
        "restricted_loss": compute_reference_losses(projection + logits.mean(0)).mean(),
        "excluded_loss": compute_reference_losses(logits - projection)[train_mask].mean(),
        "distance_irrelevance": np.mean(deviations) / correct_logits.std(),
    }
    assert study.frequencies
    assert {name: study.measures[name] for name in expected} == pytest.approx(expected, rel=1e-3)

    neurons = activations["blocks.0.mlp.hook_post"][:, -1].double().numpy()
    neurons = neurons.reshape(MODULUS, MODULUS, -1)
    power = np.abs(np.fft.fft2(neurons - neurons.mean((0, 1)), axes=(0, 1))) ** 2
    harmonic_power = [power[np.ix_([0, k, -k], [0, k, -k])].sum((0, 1)) for k in range(1, 12)]
    active_neurons = study.neurons.dropna()["neuron"]
    fractions = np.max(harmonic_power, axis=0)[active_neurons] / power.sum((0, 1))[active_neurons]
    assert study.neurons["share"][active_neurons].to_numpy() == pytest.approx(fractions, abs=1e-3)


@pytest.mark.parametrize("is_train_known", [True, False])
def test_modular_study_finds_no_key_frequencies_in_memorizing_model(is_train_known, tmp_path):
    toy = get_memorizing_toy()
    train = toy.train if is_train_known else None
    checkpoints = list(toy.checkpoints.items())[::10]
    study = modular_study(toy.model, TASK, train=train, checkpoints=checkpoints)
    assert (study.frequencies, study.algorithm, study.steering) == ([], "unclear", None)
    page = tc.report.write(study, tmp_path).read_text("utf-8")
    assert ("has only memorized" if is_train_known else "at most has memorized") in page


@pytest.mark.filterwarnings("ignore::tl_cyclic.errors.PlainBatchesWarning")
def test_modular_study_rejects_peaks_that_answers_do_not_depend_on():
    is_memorized = torch.rand(MODULUS, MODULUS, generator=torch.Generator().manual_seed(0)) < 0.8

    def add_lookup_table(module, inputs, logits):
        starts, offsets = inputs[0].T[:2]
        one_hot = torch.nn.functional.one_hot((starts + offsets) % MODULUS, MODULUS)
        return logits + 100 * (one_hot * is_memorized[starts, offsets, None])[:, None]

    model = build_pizza_model()
    model.register_forward_hook(add_lookup_table)
    study = modular_study(model, TASK)
    assert study.measures["accuracy"] > 0.9
    assert study.table["logits"].max() > 10 * study.table["logits"].median()
    assert study.frequencies == []


def test_modular_study_holds_one_checkpoint_at_a_time_and_restores_weights():
    model = build_pizza_model()
    original_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    references = []

    def has_live_checkpoint():
        return any(reference() is not None for reference in references)

    def generate_checkpoints():
        for scale in (0.0, 0.1, 1.0):
            if has_live_checkpoint():
                gc.collect()
            assert not has_live_checkpoint()
            weights = build_pizza_weights()
            weights["unembed.W_U"] *= scale
            references.append(weakref.ref(weights["embed.W_E"]))
            yield tc.lens.toy_model(CONFIG, weights) if scale == 0.1 else weights
            del weights

    study = modular_study(model, TASK, checkpoints=generate_checkpoints())
    losses = study.progress["restricted_loss"]
    assert losses[0] == pytest.approx(np.log(MODULUS))
    assert losses[0] > losses[1] > losses[2] == pytest.approx(study.restricted_loss)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, original_weights[name])


@pytest.mark.parametrize(
    ("task", "train", "message"),
    [
        (modular_addition(19, equals=MODULUS), None, "adds modulo 23, not 19"),
        (modular_addition(29), None, "modulo 29, has ids outside the vocabulary"),
        (modular_addition(MODULUS, 24), None, "outside the vocabulary, 0 to 23, such as 24"),
        (tc.tasks.months(), None, "made of token ids.*got text prompts"),
        (TASK, modular_addition(MODULUS), "`train` must be a subset of `task`"),
    ],
    ids=["modulus", "answer-ids", "prompt-ids", "text", "train"],
)
def test_modular_study_rejects_invalid_task(task, train, message):
    with pytest.raises(ValueError, match=message):
        modular_study(build_pizza_model(), task, train=train)


def test_modular_study_rejects_invalid_checkpoints():
    model = build_pizza_model()
    wider_model = tc.lens.toy_model(CONFIG | {"d_model": 24})
    with pytest.raises(ValueError, match="Checkpoint 0 does not match the model's shape"):
        modular_study(model, TASK, checkpoints=[wider_model])
    with pytest.raises(ValueError, match="Checkpoint 5 does not match the model's shape"):
        modular_study(model, TASK, checkpoints={5: wider_model.state_dict()})
    with pytest.raises(TypeError, match="got a single state dict"):
        modular_study(model, TASK, checkpoints=model.state_dict())


def test_modular_study_agrees_with_other_studies_on_trained_toy(tmp_path):
    model, _ = get_trained_toy()
    study = modular_study(model, TASK)
    subspace = tc.find_subspace(model, TASK, layer=0, rank=16, steps=30)
    writers = tc.find_neurons(model, subspace, threshold=0.5).table.dropna()
    neurons = writers.merge(study.neurons, on="neuron")
    tuned_neurons = neurons[neurons["share_y"] > 0.85]  # the others have no dominant frequency
    assert subspace.accuracy > 0.9 > 0.2 > subspace.scores["random"]
    assert len(tuned_neurons) > 10
    assert np.isclose(tuned_neurons["period_x"], tuned_neurons["period_y"]).mean() > 0.9

    activations = tc.record(model, TASK, 0)[0]
    periods = [MODULUS / harmonic for harmonic in study.frequencies]
    probe = tc.FourierProbe(periods).fit(activations, TASK.table["total"])
    attribution = tc.attribute(model, TASK, probe, trace="L0H0")
    assert attribution.leading(1) == ["L0MLP"]
    assert {"start", "offset"} <= set(attribution.tokens["token"])

    # The circle of harmonic k orders the numbers in steps of the inverse of k modulo MODULUS.
    features = tc.FourierProbe(periods[:1]).fit_transform(activations, STARTS + OFFSETS)
    ordering = tc.find_order(features, ANSWERS)
    assert ordering.verdict == "ring"
    assert set(np.diff(ordering.order) * study.frequencies[0] % MODULUS) in ({1}, {MODULUS - 1})

    walk = tc.walk(model, TASK, layer=0, steps=4, max_prompts=20, methods="project")
    fourier = tc.studies.fourier_study(model, TASK)
    mechanism = tc.studies.mechanism_study(model, TASK, rank=8, steps=5)
    assert walk.table["end"][0] > 0.9
    assert fourier.table["top1"][0] == pytest.approx(study.steering.table["top1"][0], abs=0.15)
    assert fourier.table["top1"][0] > 10 / MODULUS
    for result in (walk, fourier, mechanism):
        tc.report.write(result, tmp_path)
        assert tc.load(tmp_path / "result.safetensors").table.equals(result.table)


@pytest.mark.parametrize(
    "fields", [{}, {"attn_only": True}, {"normalization_type": "LN", "n_layers": 2}]
)
def test_task_of_token_ids_matches_forward_pass(fields, tmp_path):
    model = tc.lens.toy_model(CONFIG | {"initializer_range": 0.5, "seed": 0} | fields)
    prompts = [[3, 5, MODULUS], np.array([1, 2]), [4]]
    table = pd.DataFrame({"prompt": prompts, "answer": [8, 3, 4], "start_token": 0})
    tc.save(tc.Task(table, labels=range(MODULUS)), tmp_path / "task.safetensors")
    task = tc.load(tmp_path / "task.safetensors")
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([ids]))[0, -1] for ids in task.prompts])
        activations = model.run_with_cache(torch.tensor([[3], [1], [4]]))[1]
    first_tokens = activations["blocks.0.hook_resid_post"][:, 0]
    expected = logits.softmax(1)[range(3), [8, 3, 4]].tolist()
    assert tc.accuracy(model, task).table["probability"].tolist() == pytest.approx(expected, 1e-3)
    assert torch.allclose(tc.lens.logits(model, task), logits, atol=1e-3)
    assert torch.allclose(tc.record(model, task, 0, position="start")[0], first_tokens, atol=1e-4)
    study = modular_study(model, TASK)
    assert study.frequencies == []
    assert study.neurons.empty == ("attn_only" in fields)


def test_modular_command_reads_weights_checkpoints_and_training_pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("final", "step20", "step100"):
        save_file(build_pizza_weights(), f"{name}.safetensors")
    (tmp_path / "final.json").write_text(json.dumps(CONFIG | {"dtype": "torch.float32"}))
    (tmp_path / "train.csv").write_text("A;B\n" + "".join(f"{a};3\n" for a in range(MODULUS)))
    arguments = ["modular", "--weights", "final.safetensors", "--train", "train.csv"]
    arguments += ["--checkpoint", "step100.safetensors", "--checkpoint", "step20.safetensors"]
    arguments += ["--out", "out"]
    result = CliRunner().invoke(app, arguments)
    assert "key frequencies are 7 and 3" in result.output
    assert f"on {MODULUS**2 - 23} held-out pairs" in result.output
    assert pd.read_csv("out/progress.csv")["step"].tolist() == [20, 100]

    (tmp_path / "final.json").write_text(json.dumps(CONFIG | {"d_mlp": 32}))
    assert "does not match the model's shape" in CliRunner().invoke(app, arguments).output
