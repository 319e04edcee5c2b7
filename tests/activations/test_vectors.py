"""Check the vectors that are read from a model's weights."""

import tl_cyclic as tc
from tests.model_factories import assert_close


def test_unembeddings_equal_columns_of_unembedding_matrix(model):
    assert_close(tc.lens.unembeddings(model, [7, 3]), model.W_U.detach().T[[7, 3]])
