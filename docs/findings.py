"""Reproduce the findings that no CLI command covers. Run `python -m docs.findings --help`."""

import pandas as pd
import typer

import tl_cyclic as tc
from tl_cyclic.cli.options import SMOL_LM
from tl_cyclic.models import load_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
app = typer.Typer(add_completion=False)


def print_table(table: pd.DataFrame) -> None:
    typer.echo(table.round(2).to_string())


@app.command("operands")
def print_operand_variance(model: str = SMOL_LM, dtype: str = "float32") -> None:
    """Decompose the last token's variance into two operands and their sum, by layer."""
    task = tc.tasks.addition(place="units").sample(800)
    activations = tc.record(load_model(model, dtype=dtype), task)
    print_table(tc.power_spectrum(activations, task.table[["start", "offset"]], cycle=10).shares)


@app.command("months")
def print_month_accuracy(model: str = SMOL_LM, dtype: str = "float32") -> None:
    """Measure month addition accuracy by offset, with and without the chat template."""
    loaded_model = load_model(model, dtype=dtype)
    task = tc.tasks.months(shots=2)
    results = {
        "plain": tc.accuracy(loaded_model, task),
        "chat": tc.accuracy(loaded_model, task, chat=True),
    }
    for name, result in results.items():
        offset_bins = pd.cut(result.table["offset"], [0, 1, 2, 6, 12, 24])
        accuracies = result.table.groupby(offset_bins, observed=True)[["correct"]].mean()
        print_table(accuracies.T.set_axis([name]))


@app.command("routing")
def print_expert_routing(model: str = GRANITE, dtype: str = "bfloat16") -> None:
    """Compare the digit-dependent experts with those that the router selects for addition."""
    loaded_model = load_model(model, dtype=dtype)
    pairs = tc.minimal_pairs(tc.tasks.sample_texts(), tc.strip_digits)
    experts = tc.compare_pairs(loaded_model, pairs, tc.Experts()).ranked().set_index("unit")
    additions = tc.tasks.addition(place="units").sample(200)
    # A control prompt ends in the same two tokens, but its answer copies the first operand.
    control_prompts = [
        f"12,15=12\n43,21=43\n{row.prompt[-1]}{row.start % 10},{row.offset}={row.prompt[-1]}"
        for row in additions.table.itertuples()
    ]
    for name, prompts in {"adding": additions, "copying": control_prompts}.items():
        experts[name] = tc.studies.firing_rates(loaded_model, prompts, tc.Experts())
    experts["for_adding"] = experts["adding"] - experts["copying"] > 0.5
    is_digit_expert = (experts["direction"] == "more").rename("digit expert")
    print_table(experts[["ratio", "low", "high", "shared_ratio", "adding", "copying"]][:5])
    print_table(experts.groupby(is_digit_expert)[["adding", "copying"]].agg(["mean", "size"]))
    print_table(pd.crosstab(is_digit_expert, experts["for_adding"]))
    print_table(experts[experts["for_adding"]][["ratio", "direction", "adding", "copying"]])


if __name__ == "__main__":
    app()
