"""Each variant of a model type whose config selects its layers equals transformers."""

import pytest

from tests.engine.test_windows import assert_equals_transformers, get_packed_indices, make_prompts
from tests.model_factories import TL_VERSION, WINDOW
from tl_cyclic.models import needs_state_cache

pytestmark = pytest.mark.skipif(TL_VERSION < (4,), reason="needs the bridges of TransformerLens 4")


@pytest.mark.parametrize(
    ("family", "options", "is_tree"),
    [
        ("gemma4_moe", {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}, True),
        ("gemma4_embeddings", {}, True),
        ("gemma4_edge", {}, False),
        ("granitemoehybrid", {"sliding_window": WINDOW}, True),
        ("granite4_moe", {}, True),
        ("granite4_hybrid", {}, False),
    ],
)
def test_intervene_matches_transformers_with_prefix_caching(family, options, is_tree):
    prompts = make_prompts(WINDOW + 1, 3 * WINDOW)
    model = assert_equals_transformers(family, prompts, **options)
    assert get_packed_indices(model, prompts) == [0, 1]
    assert needs_state_cache(model) != is_tree
