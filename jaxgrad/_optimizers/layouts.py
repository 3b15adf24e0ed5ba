"""Telling a leaf's matrix axes from its name and shape, as Flax, Equinox, Haiku, MaxText and PyTorch lay them out.

Another leaf is consulted only where the names tie the two together, as a layer's bias is tied to its kernel.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Words = tuple[str, ...]

_BIAS_OF = {"kernel": "bias", "weight": "bias", "w": "b"}
_VOCABULARY = 30_000  # Few layers are this wide, and few vocabularies are smaller.
_WINDOWS = (1, 3, 5, 7)

# These match a leaf's role: the last word of its name or, if that is `kernel` or the like, the one before.
_VECTOR = re.compile(
    r"(bias(es)?|(?<!up)(?<!down)scales?|gains?|gamma|beta|alpha|offset|shift|^g)(_?\d+)?$|^bias_"
    r"|(norms?|(^|_)(ln|bn|rms))(\d*|f|_(?!proj)\w*)$"
)
_TABLE = re.compile(r"(^|_)emb(?!\w*proj)|^w[tp]e$|(table|codebook)s?$")
_HEAD = re.compile(r"lm_?head$|logits(_dense)?$|^unemb|^embed_out$|^output_embedding")
_CONVOLUTION = re.compile(r"conv|patch|depthwise")
_TO_HEADS = re.compile(r"(query|key|value|(w_?|to_)?(q|k|v|kv|qkv))(_(proj|b|einsum))?")
_FROM_HEADS = re.compile(r"(out|output|(w_?)?o)(_proj)?|c_proj|to_out|attn_vec_einsum")
_MAXTEXT_DENSE = re.compile(r"wi(_\d)?|wo|w(q|kv)_a|gate|router")
_ADAPTER = re.compile(r"(lora_?)?([ab])")

# These match anywhere in a name.
_ATTENTION = re.compile(r"att(n|ention)")
_FEED_FORWARD = re.compile(r"mlp|ffn|feed_?forward|expert|\b(wi(_\d)?|(up|down|gate)_proj)\b")
_EXPERTS = re.compile(r"(moe(?!_layers)|(?<!shared_)expert)(?!.*(att(n|ention)|shared_|\b(gate|router)\b))")
_FIRST_CONVOLUTION = re.compile(
    r"(params\.)?((layers\.)?0|conv(_?0|1|_in|_init|2d(_0)?)?|stem.*|.*patch.*)\.\w+"
)
_LAST_LAYER = re.compile(r"(params\.)?(head|output|output_layer)\.(kernel|weight|w)")


class Axes(NamedTuple):
    """The axes of a leaf that are joined into rows and into columns. Any other axis counts separate matrices.

    A side that is not `mixed` lists separate things, as an embedding's rows do.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    mixed: tuple[bool, bool] = (True, True)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    words: Words
    shape: Shape
    model: Mapping[Words, Shape]

    @property
    def name(self) -> str:
        return ".".join(self.words)

    @property
    def suffix(self) -> str:
        """`kernel`, `weight` or `w`, if the name ends in one."""
        return self.words[-1] if self.words[-1] in _BIAS_OF else ""

    @property
    def _role_index(self) -> int:
        return max(len(self.words) - 1 - bool(self.suffix), 0)

    @property
    def role(self) -> str:
        return self.words[self._role_index]

    @property
    def bias(self) -> Shape | None:
        return self.model.get((*self.words[:-1], _BIAS_OF[self.suffix])) if self.suffix else None

    def sibling(self, role: str) -> Shape | None:
        """The shape of the leaf whose name differs only in its role."""
        return self.model.get((*self.words[: self._role_index], role, *self.words[self._role_index + 1 :]))

    def axes(self, rows: Iterable[int], columns: Iterable[int]) -> Axes:
        """Negative axes count from the end."""
        rank = len(self.shape)
        return Axes(tuple(i % rank for i in rows), tuple(i % rank for i in columns))


def guess_axes(names: Sequence[str], shapes: Sequence[Shape]) -> list[Axes | None]:
    """The axes of each leaf of a model, or None for a scalar, a vector or a stack of vectors."""
    # PEFT puts the adapter's name, `default`, between the role and `weight`.
    words: list[Words] = [
        tuple(re.findall(r"\w+", name.lower().replace(".default.", "."))) or ("",) for name in names
    ]
    model = dict(zip(words, shapes, strict=True))
    leaves = [_Leaf(*each, model) for each in zip(words, shapes, strict=True)]
    scanned, has_table = _scanned_modules(leaves), any(map(_is_table, leaves))

    def one(leaf: _Leaf) -> Axes | None:
        if _is_vector(leaf, scanned):
            return None
        axes = leaf.axes([0], [1]) if len(leaf.shape) == 2 else _matrix_axes(leaf)
        return _without_vocabulary(leaf, axes, has_table)

    return list(map(one, leaves))


def _module_of_layers(leaf: _Leaf) -> Words | None:
    """The path up to a `layers` or `blocks` that no layer's number follows."""
    for i, (word, following) in enumerate(zip(leaf.words, leaf.words[1:], strict=False)):
        if word in ("layers", "blocks") and not following.isdigit():
            return leaf.words[: i + 1]
    return None


def _scanned_modules(leaves: Sequence[_Leaf]) -> set[Words]:
    """The modules of layers in which every leaf starts with one axis, and some leaf has a matrix after it."""
    shapes = collections.defaultdict(list)
    for leaf in leaves:
        shapes[_module_of_layers(leaf)].append(leaf.shape)
    return {
        module
        for module, own in shapes.items()
        if module and len({shape[:1] for shape in own}) == 1 and max(map(len, own)) > 2
    }


def _is_vector(leaf: _Leaf, scanned: set[Words]) -> bool:
    shape, bias, last = leaf.shape, leaf.bias, leaf.words[-1]
    if len(shape) < 2 or not math.prod(shape):
        return True
    if leaf.suffix == "kernel" or (bias is not None and len(bias) < len(shape)):
        return False
    if _VECTOR.search(leaf.role) or (leaf.suffix == "weight" and bias == shape):
        return True
    if leaf.suffix or "lora" in leaf.name or _is_table(leaf):
        return False
    weight = leaf.model.get((*leaf.words[:-1], f"w{last[1:]}"), ())
    return (
        (last.startswith("b") and len(weight) > len(shape))  # `b1` beside `w1`.
        or (max(shape) == math.prod(shape) and not last.startswith("w"))  # Such as a class token.
        or (len(shape) == 2 and _module_of_layers(leaf) in scanned)
    )


def _is_table(leaf: _Leaf) -> bool:
    is_layer = leaf.bias is not None or "patch" in leaf.role
    return bool(_TABLE.search(leaf.role)) and not is_layer and len(leaf.shape) <= 3 - bool(leaf.suffix)


def _without_vocabulary(leaf: _Leaf, axes: Axes, has_table: bool) -> Axes:
    """Marks the side that lists tokens, if there is one."""
    if len(axes.rows + axes.columns) > 2:
        return axes
    rows, columns = (leaf.shape[i] for i in axes.rows + axes.columns)
    if max(rows, columns) >= _VOCABULARY and not _FEED_FORWARD.search(leaf.name):
        in_rows = rows >= columns
    elif _HEAD.search(leaf.role) or (has_table and _LAST_LAYER.fullmatch(leaf.name)):
        in_rows = leaf.suffix == "weight" if leaf.suffix else rows > columns
    elif _is_table(leaf):
        in_rows = True
    else:
        return axes
    return axes._replace(mixed=(not in_rows, in_rows))


def _matrix_axes(leaf: _Leaf) -> Axes:
    """Of a leaf with three axes or more."""
    if _EXPERTS.search(leaf.name) or _is_table(leaf):
        return leaf.axes([-2], [-1])
    is_attention = _TO_HEADS.fullmatch(leaf.role) or _FROM_HEADS.fullmatch(leaf.role)
    if axes := _by_bias(leaf):
        return axes if is_attention else _without_depthwise(leaf, axes)
    if axes := _convolution(leaf) or _by_window(leaf, last=True):
        return _without_depthwise(leaf, axes)
    if axes := _adapter(leaf) or _to_heads(leaf) or _from_heads(leaf):
        return axes
    if axes := _by_window(leaf, last=False):
        return _without_depthwise(leaf, axes)
    return _dense(leaf)


def _by_bias(leaf: _Leaf) -> Axes | None:
    """A bias has the axes of the stack and of the outputs. That decides, unless it fits in two ways."""
    shape, bias, rank = leaf.shape, leaf.bias, len(leaf.shape)
    if not bias:
        return None
    fits = set()
    for first in range(1, rank):  # Of the outputs' axes.
        outputs = range(first, rank)
        fits |= {
            leaf.axes(range(stack, first), outputs)
            for stack in range(first)
            if bias == shape[:stack] + shape[first:]
        }
        if first > 1 and bias == (shape[first], shape[1], *shape[first + 1 :]):  # Layers second.
            fits.add(leaf.axes([0, *range(2, first)], outputs))
        # PyTorch and Equinox hold the outputs first, and Equinox gives the bias a 1 for each axis of a window.
        if leaf.suffix == "weight" and bias[:first] == shape[:first] and math.prod(bias[first:]) == 1:
            fits.add(leaf.axes([first - 1], outputs))
    return fits.pop() if len(fits) == 1 else None


def _convolution(leaf: _Leaf) -> Axes | None:
    """One that is named so. Flax holds the window first, and Equinox and PyTorch last."""
    shape = leaf.shape
    inside = leaf.role.isdigit() or leaf.role == "proj"
    if not _CONVOLUTION.search(".".join(leaf.words[-3:]) if inside else leaf.role):
        return None
    named = re.search(r"conv\w*?([123])d", leaf.role)
    rank = min(len(shape), 2 + (int(named[1]) if named else 2))
    is_short = shape[-1] < shape[-rank] or (leaf.suffix == "weight" and shape[-1] <= max(_WINDOWS))
    split = 1 - rank if is_short and leaf.suffix != "kernel" else -1
    return leaf.axes(range(-rank, split), range(split, 0))


def _by_window(leaf: _Leaf, *, last: bool) -> Axes | None:
    """A convolution that only its square window shows."""
    if len(leaf.shape) < 4:
        return None
    height, width = leaf.shape[-2:] if last else leaf.shape[-4:-2]
    if height != width or not (width in _WINDOWS or _CONVOLUTION.search(leaf.name)):
        return None
    if last:
        is_flax = leaf.suffix == "kernel" or leaf.shape[-4] == leaf.shape[-3] <= width
        return None if is_flax else leaf.axes([-4], [-3, -2, -1])
    return leaf.axes([-4, -3, -2], [-1]) if width <= leaf.shape[-1] or leaf.suffix == "kernel" else None


def _without_depthwise(leaf: _Leaf, axes: Axes) -> Axes:
    """A filter with one input for each output mixes no channels. A model's first layer just has a grey image."""
    inputs = axes.rows[::-1] if len(axes.rows) > 1 else axes.columns
    if len(inputs) == 1 or leaf.shape[inputs[0]] > 1:
        return axes
    is_first = len(inputs) > 2 and _FIRST_CONVOLUTION.fullmatch(leaf.name)
    return axes if is_first else axes._replace(mixed=(False, False))


def _adapter(leaf: _Leaf) -> Axes | None:
    """LoRA's rank may be below the number of layers. The axes that both factors have are the stack."""
    found = _ADAPTER.fullmatch(leaf.role)
    if not found or "lora" not in leaf.name:
        return None
    shape, is_first = leaf.shape, found[2] == "a"
    other = leaf.sibling(leaf.role[:-1] + ("b" if is_first else "a")) or shape
    stack = range(max(min(len(shape), len(other)) - 2, 0))
    if stack and shape[0] != other[0] and shape[1] == other[1]:
        stack = range(1, 2)
    own = [i for i in range(len(shape)) if i not in stack]
    split = -1 if is_first else 1
    return leaf.axes(own[:split], own[split:])


def _longest(shape: Shape) -> int:
    """The last of the longest axes."""
    return max(range(len(shape)), key=lambda i: (shape[i], i))


def _to_heads(leaf: _Leaf) -> Axes | None:
    """`(width, heads, size)`, with layers before or after the width."""
    shape = leaf.shape
    if not _TO_HEADS.fullmatch(leaf.role):
        return None
    width = _longest(shape[:-1])
    if width == len(shape) - 2:  # Gemma's is `(heads, width, size)`. Any other has its heads joined already.
        return leaf.axes([-2], [-3, -1] if leaf.role.endswith("einsum") else [-1])
    if len(shape) == 3 and shape[-1] >= shape[0] and leaf.role not in ("query", "key", "value"):
        return None
    return leaf.axes([width], [-2, -1])


def _from_heads(leaf: _Leaf) -> Axes | None:
    """`(heads, size, width)`, with layers before or after the heads."""
    if not _FROM_HEADS.fullmatch(leaf.role) or _FEED_FORWARD.search(leaf.name):
        return None
    *leading, size, width = leaf.shape
    heads = len(leading) - 1
    if len(leading) == 2:
        query = next(filter(None, map(leaf.sibling, ("query", "wq_b", "q_proj", "wq", "q"))), ())
        if query[0] > query[1] if len(query) == 4 else leading[0] * size == width != leading[1] * size:
            heads = 0
    is_named = leaf.role == "out" or _ATTENTION.search(leaf.name)
    if leading[heads] * size == width or (is_named and leading[heads] < width >= 2 * size):
        return leaf.axes([heads, -2], [-1])
    return None


def _dense(leaf: _Leaf) -> Axes:
    """A stack of plain matrices, or of heads that no name shows."""
    shape = leaf.shape
    width = _longest(shape[:-1])
    if _MAXTEXT_DENSE.fullmatch(leaf.role):
        is_second = shape[width] > 2 * shape[-2]
    elif shape[-3] % (shape[-2] * shape[-1]) == 0:
        return leaf.axes([-3], [-2, -1])
    else:  # Only so lopsided a shape is more likely a few layers than very many thin matrices.
        is_second = len(shape) == 3 and shape[0] > 8 * shape[1] and shape[2] > shape[1]
    return leaf.axes([width if is_second and leaf.suffix != "weight" else -2], [-1])
