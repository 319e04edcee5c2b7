"""Each job on CUDA or MPS, real or simulated, against the same job on the CPU."""

from unittest.mock import Mock

import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.handcrafted_models import (
    PLANE,
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import (
    WIDTH,
    assert_close,
    build_tiny_model,
    is_bridge,
    parametrize_models,
)
from tests.synthetic_data import make_fourier_data
from tl_cyclic.engine import Job, budget
from tl_cyclic.engine.budget import TokenBudget
from tl_cyclic.probes import design
from tl_cyclic.stats import rates


@pytest.fixture
def device_model(model, device):
    return device.move_model(build_tiny_model(model.family))


@pytest.mark.parametrize("width", [400, 32], ids=["wide", "tall"])
def test_sweep_and_fourier_probe_match_cpu(width, device):
    X, values, _ = make_fourier_data(width=width)
    X = X.astype("float32")
    tensor = torch.tensor(X, device=device.name)
    expected = tc.sweep(X, values).table
    assert_frame_equal(tc.sweep(tensor, values).table, expected, atol=1e-7)
    assert_frame_equal(tc.sweep(X, values, device=device.name).table, expected, atol=1e-7)
    probes = [tc.FourierProbe().fit(rows, values) for rows in (tensor, X)]
    assert_allclose(probes[0].transform(tensor), probes[1].transform(X), atol=1e-7)


@parametrize_models("gpt2", "llama", "mixtral", "bloom")
def test_record_and_intervene_match_cpu(model, device_model):
    task = tc.tasks.weekdays()
    activations = tc.record(model, task, 1)[1]
    assert_close(tc.record(device_model, task, 1)[1], activations, 1e-3)
    fourier = tc.FourierEdit(tc.FourierProbe().fit(*make_fourier_data(width=WIDTH)[:2]), by=2)
    manifold = tc.CyclicManifold().fit(activations, task.answer_indices)
    edits = [
        fourier,
        tc.Placebo(fourier),
        tc.ManifoldEdit(manifold, to=2, start=0, method="rotate"),
        tc.edits.Swap(PLANE, activations.roll(1, 0)),
        tc.edits.Ablation([1, 2], "mean", mean=activations.mean(0)),
    ]
    assert_close(
        *(tc.intervene(subject, task, edits, layer=1) for subject in (device_model, model)), 1e-3
    )


def test_recorder_and_edit_hooks_match_cpu(model, device_model):
    def record_with_hooks(subject):
        recorder = tc.Recorder(subject, 3)
        hooks = tc.edit_hooks(subject, torch.neg, 1)
        subject.run_with_hooks(["One", "and another"], fwd_hooks=[*hooks, *recorder.hooks])
        return recorder.activations[3]

    assert_close(record_with_hooks(device_model), record_with_hooks(model), 1e-3)


def test_compare_pairs_computes_its_statistics_on_the_device(device, device_model, monkeypatch):
    pairs = tc.minimal_pairs(["On 12 May", "In 1999, or 2000", "7"], tc.strip_digits)
    reduce_chunk = Mock(wraps=rates._reduce_chunk)
    monkeypatch.setattr(rates, "_reduce_chunk", reduce_chunk)
    result = tc.compare_pairs(device_model, pairs, tc.Neurons([0, 1]))
    is_cuda = torch.empty(0, device=device.name).is_cuda
    assert torch.is_tensor(reduce_chunk.call_args.args[0]) == is_cuda
    expected = result.counts.compute_table(1.5, 0.05, pairs.table["density"].to_numpy())
    assert_frame_equal(result.table[expected.columns], expected, rtol=1e-9)
    assert (result.top_tokens[1].sum(axis=0) == result.table["firings_original"]).all()


def test_compare_pairs_computes_its_categories_on_the_device(
    device, device_model, monkeypatch, tmp_path
):
    pairs = tc.minimal_pairs(["On 12 May", "In 1999, or 2000", "7 up", "A4"], tc.strip_digits)
    pairs.table["category"] = ["a", "b", "a", "b"]
    result = tc.compare_pairs(device_model, pairs, tc.Neurons(0))
    reduce_chunk = Mock(wraps=rates._reduce_chunk)
    monkeypatch.setattr(rates, "_reduce_chunk", reduce_chunk)
    actual = result.by_category
    is_cuda = torch.empty(0, device=device.name).is_cuda
    assert torch.is_tensor(reduce_chunk.call_args.args[0]) == is_cuda
    tc.save(result, tmp_path / "pairs.safetensors")
    assert_frame_equal(actual, tc.load(tmp_path / "pairs.safetensors").by_category, rtol=1e-9)
    assert not torch.is_tensor(reduce_chunk.call_args.args[0])


def test_compare_pairs_and_steer_text_match_cpu(model, device_model):
    pairs = tc.minimal_pairs(["On 12 May", "In 1999, or 2000"], tc.strip_digits)
    tables = [
        tc.compare_pairs(subject, pairs, tc.Neurons(0)).table for subject in (device_model, model)
    ]
    assert_allclose(*(table["firings_original"] for table in tables), atol=1)
    options = {"gate": list("aeiou"), "layer": 1, "max_new_tokens": 4}
    texts = [
        tc.steer_text(subject, "So", torch.neg, **options).texts
        for subject in (device_model, model)
    ]
    assert texts[0] == texts[1]


def test_find_subspace_and_find_neurons_recover_the_mechanism(model, device):
    reader = device.move_model(build_letter_reader(model))
    subspace = tc.find_subspace(reader, build_letter_task(), layer=1, rank=2, steps=40)
    assert subspace.accuracy > 0.95
    ablations = tc.find_neurons(reader, subspace, threshold=0.9).ablations.set_index("ablation")
    assert ablations["accuracy"]["zero"] < 0.5


def test_studies_match_cpu(model, device, monkeypatch):
    task = build_letter_task().sample(40)
    monkeypatch.setattr("tl_cyclic.preprocessing.solver_device._MIN_ELEMENT_COUNT", 0)
    is_on_device = []
    move = design.move_to_solver_device
    monkeypatch.setattr(
        design,
        "move_to_solver_device",
        lambda X: is_on_device.append(torch.is_tensor(move(X))) or move(X),
    )

    def run_studies(reader):
        study = tc.studies.fourier_study(reader, task, periods=[5], layers=[2], swept=[5])
        transfer = tc.transfer(reader, study.probe, study.test, layer=2)
        walk = tc.walk(reader, task, layer=2, steps=3, max_prompts=5)
        discovery = tc.studies.discover(reader, list("abcdef"), contexts="a{word}", layers=2)
        layer_scan = tc.studies.locate(reader, task, layers=[1])
        return [
            study.unedited.overall,
            *study.table["shift"],
            *transfer.steering.table["top1"],
            *walk.table["end"],
            *discovery.table["p_value"],
            *layer_scan.table["accuracy"],
        ]

    expected = run_studies(build_letter_reader(model))
    assert not any(is_on_device)
    is_on_device.clear()
    actual = run_studies(device.move_model(build_letter_reader(model)))
    assert_allclose(actual, expected, atol=1e-3)
    assert set(is_on_device) == {torch.empty(0, device=device.name).is_cuda}  # MPS has no float64


def test_mechanism_study_and_attribute_find_the_mover_head(model, device):
    mover = device.move_model(build_letter_mover(model))
    task = build_moved_letter_task().sample(60)
    study = tc.studies.mechanism_study(mover, task, layers=[1, 2], rank=2, steps=5)
    assert study.movers["start"].get_heads_reading_from("start") == ["L2H1"]
    assert tc.attribute(mover, task).leading(1) == ["L2H1"]


@parametrize_models("gemma2")
def test_attribute_and_head_edits_match_cpu_with_a_post_attention_norm(model, device_model):
    task = tc.Task.from_cycle(tc.Cycle(list("abcde")), "{start}:", space=False)
    assert_allclose(
        *(tc.attribute(subject, task).shares for subject in (device_model, model)), atol=1e-3
    )
    edit = tc.Intervention(torch.neg, 1, site=tc.Heads(0, 2))
    assert_close(*(tc.intervene(subject, task, edit) for subject in (device_model, model)), 1e-3)


def test_record_with_attached_edits_matches_cpu(model, device_model):
    def record_with_hooks(subject):
        with subject.hooks(tc.edit_hooks(subject, torch.neg, 1)):
            return tc.record(subject, tc.tasks.weekdays(), 2)[2]

    assert_close(record_with_hooks(device_model), record_with_hooks(model), 1e-3)


@pytest.fixture
def simulation(device):
    return device.simulation or pytest.skip("Only a simulation counts transfers and limits memory")


def count_transfers_per_batch(model, simulation):
    """Count the transfers of a second batch. Per-call ones, as for the fingerprint, cancel out."""
    simulation.free_bytes = 0
    counts = []
    for prompt_count in (1, 50, 100):
        simulation.transfers = []
        tc.record(model, [[1 + index, *range(5)] for index in range(prompt_count)])
        counts.append(len(simulation.transfers))
    return counts[2] - counts[1]


@parametrize_models("llama", "gpt2")
@pytest.mark.parametrize("n_layers", [2, 8])
def test_record_makes_at_most_ten_transfers_per_batch_at_any_depth(
    model, device, simulation, n_layers, monkeypatch
):
    monkeypatch.setattr(budget, "_MIN_BATCH_TOKENS", 512)  # 300 nodes are one batch, and 600 two
    depth = {"num_hidden_layers" if is_bridge(model) else "n_layers": n_layers}
    deep_model = device.move_model(build_tiny_model(model.family, **depth))
    assert 0 < count_transfers_per_batch(deep_model, simulation) <= 10


def test_token_budget_grows_with_free_memory(device_model, simulation):
    job = Job.from_prompts(device_model, "a")
    sizes = []
    for free_bytes in (0, 2**22, 2**24, 2**40):
        simulation.free_bytes = free_bytes
        sizes.append(TokenBudget.from_job(job).max_batch_tokens)
    assert sizes[0] < sizes[1] == sizes[2] / 4 < sizes[3] == budget.MAX_BATCH_TOKENS


@parametrize_models("llama", "bloom")
def test_intervene_retries_with_smaller_batches_when_out_of_memory(model, device_model, simulation):
    task = tc.tasks.weekdays().sample(12)
    options = {"edits": [torch.neg] * 9, "layer": 1}
    tc.record(device_model, "a", 0)
    simulation.max_tensor_bytes = 90_000
    assert_close(
        tc.intervene(device_model, task, **options), tc.intervene(model, task, **options), 1e-3
    )
    simulation.max_tensor_bytes = 500
    with pytest.raises(RuntimeError, match="out of memory"):
        tc.record(device_model, task)
