"""Time the calls that have no baseline, and check each against a known result on months."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import tl_cyclic as tc

from .harness import BenchmarkResult, measure_time
from .workloads import BenchmarkConfig


def _build_result(job: str, seconds: float, is_correct: bool) -> BenchmarkResult:
    return BenchmarkResult(job, "no baseline", float(not is_correct), 0, seconds)


def benchmark_calls(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time each call once."""
    model = config.get_model()
    task = tc.tasks.month_sequence()
    layer = model.cfg.n_layers * 3 // 4
    train, test = task.split()
    activations = tc.record(model, train, layer)[layer]
    probe = tc.FourierProbe([12, 6, 4, 3]).fit(activations, train.table["total"])

    seconds, scan = measure_time(lambda: tc.studies.locate(model, task))
    yield _build_result("locate", seconds, scan.table["accuracy"].max() > 0.9)

    seconds, subspace = measure_time(lambda: tc.find_subspace(model, task, layer=layer, rank=16))
    yield _build_result("find_subspace", seconds, subspace.accuracy > subspace.scores["random"])

    seconds, neurons = measure_time(lambda: tc.find_neurons(model, subspace, threshold=0.3))
    yield _build_result("find_neurons", seconds, neurons.ablations["accuracy"][0] > 0.9)

    seconds, patching = measure_time(lambda: tc.studies.patch_across(model, subspace, subspace))
    accuracies = patching.table["accuracy"]
    yield _build_result("patch_across", seconds, accuracies[0] > accuracies[3])

    seconds, transfer = measure_time(lambda: tc.transfer(model, probe, test, layer=layer))
    yield _build_result("transfer", seconds, transfer.table["r2"].min() > 0.3)

    seconds, order = measure_time(lambda: tc.find_order(activations, train.answer_labels))
    yield _build_result("find_order", seconds, order.verdict != "unordered")

    walk = tc.walk(model, tc.tasks.weekday_sequence(), layer=layer, steps=8)
    with TemporaryDirectory() as output_directory:
        seconds, path = measure_time(lambda: tc.report.write(walk, output_directory))
        yield _build_result("a walk's report", seconds, path.exists())
