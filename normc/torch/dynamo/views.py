"""The views in a Dynamo graph that the IR has: of a whole tensor, or of a part of it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from normc.torch.dynamo import nodes
from normc.torch.dynamo.nodes import example, is_call, is_cast, operand

RESHAPES = (
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "view_as",
    "reshape_as",
)
PERMUTATIONS = ("permute", "transpose", "t", "movedim", "moveaxis", "swapaxes")
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")


def index_of(node: Node) -> tuple[Any, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]


def is_split(node: object) -> bool:
    """Whether it gives a tuple of views. Its users pick them, and count as views of it."""
    if not isinstance(node, Node) or not is_call(node, *SPLITS):
        return False
    return nodes.is_plain(operand(node)) and all(is_call(user, "getitem") for user in node.users)


@nodes.remembered
def is_part(node: Node) -> bool:
    """Whether it is a split, a part of one, or a slice."""
    if not is_call(node, "getitem", "narrow", "select"):
        return is_split(node)
    return is_split(operand(node)) or (_aliases(node) and not is_whole(node))


@nodes.remembered
def is_whole(node: Node) -> bool:
    """Whether it is a view of all of its operand."""
    if is_call(node, "getitem"):
        everything = (i is None or i is ... or i == slice(None) for i in index_of(node))
        return _aliases(node) and all(everything)
    return is_call(node, *RESHAPES, *PERMUTATIONS) and _aliases(node)


@nodes.remembered
def is_view(node: Node) -> bool:
    return is_whole(node) or is_part(node)


def is_bitcast(node: Node) -> bool:
    plain = is_call(node, "view") and nodes.is_plain(node) and nodes.is_plain(operand(node))
    return plain and example(node).dtype is not example(operand(node)).dtype


def _aliases(node: Node) -> bool:
    x = operand(node)
    plain = nodes.is_plain(node) and nodes.is_plain(x)
    same = plain and example(node).dtype is example(x).dtype
    return same and nodes.storages(node) == nodes.storages(x)


@nodes.remembered
def operands(node: Node) -> list[Node]:
    """The tensors, or the split, whose values it reads."""
    only_first = is_cast(node) or is_view(node) or is_call(node, *RESHAPES)
    given = [operand(node)] if only_first else node.all_input_nodes
    tensors = [n for n in given if isinstance(example(n), torch.Tensor) or is_split(n)]
    return [n for n in tensors if nodes.constant(n) is None] or tensors


def readers(node: Node) -> list[Node]:
    """The ops that read its values, directly or through views."""
    found = (
        readers(user) if is_view(user) else [user] for user in node.users if node in operands(user)
    )
    return [user for users in found for user in users if not is_call(user, "size", "dim", "numel")]


def base_of(node: Node) -> list[Node]:
    """`node`, and each tensor that it is a view of. The last is no view."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(operand(chain[-1]))
    return chain
