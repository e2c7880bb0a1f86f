"""Reading saved results."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from rbjax.errors import CheckpointError, InputError
from rbjax.studies.execution.checkpoint import as_directory, read_checkpoint
from rbjax.studies.execution.structure import decode_structure
from rbjax.studies.results import Study, build_study


def load(path: str | os.PathLike, *, structure: Any = None) -> Study:
    """The finished replicates of a checkpoint, in any format version, as a `Study`.

    It needs no model and writes nothing, so it also shows the progress of a running study. Format 1
    does not record the names of the score's leaves: several leaves come as a tuple, in the order of
    `jax.tree.leaves`, unless `structure` is given.

    Args:
        path: The directory that was given as `checkpoint=`.
        structure: A pytree like the score, such as `{"covered": 0, "log_ratio": 0}`. Its values are
            not used.
    """
    directory = as_directory(path)
    versions, descriptions, blocks = read_checkpoint(directory)
    if not blocks:
        nested = sorted({file.parent.name for file in directory.glob("*/*.part")})
        hint = f" Load one of its subdirectories: {nested}." if nested else ""
        raise CheckpointError(f"{directory} is not a checkpoint with finished replicates.{hint}")
    identities = [each["settings"] if isinstance(each, dict) else each for each in descriptions]
    if any(identity != identities[0] for identity in identities):
        raise CheckpointError(f"The checkpoint {directory} holds files of different studies.")
    unflatten: Callable[[Sequence[Any]], Any]
    if versions == {1}:
        group_count, label = len(blocks[0].counts), "score"
        unflatten, has_group_axis = _unflatten_unnamed, group_count > 1
    else:
        settings, label = descriptions[0]["settings"], descriptions[0]["label"]
        unflatten = functools.partial(decode_structure, settings["score_structure"])
        has_group_axis = bool(settings["group_shape"])
    if structure is not None:
        treedef: Any = jax.tree.structure(structure)
        leaf_count = len(blocks[0].means or blocks[0].values)
        if treedef.num_leaves != leaf_count:
            raise InputError(
                f"structure has {treedef.num_leaves} leaves, but the saved score has {leaf_count}."
            )
        unflatten = treedef.unflatten
    return build_study(blocks, unflatten, has_group_axis, label)


def _unflatten_unnamed(leaves: Sequence[Any]) -> Any:
    return leaves[0] if len(leaves) == 1 else tuple(leaves)
