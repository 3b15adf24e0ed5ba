"""A conditional that costs nothing when it does not run. The reference is `lax.cond`, which copies its operands."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxgrad._kernels import platforms
from jaxgrad._kernels.varying import vary, vary_like, varying_axes

T = TypeVar("T")
SCOPE = "jaxgrad_every_"  # With its period after it, this names such a loop in a traced or compiled program.


def when(condition: Any, fn: Callable[[T], T], tree: T, *, every: int | None = 1) -> T:
    """`fn(tree)` if `condition` holds, and otherwise `tree`, in place.

    Args:
        condition: A boolean scalar.
        fn: Keeps the structure, the shapes and the dtypes.
        tree: Of arrays.
        every: In how many steps it holds once, for `traffic`. 0 stands for code that only a flush runs, and
            None for a number that changes.
    """
    if condition is True or condition is False:
        return fn(tree) if condition else tree
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, x in enumerate(leaves) if jax.typeof(x).dtype != jax.dtypes.float0]

    def whole(arrays: list[Any]) -> T:
        own = dict(zip(places, arrays, strict=True))
        return structure.unflatten(own.get(i, x) for i, x in enumerate(leaves))

    def body(arrays: list[Any]) -> list[Any]:
        results = structure.flatten_up_to(fn(whole(arrays)))
        return [vary(results[i], varying_axes(x)) for i, x in zip(places, arrays, strict=True)]

    start = [leaves[i] for i in places]
    while True:  # What comes to vary over a mesh axis must do so from the start.
        traced = jax.make_jaxpr(body)(start)
        wanted = [aval.manual_axis_type.varying for aval in traced.out_avals]
        if wanted == [varying_axes(x) for x in start]:
            break
        start = [vary(x, axes) for x, axes in zip(start, wanted, strict=True)]
    jaxpr = traced.jaxpr

    def run(constants: list[Any], arrays: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    def reference(condition: Any, constants: list[Any], arrays: list[Any]) -> list[Any]:
        return lax.cond(condition, run, lambda _, arrays: arrays, constants, arrays)

    @jax.custom_jvp  # A loop cannot be differentiated backwards.
    def as_loop(condition: Any, constants: list[Any], arrays: list[Any]) -> list[Any]:
        def once(carry: Any) -> Any:
            # Tied to the carry, or XLA would lift what depends only on the constants out of the loop, collectives too.
            # The condition would not do as that tie, since the constants would come to vary over its axes.
            goes_on, tie, arrays = carry
            tied = [lax.optimization_barrier((tie, x))[1] for x in constants]
            return ~goes_on, ~tie, run(tied, arrays)

        with jax.named_scope(f"{SCOPE}{every}"):
            return lax.while_loop(lambda carry: carry[0], once, (condition, jnp.array(True), arrays))[2]

    as_loop.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return whole(as_loop(jnp.asarray(condition, bool), list(traced.consts), start))


def select(condition: Any, new: T, old: T) -> T:
    """`new` or `old`, leaf by leaf. Unlike a `cond`, it may differ between workers without hanging them."""

    def one(a: Any, b: Any) -> Any:
        return a if jax.typeof(a).dtype == jax.dtypes.float0 else jnp.where(condition, a, b)

    return jax.tree.map(one, new, old)


def nearly_always(condition: Any, fn: Callable[[T], T], tree: T) -> T:
    """As `when`. An accelerator runs `fn` regardless and selects, which fuses. A CPU would copy `tree` for that."""
    selected = select(condition, fn(tree), tree)
    tree = jax.tree.map(vary_like, tree, selected)
    return platforms.choose(cpu=lambda: when(condition, fn, tree), accelerator=lambda: selected)


def as_scratch(tree: T) -> T:
    """Marks arrays as scratch buffers for what `when` computes. If it does not run, the caller must ignore them."""
    return jax.tree.map(lambda x: x if jax.typeof(x).dtype == jax.dtypes.float0 else scratch_buffer(x), tree)


@jax.jit
def scratch_buffer(x: Any) -> Any:
    """`_mesh.agreement` knows this by its name."""
    return x
