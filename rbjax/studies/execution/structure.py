"""The structure of a pytree as JSON, so that it can be rebuilt without the user's code."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def encode_structure(tree: Any) -> Any:
    """Return JSON in which a leaf is its index in `jax.tree.leaves(tree)`.

    Any other node is None or `{"type", "keys", "children"}`. A registered class is encoded as a
    named tuple if its children are attributes, and as a dict otherwise.
    """
    structure: Any = jax.tree.structure(tree)
    return _encode_node(structure.unflatten(range(structure.num_leaves)))


def _encode_node(node: Any) -> Any:
    if node is None or isinstance(node, int):
        return node
    items, _ = jax.tree.flatten_with_path(node, lambda child: child is not node)
    entries, children = [path[0] for path, _ in items], [_encode_node(c) for _, c in items]
    if type(node) in (tuple, list):
        return {"type": type(node).__name__, "keys": [], "children": children}
    has_attributes = entries and all(isinstance(e, jax.tree_util.GetAttrKey) for e in entries)
    keys = [_encode_key(entry) for entry in entries]
    return {"type": "namedtuple" if has_attributes else "dict", "keys": keys, "children": children}


def _encode_key(entry: Any) -> str | int | float:
    key: Any = getattr(entry, "key", None)
    key = key.item() if isinstance(key, np.generic) else key
    return (
        key if type(key) in (str, int, float, bool) else jax.tree_util.keystr((entry,), simple=True)
    )


def decode_structure(encoded: Any, leaves: Sequence[Any]) -> Any:
    """Rebuild a pytree from the result of `encode_structure` and its leaves."""
    if not isinstance(encoded, dict):
        return None if encoded is None else leaves[encoded]
    children = [decode_structure(child, leaves) for child in encoded["children"]]
    match encoded["type"]:
        case "dict":
            return dict(zip(encoded["keys"], children, strict=True))
        case "namedtuple":
            return collections.namedtuple("Score", encoded["keys"], rename=True)(*children)
        case "tuple":
            return tuple(children)
    return children
