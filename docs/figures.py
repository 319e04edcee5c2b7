"""Redraw the images in the docs. Run `python -m docs.figures` from the repository root."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tl_cyclic as tc
from benchmarks.verdicts import make_planted_case
from tl_cyclic.cli.options import GPT2, SMOL_LM
from tl_cyclic.models import load_model

IMAGE_DIRECTORY = Path(__file__).parent / "images"


def save_figure(name: str, *plots: Callable, size: tuple[float, float] = (8, 4)) -> None:
    """Draw `plots` side by side, and save the figure as `name`.png."""
    figure = Figure(figsize=size, layout="constrained")
    for plot, ax in zip(plots, figure.subplots(1, len(plots), squeeze=False)[0], strict=True):
        plot(ax=ax)
    figure.savefig(IMAGE_DIRECTORY / f"{name}.png", dpi=100)


def draw_synthetic_figures() -> None:
    """Draw the sweeps of planted data, and the toy model's training."""
    for name, case in {"side_lobes": (2, 5, 10), "lookup": "lookup table"}.items():
        save_figure(name, tc.sweep(*make_planted_case("months", case, 0), cycle=12).plot)
    toy = tc.studies.train_toy()
    study = tc.studies.modular_study(
        toy.model, toy.task, train=toy.train, checkpoints=toy.checkpoints
    )
    save_figure("grokking", study.plot, study.plot_spectrum, size=(10, 3.8))


def draw_walk(walk: tc.Walk) -> None:
    """Draw a ring, and the answers along it in the true order and in a shuffled one."""
    placebo = walk.placebo
    assert placebo
    plots = [
        walk.plot_ring,
        lambda ax: walk.plot(ax).set_title("The true order"),
        lambda ax: placebo.plot(ax).set_title("A shuffled order"),
    ]
    save_figure("walk", *plots, size=(13.5, 3.8))


def draw_gpt2_figures() -> None:
    """Draw the figures of numbers, walks, the audit, attribution, orders and minimal pairs."""
    model = load_model(GPT2)
    texts = [f" {number}" for number in range(360)]
    save_figure("gpt2", tc.sweep(tc.record(model, texts, 0), range(360)).plot)

    draw_walk(tc.walk(model, tc.tasks.weekday_sequence(), layer=9, methods="project"))

    frames = [
        "The shop reopens on {}",
        "She called late on {}",
        "Officials said {}",
        "We play every {}",
        "Prices fell again last {}",
        "It was early {}",
        "The report is due {}",
        "The snow had gone by {}",
    ]
    audit = tc.studies.audit_manifold(
        model,
        tc.tasks.weekday_sequence(),
        texts=[frame.format(day) for frame in frames for day in tc.tasks.WEEKDAYS.labels],
        covariates={"weekend": [0, 0, 0, 0, 0, 1, 1]},
    )
    save_figure("audit", audit.plot, size=(10, 6.4))

    months = tc.tasks.month_sequence()
    probe = tc.FourierProbe([12]).fit(tc.record(model, months, 9)[9], months.table["total"])
    attribution = tc.attribute(model, months, probe, confirm=3)
    label_attribution = tc.attribute(model, months)
    plots = [attribution.plot, attribution.plot_effects, label_attribution.plot_profiles]
    save_figure("attribution", *plots, size=(16, 4))

    orders = tc.studies.discover(model).orders
    plots = [orders[name].plot for name in ("months", "ordinals", "animals")]
    save_figure("orders", *plots, size=(10, 3.3))

    pairs = tc.minimal_pairs(tc.tasks.sample_texts(), tc.strip_digits)
    rates = tc.compare_pairs(model, pairs, tc.Neurons(0))
    save_figure("pairs", rates.plot, partial(rates.plot_categories, unit="L0N908"), size=(13, 4.2))


def draw_fourier_study(study: tc.FourierStudy) -> None:
    """Draw the periods that carry a sum, one of their circles, and the steered answers."""
    assert study.probe
    totals = study.test.table["total"]
    plots = [
        partial(study.spectrum.plot, layer=study.layer),
        partial(study.probe.plot, np.asarray(study.test_activations), totals, 10),
        study.plot,
    ]
    save_figure("fourier", *plots, size=(13.5, 3.9))


def draw_addition_figures() -> None:
    """Draw SmolLM2's spectra and mechanism for the units digit of a sum."""
    model = load_model(SMOL_LM)
    task = tc.tasks.addition(place="units").sample(800)
    draw_fourier_study(tc.studies.fourier_study(model, task))
    activations = tc.record(model, task)
    spectrum = tc.sweep(activations, task.table["total"], cycle=10)
    power = tc.power_spectrum(activations, task.table[["start", "offset"]], cycle=10)
    save_figure("operands", power.plot, size=(7, 3.4))
    save_figure("layers", spectrum.plot, size=(8, 4.6))
    save_figure("units", partial(spectrum.plot, layer=29))
    study = tc.studies.mechanism_study(model, task)
    if study.neurons:
        save_figure("mechanism", study.plot, study.neurons.plot_tuning, size=(14, 4.4))


if __name__ == "__main__":
    draw_synthetic_figures()
    draw_gpt2_figures()
    draw_addition_figures()
