import jax
import numpy as np
import pytest

import jaxgrad as jg

TREE = {"layer": {"w": np.float32([[1, 2], [3, 4]]), "b": np.float32([1, 2])}, "head": np.float32([5, 6])}
COMPRESSORS = {"sparse": jg.error_feedback(jg.top_k(1)), "dense": None}


@pytest.mark.parametrize(
    "labels",
    [
        {"layer": {"w": "sparse", "b": "dense"}, "head": "dense"},
        lambda tree: jax.tree.map(lambda x: "sparse" if x.ndim > 1 else "dense", tree),
    ],
)
def test_labels_choose_the_compressor_and_the_feedback(labels):
    tx = jg.per_leaf(COMPRESSORS, labels)
    out, state = tx.update(TREE, tx.init(TREE))
    assert jax.tree.map(lambda x: x.tolist(), out) == {
        "layer": {"w": [[0, 0], [0, 4]], "b": [1, 2]},
        "head": [5, 6],
    }
    assert [x.tolist() for x in jax.tree.leaves(state.residual)] == [[[1, 2], [3, 0]]]


def test_a_label_may_cover_a_subtree():
    tx = jg.per_leaf(COMPRESSORS, {"layer": "sparse", "head": "dense"})
    assert tx.update(TREE, tx.init(TREE))[0]["layer"]["b"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"layer": "sparse", "head": "typo"}, r"\['head'\].*'typo'"), ({"layer": "dense"}, "structure")],
)
def test_wrong_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        jg.per_leaf(COMPRESSORS, labels).init(TREE)


@pytest.mark.parametrize("wrap", [lambda c: c, jg.error_feedback], ids=["plain", "feedback"])
def test_labels_with_one_compressor_share_its_pool(wrap):
    pooled, tree = jg.top_k(1, pool=10), [np.float32([1, 2]), np.float32([3, 4])]
    tx = wrap(jg.per_leaf({"x": pooled, "y": pooled}, ["x", "y"]))
    assert [x.tolist() for x in tx.update(tree, tx.init(tree))[0]] == [[0, 0], [0, 4]]
