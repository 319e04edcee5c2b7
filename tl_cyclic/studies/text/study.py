"""Find the layer and the curve of a variable in running text, and test whether it is used."""

from dataclasses import asdict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_cyclic.edits import Site
from tl_cyclic.errors import InvalidTypeError
from tl_cyclic.geometry import CurveProbe, assign_folds
from tl_cyclic.models import Layers, Model, get_hook_names
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import solve_on_model_device
from tl_cyclic.tasks import TokenTable

from .ablation import LOSS_COLUMNS, build_ablations, measure_losses
from .config import TextConfig
from .documents import LINE_BREAK_PATTERN
from .readouts import TrainingRows
from .result import TextStudy
from .samples import evaluate_query, select_test_groups
from .streaming import get_group_codes, select_labelled_rows


@attach_settings
@solve_on_model_device
def text_study(
    model: Model,
    tokens: TokenTable,
    label: str,
    *,
    rows: str | ArrayLike | None = None,
    targets: str | ArrayLike | None = None,
    groups: str = "document",
    period: float | None = None,
    layers: Layers = None,
    site: Site = "resid_post",
    seed: int = 0,
    config: TextConfig = TextConfig(),  # noqa: B008 - frozen
) -> TextStudy:
    """Find which layer holds a variable, fit its curve, and measure the loss without its subspace.

    Some groups are set aside for the loss, and enter no fit. Every layer is scored on a sample of
    the rest, and the best few on all of it, by cross-validation. The curve's reliable dimensions
    are then mean-ablated at the selected rows, except at those with a massive activation.

    Args:
        model: A TransformerLens model. Its attached hooks apply.
        tokens: A table from `label_tokens`.
        label: The name of a numeric column. Tokens at which it is missing are not selected.
        rows: The tokens to fit and to ablate, as a query or a boolean mask. By default, all.
        targets: The tokens whose next token should depend on the variable, as a query or a boolean
            mask. By default, those before a line break.
        groups: A column, such as each document's source. Equal values are held out together.
        period: The label's period, if it has one.
        layers: The layers to scan, by default all.
        site: The hook site in each layer, as in `Intervention`.
        seed: The seed of the test groups, the samples and the controls.
        config: The sample sizes and the thresholds.

    Example:
        >>> texts = tc.tasks.sample_texts()["text"][:12]
        >>> tokens = tc.label_tokens(model, texts, count=tc.tasks.count_line_characters)
        >>> study = tc.studies.text_study(model, tokens, "count", targets="count > 40", layers=1)
        >>> study.verdicts()["question"].tolist()
        ['Readable', 'Curve', 'Used', 'Specific']
    """
    if not isinstance(config, TextConfig):
        raise InvalidTypeError(f"`config` must be a TextConfig, not {type(config).__name__}.")
    group_codes = get_group_codes(tokens, groups)
    layer_list = sorted(get_hook_names(model, layers, site))
    is_selected = np.full(len(tokens), True)
    if rows is not None:
        is_selected = evaluate_query(tokens, rows, "rows")
    select_labelled_rows(tokens[is_selected], label)  # validates the labels of the test rows too
    is_selected = is_selected & tokens.table[label].notna().to_numpy()
    if targets is None:
        is_target = tokens.table["next_token"].str.contains(LINE_BREAK_PATTERN).to_numpy(bool)
    else:
        is_target = evaluate_query(tokens, targets, "targets")
    rng = np.random.default_rng(seed)
    is_test = select_test_groups(group_codes, is_selected, is_target, config, rng)
    is_training = is_selected & ~is_test
    training_groups = group_codes[is_training]
    training = TrainingRows(tokens[is_training], label, period, assign_folds(training_groups))

    scan_r2 = pd.Series(np.nan, layer_list)
    scan_count = 0
    if len(layer_list) > config.candidate_count:
        sample = training.sample_windows(training_groups, config.scan_rows, rng)
        scan_count = len(sample.tokens)
        scan_r2[:] = [r2.statistic for r2 in sample.fit_layers(model, layer_list, site)[0].values()]
    candidates = scan_r2.fillna(0).nlargest(config.candidate_count).index.tolist()
    layer_scores, fit = training.fit_layers(model, candidates, site, rng)
    table = pd.DataFrame({"layer": layer_list, "scan_r2": scan_r2.to_numpy()}).join(
        pd.DataFrame.from_dict(layer_scores, "index", columns=["r2", "low", "high"]), "layer"
    )

    curve = CurveProbe(period).fit_sums(fit.sums)
    predictions = training.predict_held_out(fit)
    scores = {
        "ridge": fit.r2,
        "curve": training.score_predictions(predictions),
        "position": training.score_position(),
        "token": training.score_token(),
    }

    ablations = build_ablations(curve, fit.sums, config, seed) if len(curve.components_) else {}
    losses = pd.DataFrame(columns=LOSS_COLUMNS)
    if ablations:
        masks = (is_selected[is_test], is_target[is_test])
        losses = measure_losses(
            model, tokens[is_test], *masks, ablations, fit.layer, site, config, rng
        )
    return TextStudy(
        table=table,
        label=label,
        layer=fit.layer,
        scores=pd.DataFrame(
            [(name, *r2) for name, r2 in scores.items()], columns=["predictor", "r2", "low", "high"]
        ),
        curve=curve,
        predictions=predictions,
        edit=next(iter(ablations), None),
        losses=losses,
        queries={
            "rows": _describe_query(rows, "all labelled tokens"),
            "targets": _describe_query(targets, "before a line break"),
            "groups": groups,
        },
        counts={
            "scan_rows": scan_count,
            "training_rows": int(is_training.sum()),
            "massive_rows": int(is_training.sum() - fit.sums.counts.sum()),
            "training_groups": len(np.unique(training_groups)),
            "test_groups": len(np.unique(group_codes[is_test])),
        },
        thresholds=asdict(config),
        source=fit.sums.provenance.locations[0].source,
    )


def _describe_query(query: str | ArrayLike | None, default: str) -> str:
    if query is None:
        return default
    return query if isinstance(query, str) else "a boolean mask"
