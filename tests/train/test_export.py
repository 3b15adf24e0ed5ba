import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.flax import load_file

import jaxgrad
from jaxgrad._cli.main import main
from tests.train import make_fixture
from tests.train.problem import dense_sgd, loss_fn
from tests.train.test_resuming import plain


def test_a_sharded_state_and_its_checkpoint_give_the_same_whole_model(tmp_path):
    params = {"layers": [{"w": jnp.arange(24.0).reshape(4, 6).T}], "a b": jnp.ones(3, jnp.bfloat16), "s": 2.0}
    mesh = jax.make_mesh((2, 2), ("workers", "local"))
    state = jaxgrad.data_parallel(loss_fn, dense_sgd(), mesh, shard_params=True).init(params)
    expected = {"layers.0.w": params["layers"][0]["w"], "a b": params["a b"], "s": jnp.float32(2)}
    for source in (state, jaxgrad.save(tmp_path, state), str(tmp_path)):
        model = load_file(jaxgrad.export(source, tmp_path / "new" / "model.safetensors"))
        chex.assert_trees_all_equal(model, expected, strict=True)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pair_needs_to_be_told_which_half_is_the_model(tmp_path, workers):
    state, file = plain(workers), tmp_path / "model"
    for source in (state, jaxgrad.save(tmp_path / "run", state)):
        with pytest.raises(ValueError, match=r"also holds an optimizer's.*\['0', '1'\]"):
            jaxgrad.export(source, file)
        chex.assert_trees_all_equal(
            load_file(jaxgrad.export(source, file, subtree="0")), jax.device_get(state[0])
        )


def test_the_command_opens_a_released_checkpoint(tmp_path, capsys):
    folder, file = make_fixture.FIXTURES / "format-1", tmp_path / "model"
    assert main(["export", str(folder), str(file)]) == 0
    assert capsys.readouterr().out == f"{file}\n"
    state = jaxgrad.restore(folder, make_fixture.trainer(2)[0])
    chex.assert_trees_all_equal(load_file(file), jaxgrad.unreplicate(state.params), strict=True)
    assert main(["export", str(tmp_path / "none"), str(file)]) == 2
    assert "no complete checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tree", "subtree", "message"),
    [
        ({"a.b": 1.0, "a": {"b": 2.0}}, None, "both be named 'a.b'"),
        ({"a": 1.0}, "b", "nothing at 'b'"),
        ({"a": np.ones(2, complex)}, None, "Could not write"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(tmp_path, tree, subtree, message):
    (tmp_path / "model").write_text("old")
    with pytest.raises(ValueError, match=message):
        jaxgrad.export(tree, tmp_path / "model", subtree=subtree)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
