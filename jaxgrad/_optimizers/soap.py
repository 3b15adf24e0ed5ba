"""SOAP: RMSprop or Adam in the eigenbasis of each matrix's gradients."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgrad import _checks
from jaxgrad._dtypes import cast_like, is_numeric, narrow, wide_dtype, wide_zeros, widen
from jaxgrad._kernels.conditional import when
from jaxgrad._kernels.eigenbasis import turn_towards
from jaxgrad._kernels.in_place import in_turn
from jaxgrad._kernels.moments import LONGEST_STEP, bounded, unbiased
from jaxgrad._optimizers.inputs import on_any_tree, unboxed
from jaxgrad._optimizers.matrices import Matrices, check_matrices, map_matrices
from jaxgrad._roles import Private
from jaxgrad._trees import unzip

BLOCK_SIZE: Any = _checks.Default(256)
_ALWAYS_AFFORDABLE = 64  # A block may be this long however thin its matrix is.
# The bases have far to go at first. Later the Gram matrices change too slowly for a turn on every step to pay.
_FIRST_STEPS, _TURN_EVERY = 64, 4
_SLOWEST = 1 - 2**-24  # A decay above this is 1 in float32, and its mean would never start.
_LARGEST = 1e14  # Sums of squares of larger gradients could overflow float32.

# The axes of a stack of matrices in blocks: i and j count the blocks, a and b the entries in one.
_GRAM = "...iajb,...icjb->...iac", "...iajb,...iajc->...jbc"
_ROTATE = "...iac,...iajb->...icjb", "...jbc,...iajb->...iajc"


class Side(NamedTuple):
    """The rows or the columns of a leaf. Both arrays are `(*stack, blocks, block size, block size)`."""

    gram: Array
    basis: Array


class ScaleBySoapState(NamedTuple):
    """State of `scale_by_soap`."""

    count: Private[Array]
    mu: Private[Any]  # The running mean of the gradient. None without momentum.
    nu: Private[Any]  # The running mean of its square, in the bases.
    sides: Private[Any]  # For each leaf, a `Side` or None for its rows and for its columns.


class _Rates(NamedTuple):
    decay: Any
    gram_decay: Any
    momentum: Any
    eps: Any


def _block(length: int, across: int, most: int) -> int:
    """A block that divides a side. One longer than the other side would outweigh the matrix."""
    # A large matrix may be sharded, mostly by a power of two. Blocks that straddled its shards would be gathered.
    count = 1 << (-(-length // most) - 1).bit_length()
    if across >= most and length % count == 0:
        return length // count
    most = min(most, max(across, _ALWAYS_AFFORDABLE), length)
    return next((size for size in range(most, 1, -1) if length % size == 0), 1)


def _first_sides(view: Matrices | None, leaf: Any, *, block_size: int) -> tuple[Side | None, Side | None]:
    if view is None or not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating):
        return None, None

    def side(axis: int) -> Side | None:
        size = _block(view.sides[axis], view.sides[1 - axis], block_size)
        if size == 1 or not view.mixed[axis]:
            return None
        gram = jnp.zeros((*view.stack, view.sides[axis] // size, size, size), wide_dtype(leaf))
        return Side(gram, gram + jnp.eye(size, dtype=gram.dtype))

    return side(0), side(1)


def _in_blocks(view: Matrices | None, sides: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if view is None or not any(sides):
        return shape
    rows, columns = (
        (1, length) if side is None else side.basis.shape[-3:-1]
        for side, length in zip(sides, view.sides, strict=True)
    )
    return *view.stack, *rows, *columns


@functools.partial(jax.jit, static_argnums=0)
def _step(
    view: Matrices | None, grad: Array, mu: Any, nu: Array, sides: Any, rates: _Rates, count: Array
) -> Any:
    """One leaf's update, and its new `mu`, `nu` and Gram matrices."""
    blocks = _in_blocks(view, sides, grad.shape)
    decay, momentum = (x if x is None else jnp.minimum(x, _SLOWEST) for x in (rates.decay, rates.momentum))
    rates = rates._replace(decay=decay, momentum=momentum)
    order = (*view.stack_axes, *view.rows, *view.columns) if view and any(sides) else tuple(range(grad.ndim))

    def in_blocks(x: Array) -> Array:
        return x.transpose(order).reshape(blocks)

    def rotate(x: Array, *, back: bool = False) -> Array:
        x = in_blocks(x)
        for spec, side in zip(_ROTATE, sides, strict=True):
            if side is not None:
                x = jnp.einsum(spec, side.basis.mT if back else side.basis, x)
        return x.reshape([grad.shape[i] for i in order]).transpose(np.argsort(order).tolist())

    def updated(spec: str, side: Side | None) -> Array | None:
        if side is None:
            return None
        terms = grad.size * side.gram.shape[-1] / side.gram.size
        newest = jnp.einsum(spec, in_blocks(g), in_blocks(g)) / terms
        return rates.gram_decay * side.gram + (1 - rates.gram_decay) * newest

    finite = jnp.isfinite(grad)
    g = jnp.where(finite, bounded(widen(grad), _LARGEST), 0)
    direction = rotate(g)
    nu = rates.decay * nu + (1 - rates.decay) * (direction * direction.conj()).real
    if mu is not None:
        mu = rates.momentum * mu + (1 - rates.momentum) * g
        direction = rotate(unbiased(mu, rates.momentum, count))
    divisor = jnp.maximum(unbiased(nu, rates.decay, count) + rates.eps, jnp.finfo(nu.dtype).tiny)
    direction *= lax.rsqrt(divisor)
    out = jnp.where(
        finite, rotate(direction if mu is None else bounded(direction, LONGEST_STEP), back=True), jnp.nan
    )
    # With the Gram matrices tied to the output, a leaf's temporaries are free before the next leaf's are needed.
    out, grams = lax.optimization_barrier((out, tuple(map(updated, _GRAM, sides))))
    return (
        narrow(out, grad.dtype, saturate=True),
        mu,
        nu,
        jax.tree.map(lambda gram, side: Side(gram, side.basis), grams, sides),
    )


def _step_anywhere(view: Matrices | None, grad: Any, *state: Any, rates: _Rates, count: Array) -> Any:
    """On a mesh's explicit axes, the compiler is left to place the products."""
    if not is_numeric(grad):
        return grad, *state
    kept = (grad, *state)
    step: Any = functools.partial(_step, view)
    if any(jax.typeof(grad).sharding.spec):
        placed = jax.tree.map(lambda x: jax.typeof(x).sharding, kept)
        step = jax.sharding.auto_axes(
            step, axes=jax.typeof(grad).sharding.mesh.explicit_axes, out_sharding=placed
        )
    return step(*kept, rates, count)


@jax.jit
def _turned(tree: Any, count: Array) -> Any:
    """Turns every basis, if that is due. Those of one shape go as one batch, which compiles once."""
    sides, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Side))
    alike = collections.defaultdict(list)
    for i, side in enumerate(sides):
        alike[jax.typeof(side.gram)].append(i)

    def turn(bases: list[Array]) -> list[Array]:
        new = {}
        for batch in alike.values():
            stacks = jnp.stack([bases[i] for i in batch]), jnp.stack([sides[i].gram for i in batch])
            new.update(zip(batch, jnp.unstack(turn_towards(*stacks)), strict=True))
        return [new[i] for i in range(len(bases))]

    is_due = bool(sides) and (count <= _FIRST_STEPS) | (count % _TURN_EVERY == 0)
    bases = when(is_due, turn, [side.basis for side in sides], every=_TURN_EVERY)
    return structure.unflatten(Side(side.gram, basis) for side, basis in zip(sides, bases, strict=True))


def scale_by_soap(
    decay: ArrayLike = 0.99,
    eps: ArrayLike = 1e-16,
    *,
    gram_decay: ArrayLike = 0.97,
    momentum: ArrayLike | None = None,
    block_size: int = BLOCK_SIZE,
    matrices: Any = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Runs RMSprop, or with `momentum` Adam, in the eigenbases of each matrix's two Gram matrices.

    For a gradient `G` and bases `P` and `Q`: `X = PᵀGQ`, `v' = ρv + (1−ρ)X²`, and the output is
    `P (X / sqrt(v' + eps)) Qᵀ`. The running means are corrected for their start at zero, as Adam's are.

    The bases start as the identity. After each of the first 64 steps, and then after every fourth, they turn a little
    towards the eigenvectors of the running means of `GGᵀ` and `GᵀG`, by matrix products alone. So no step costs much
    more than another, and no vector changes its place in `v`.
    A gradient that is not finite shows as NaN in the output, and counts as zero in the state.

    Args:
        decay: ρ, in [0, 1).
        eps: Is added under the root, so the default matches Adam's 1e-8.
        gram_decay: The decay of the Gram matrices, in [0, 1).
        momentum: Adam's `b1`, or None for no momentum and no buffer. A mean that outlasts `v` is cut to 100 times
            its root.
        block_size: The bases are block diagonal, with blocks of up to this size that divide their side. A thin
            matrix has none longer than its other side or 64, whichever is more.
        matrices: How to read each leaf: a choice, a tree of them that is a prefix of the parameters, or a function
            from the parameters to either. A choice is `"auto"`, which goes by the leaf's name and shape;
            `optax.contrib.MuonDimensionNumbers`, or in a tree None for no matrix, as optax takes them; or
            [a pattern](choosing.md#which-leaves-are-matrices) such as `"rc"`. `describe_matrices` shows the result.

    Returns:
        A transformation whose state has `count`, `mu`, `nu` (v) and `sides`.

    Example:
        >>> tx = optax.chain(jaxgrad.scale_by_soap(momentum=0.9), optax.scale_by_learning_rate(3e-3))
        >>> params = {"w": jnp.ones((4, 3))}
        >>> updates, state = tx.update(params, tx.init(params))

    Reference: Vyas et al. 2024, arXiv:2409.11321, which renews whole bases by QR every few steps.
    """
    rates = _Rates(
        _checks.number("decay", decay, 0, 1),
        _checks.number("gram_decay", gram_decay, 0, 1),
        None if momentum is None else _checks.number("momentum", momentum, 0, 1),
        _checks.number("eps", eps, 0),
    )
    block_size = _checks.static_integer("block_size", block_size, 1)
    check_matrices(matrices)

    def init(params: Any) -> Any:
        def zeros(real: bool) -> Any:
            def one(p: Any) -> Array:
                return jnp.zeros_like(p, jnp.finfo(wide_dtype(p)).dtype) if real else wide_zeros(p)

            return jax.tree.map(lambda p: one(p) if is_numeric(p) else None, params)

        sides = map_matrices(functools.partial(_first_sides, block_size=block_size), matrices, params)
        mu = None if momentum is None else zeros(real=False)
        return ScaleBySoapState(jnp.zeros((), jnp.int32), mu, zeros(real=True), unboxed(sides))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        count = jnp.asarray(optax.safe_increment(state.count))
        step = in_turn(functools.partial(_step_anywhere, rates=rates, count=count))
        mu = jax.tree.map(lambda _: None, updates) if momentum is None else state.mu
        results = map_matrices(step, matrices, updates, mu, state.nu, state.sides)
        out, mu, nu, sides = unzip(updates, results, 4)
        return out, cast_like(
            ScaleBySoapState(count, None if momentum is None else mu, nu, _turned(sides, count)), state
        )

    return on_any_tree(init, update)
