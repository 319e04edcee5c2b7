"""Token tables, `record(edits=)` and `compute_loss` match plain hooks on each whole document."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    TL_VERSION,
    WIDTH,
    assert_close,
    build_tiny_model,
    get_reference_hook_name,
    parametrize_models,
)
from tl_cyclic.provenance import find_document_groups

pytestmark = pytest.mark.usefixtures("small_token_budget")

DOCUMENTS = ["one two\nthree four five", "", "one two\nsix", "a b", "no", "x y z w v u t s r q p o"]
DIRECTION = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
FAMILIES = parametrize_models("llama", "gpt2", "gemma2", "mixtral", "bloom").args[1]
if TL_VERSION >= (4,):
    FAMILIES += ["qwen3_5_text", "lfm2"]
parametrize_families = pytest.mark.parametrize("model", FAMILIES, indirect=True)


def add_direction(rows):
    return rows + DIRECTION * rows.norm(dim=-1, keepdim=True) / 8


class AddIndex(tc.PromptEdit):
    def __call__(self, rows, prompts=None):
        return rows + DIRECTION * torch.tensor(prompts + 1)[:, None] / 20


@torch.no_grad()
def run_reference(model, ids, edits):
    """Return the logits and the cache, under (function, layer, site, positions) edits."""

    def build_hook(function, positions):
        def hook(activation, hook):
            activation = activation.clone()
            activation[0, positions] = function(activation[0, positions])
            return activation

        return hook

    hooks = [
        (
            "hook_embed" if site == "embed" else get_reference_hook_name(layer, site),
            build_hook(f, p),
        )
        for f, layer, site, p in edits
    ]
    cache = {}
    for layer in range(N_LAYERS):
        for site in ("resid_pre", "resid_post"):
            name = get_reference_hook_name(layer, site)
            hooks.append((name, lambda x, hook, key=(layer, site): cache.update({key: x[0]})))
    return model.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0], cache


def compute_expected(model, rows, edits):
    """Return the losses and the activations of a table's rows, one whole document at a time."""
    losses = []
    activations = []
    runs = {}
    for document, position in zip(rows.table["document"], rows.table["position"], strict=True):
        ids = model.to_tokens(DOCUMENTS[document])[0].tolist()
        if document not in runs:
            resolved = [(*edit[:3], get_positions(edit[3], document)) for edit in edits]
            runs[document] = run_reference(model, ids, resolved)
        logits, cache = runs[document]
        log_probs = logits[position].log_softmax(-1)
        losses.append(-log_probs[ids[position + 1]] if position + 1 < len(ids) else torch.nan)
        activations.append({key: value[position] for key, value in cache.items()})
    stacked = {key: torch.stack([row[key] for row in activations]) for key in activations[0]}
    return torch.tensor(losses), stacked


def get_positions(position, document):
    if isinstance(position, tc.TokenTable):
        return position.query(f"document == {document}").table["position"].tolist()
    return slice(None) if position == "all" else [position]


def build_intervention(edits):
    parts = [tc.Intervention(f, layer, site=site, position=p) for f, layer, site, p in edits]
    return sum(parts) if parts else None


def assert_runs_match(model, rows, runs, layers=(0, 2), site="resid_post"):
    interventions = list(map(build_intervention, runs))
    losses = tc.compute_loss(model, rows, interventions)
    activations = tc.record(model, rows, layers, site=site, edits=interventions)
    for index, edits in enumerate(runs):
        expected_losses, expected = compute_expected(model, rows, edits)
        torch.testing.assert_close(
            losses[index], expected_losses, rtol=0, atol=1e-4, equal_nan=True
        )
        for layer in layers:
            assert_close(activations[layer][index], expected[layer, site])


@parametrize_families
@pytest.mark.filterwarnings("ignore::tl_cyclic.TLCyclicWarning")
def test_edited_runs_match_plain_hooks_before_at_and_after_the_rows(model):
    tokens = tc.label_tokens(model, DOCUMENTS)
    rows = tokens.query("position % 3 == 2")
    rows = rows[np.random.default_rng(0).integers(len(rows), size=len(rows) + 4)]
    runs = [
        [],
        [(add_direction, 1, "resid_post", tokens.query("position == 1"))],
        [(add_direction, 2, "resid_post", rows)],
        [(add_direction, 1, "resid_pre", tokens.query("position > 6"))],
        [(add_direction, 3, "resid_post", "all")],
        [(add_direction, 0, "resid_post", -1), (torch.neg, 3, "resid_pre", 0)],
    ]
    assert_runs_match(model, rows, runs)


@pytest.mark.parametrize("site", ["resid_pre", "resid_post"])
@pytest.mark.parametrize(
    "sites",
    [[(1, "resid_post")], [(0, "resid_pre"), (2, "mlp_out")], [(0, "embed"), (1, "mlp_out")]],
)
def test_edited_runs_match_plain_hooks_without_a_whole_clean_run(model, sites, site):
    tokens = tc.label_tokens(model, DOCUMENTS)
    runs = [[(add_direction, *hook_site, tokens.query("position > 1"))] for hook_site in sites]
    assert_runs_match(model, tokens.query("position % 2 == 0"), runs, (0, 1, 2, 3), site)


@pytest.mark.parametrize("position", [-1, 1, "all"])
def test_record_edits_match_attached_hooks_on_plain_prompts(model, position):
    prompts = ["1+2=3\n4+4=", "1+2=3\n4+15=", "1+2=3", "zebra"]
    edits = [None, *(tc.Intervention(AddIndex(), 1, position=index) for index in (-1, 0, "all"))]
    recorded = tc.record(model, prompts, [0, 1, 3], position=position, edits=edits)
    for index, edit in enumerate(edits):
        with model.hooks(tc.edit_hooks(model, edit) if edit else []):
            expected = tc.record(model, prompts, [0, 1, 3], position=position)
        for layer, rows in expected.items():
            torch.testing.assert_close(
                recorded[layer][index], rows, atol=1e-4, rtol=1e-4, equal_nan=True
            )


@pytest.mark.parametrize("has_foreign_hook", [False, True])
@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.filterwarnings("ignore::tl_cyclic.PlainBatchesWarning")
def test_windows_repeat_their_context_with_its_edits(model, is_attached, has_foreign_hook):
    """With window=8 and overlap=2, each window has BOS and 7 tokens, and advances by 5."""
    tokens = tc.label_tokens(model, DOCUMENTS[::-1], window=8, overlap=2, prepend_bos=True)
    edited = tokens.query("position % 2 == 0")[::-1]
    edit = tc.Intervention(AddIndex(), 1, position=edited)
    rows = tokens.query("document == 0")
    hooks = tc.edit_hooks(model, edit) if is_attached else []
    if has_foreign_hook:
        hooks.append(("blocks.0.hook_resid_pre", lambda activation, hook: None))
    with model.hooks(hooks):
        (losses,) = tc.compute_loss(model, rows, None if is_attached else edit)
    ids = model.to_tokens(DOCUMENTS[-1], prepend_bos=True)[0].tolist()
    table = edited.table.reset_index(drop=True).query("document == 0")
    for position in range(1, len(ids) - 1):
        start = 1 + max(position - 3, 0) // 5 * 5
        inside = table.query("@start <= position <= @position")

        def add_rows(activations, inside=inside):
            return AddIndex()(activations, inside.index.to_numpy())

        edits = [(add_rows, 1, "resid_post", (inside["position"] - start + 1).tolist())]
        logits, _ = run_reference(model, [ids[0], *ids[start : position + 1]], edits)
        expected = -logits[-1].log_softmax(-1)[ids[position + 1]]
        assert losses[position - 1] == pytest.approx(expected.item(), abs=1e-4)


def test_token_table_is_a_position_in_intervene_and_edit_hooks(model):
    documents = ["one two", "three"]
    selected = tc.label_tokens(model, documents).query("token == 'e'")
    edit = tc.Intervention(add_direction, 1, position=selected)
    log_probs = tc.intervene(model, documents, edit)[0]
    for index, document in enumerate(documents):
        ids = model.to_tokens(document)[0].tolist()
        edits = [(add_direction, 1, "resid_post", get_positions(selected, index))]
        expected = run_reference(model, ids, edits)[0][-1]
        assert_close(log_probs[index], expected.log_softmax(-1))
    own_rows = tc.label_tokens(model, documents[-1]).query("token == 'e'")
    hooks = tc.edit_hooks(model, add_direction, 1, position=own_rows)
    assert_close(model.run_with_hooks(documents[-1], fwd_hooks=hooks)[0, -1], expected)
    with pytest.raises(ValueError, match="document 1 has other tokens"):
        tc.intervene(model, ["one two", "there"], edit)
    with pytest.raises(ValueError, match="2 documents, for 1 prompts"):
        model.run_with_hooks("one two", fwd_hooks=tc.edit_hooks(model, edit))


def test_compute_loss_applies_bare_edits_at_its_rows(model):
    rows = tc.label_tokens(model, DOCUMENTS).query("token == ' '")
    expected, _ = compute_expected(model, rows, [(add_direction, 1, "resid_post", rows)])
    torch.testing.assert_close(tc.compute_loss(model, rows, add_direction, layer=1)[0], expected)


def test_compute_loss_unembeds_only_its_rows(model, monkeypatch):
    tokens = tc.label_tokens(model, DOCUMENTS)
    rows = tokens.query("token == 'o'")
    late_edit = tc.Intervention(add_direction, 1, position=rows[-1:])
    tc.compute_loss(model, rows)  # the parity check runs once
    counts = []
    original = torch.nn.functional.cross_entropy

    def count_rows(logits, *args, **kwargs):
        counts.append(len(logits))
        return original(logits, *args, **kwargs)

    monkeypatch.setattr("tl_cyclic.engine.runner.cross_entropy", count_rows)
    tc.compute_loss(model, rows, [None, None, late_edit])
    assert len(rows) < sum(counts) <= len(rows) + rows.table["document"].nunique()


def test_record_resumes_a_token_table_on_disk(model, tmp_path):
    rows = tc.label_tokens(model, DOCUMENTS).query("position > 1")[::-1]
    expected = tc.record(model, rows, 1)[1]
    tc.record(model, rows, 1, folder=tmp_path)
    done = np.load(tmp_path / "done.npy", mmap_mode="r+")
    done[rows.table["document"] == 2] = False
    done.flush()
    resumed = tc.record(model, rows, 1, folder=tmp_path)
    assert len(set(find_document_groups(resumed[1]))) == rows.table["document"].nunique()
    assert_close(resumed[1], expected)
    with pytest.raises(tc.ProvenanceError, match="another"):
        tc.record(model, rows[::-1], 1, folder=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position": 2}, "omit `position`"),
        ({"chat": True}, "omit `chat`"),
        ({"prepend_bos": False}, "omit `prepend_bos`"),
        ({"edits": []}, "`edits` must have"),
        ({"edits": [torch.neg]}, "must be an Intervention"),
        ({"edits": [None], "folder": "unused"}, "cannot be combined"),
    ],
)
def test_record_rejects_options_that_cannot_take_effect(model, options, message):
    with pytest.raises(tc.TLCyclicError, match=message):
        tc.record(model, tc.label_tokens(model, DOCUMENTS), 1, **options)


def test_compute_loss_names_the_document_of_a_nan(model):
    tokens = tc.label_tokens(model, {"good": "one two", "bad": "x y"})
    edit = tc.Intervention(lambda rows: rows * torch.nan, 3, position=tokens.query("token == 'x'"))
    with pytest.raises(ValueError, match="document 'bad'"):
        tc.compute_loss(model, tokens, edit)


def test_compute_loss_warns_of_an_edit_at_the_default_position(model):
    with pytest.warns(tc.TLCyclicWarning, match="changes no loss"):
        tc.compute_loss(model, tc.label_tokens(model, "abc"), tc.Intervention(torch.neg, 1))


def test_compute_loss_rejects_row_values_for_a_repeated_token(model):
    tokens = tc.label_tokens(model, "abc")
    with pytest.raises(ValueError, match="repeats a token"):
        tc.compute_loss(model, tokens, AddIndex(), layer=1, position=tokens[[0, 0]])


def test_record_edits_leaves_no_hooks():
    model = build_tiny_model("llama")
    expected = model("abc")
    tc.record(
        model, "abc", 1, edits=[tc.Intervention(torch.neg, 1) + tc.Intervention(torch.neg, 3)]
    )
    assert torch.equal(model("abc"), expected)
