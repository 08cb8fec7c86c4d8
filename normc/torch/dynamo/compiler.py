"""The torch.compile backend: each norm's region becomes an operator, and Inductor gets the rest."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from normc.api.function import Function
from normc.api.jit import jit
from normc.api.options import Options
from normc.compiler.problem import from_strides
from normc.errors import BadType, BadValue
from normc.ir.graph import finish
from normc.ir.program import Program
from normc.schedules.schedule import Schedule
from normc.torch import fakes, library, reporting
from normc.torch.dynamo import canonical, growth, inductor, nodes, regions, strides, traced
from normc.torch.dynamo.nodes import example, op_of
from normc.torch.dynamo.regions import Region
from normc.torch.dynamo.translation import Unsupported, declare_writes, kind_of_norm
from normc.torch.dynamo.views import is_view, is_whole
from normc.torch.reporting import Norm

_FOREIGN = re.compile(r"\b(\w*(layer|rms|group|batch|instance|response)_norm\w*)\b")


class _Choice(NamedTuple):
    """Patterns for the names and kinds of norms to leave, and to take even where that is slower."""

    exclude: tuple[str, ...]
    include: tuple[str, ...]


def _patterns(given: object, what: str) -> tuple[str, ...]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise BadType(f"options: {what}: got {given!r}, expected a list of norms' names or kinds")
    return tuple(patterns)


def _matches(norm: Node, patterns: Sequence[str]) -> bool:
    names = reporting.name_of(norm), _kind(norm)
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any], mode: str | None
) -> Callable[..., Any]:
    own = [field.name for field in fields(Options)]
    known, settings = [*own, *_Choice._fields], inductor.settings(options, mode)
    if unknown := [
        key for key in options if key not in known and key.replace("-", "_") not in settings
    ]:
        raise BadValue(
            f"options: got {unknown[0]!r}, expected some of {', '.join(known)}, or Inductor's"
        )
    checked = jit(lambda: None, **{key: options[key] for key in own if key in options}).options
    choice = _Choice(*(_patterns(options.get(key, ()), key) for key in _Choice._fields))
    if checked.batch_invariant or checked.tune or checked.schedule != Schedule():
        choice = choice._replace(include=("*",))  # these are promises about normc's kernels
    inductor.wake_workers(example_inputs)
    found = []
    for part in module.modules():  # checkpoints and control flow keep their bodies in submodules
        if isinstance(part, GraphModule):
            found += _rewrite(part.graph, checked, choice, nested=part is not module)
            part.recompile()
    compiled = inductor.compile_rest(module, example_inputs, settings)
    # Only now, since Inductor may have Dynamo trace the frame again and call us once more.
    reporting.record(found)
    return compiled


def _rewrite(graph: Graph, options: Options, choice: _Choice, nested: bool) -> list[Norm]:
    """Put an operator in the place of each norm's region. Returns what became of the norms."""
    for node in graph.nodes:
        declare_writes(node)
    canonical.canonicalize(graph)
    calls, found = _collapse_regions(graph, options, choice)
    canonical.restore_biases(graph)

    programs = {call: _program(call, region) for call, region in calls.items()}
    reordered: set[Node] = set()
    for call, program in programs.items():
        wanted = zip(program.outputs, map(strides.preferred_order, call.users), strict=False)
        outputs = tuple(replace(out, order=order or out.order) for out, order in wanted)
        program = programs[call] = replace(program, outputs=outputs)
        natural = fakes.output_orders(program, [example(node) for node in call.args])
        results = zip(call.users, natural, strict=True)
        reordered |= {node for node, order in results if not strides.is_eager_order(node, order)}
    _protect_saved(graph, calls, nested)
    orders = strides.restore_where_seen(graph, reordered)
    if not nested:
        canonical.gather_counters(graph)

    for call, program in programs.items():
        pairs = zip(call.users, program.outputs, strict=True)
        outputs = tuple(replace(out, order=orders.get(node, out.order)) for node, out in pairs)
        tensors = [example(node) for node in call.args]
        placed = replace(options, target=options.target or tensors[0].device.type)
        function = Function(replace(program, outputs=outputs), placed)
        call.target, call.args = library.REGION, library.operands(function, call.args)
        described = _describing(function, tensors)
        found[call] = [replace(norm, _function=described) for norm in found[call]]
    for node in graph.find_nodes(op="call_function", target=library.EXPORTED):
        node.target, node.args = library.REGION, (*node.args, [])  # or Inductor would decompose it
    graph.lint()
    return [norm for entries in found.values() for norm in entries]


def _describing(function: Function, tensors: Sequence[torch.Tensor]) -> Callable[[], Function]:
    """Gives a function whose `explain` and `source` are for these (fake) tensors. It keeps none."""
    program, hint = function.program, fakes.hint
    values = {name: hint(size) for name, size in fakes.symbols(program, tensors).items()}
    strides = {slot: tuple(map(hint, x.stride())) for slot, x in enumerate(tensors)}

    def described() -> Function:
        result = Function(program, function.options, values)
        result._example = from_strides(program, values, strides, (), {}, None)
        return result

    return functools.cache(described)


def _collapse_regions(
    graph: Graph, options: Options, choice: _Choice
) -> tuple[dict[Node, Region], dict[Node, list[Norm]]]:
    """The node that holds each region's place, and the entries for the report by their nodes."""
    found: dict[Node, list[Norm]] = {}
    calls: dict[Node, Region] = {}
    for node in graph.nodes:
        if kind_of_norm(node) and _matches(node, choice.exclude):
            node.meta[regions.EXCLUDED] = True
    for node in list(graph.nodes):
        if kind_of_norm(node) and not node._erased:
            try:
                region = growth.grow(node)
                if not _matches(node, choice.include) and (loss := growth.loss(region)):
                    raise Unsupported(loss)
            except Unsupported as error:
                if options.batch_invariant:
                    left = _left(node, str(error))
                    raise BadValue(f"batch_invariant: it cannot be kept for {left}") from None
                found[node] = [_left(node, str(error))]
            else:
                for norm in region.norms:
                    found.pop(norm, None)
                entries = _taken(region)
                calls[call := regions.collapse(region)], found[call] = region, entries
        elif not kind_of_norm(node) and _is_foreign_norm(node):
            found[node] = [_left(node, "normc has no rule for this op")]
    return calls, found


def _taken(region: Region) -> list[Norm]:
    steps = (
        n for n in region.members if not is_view(n) or (n in region.inner and op_of(n) != "getitem")
    )
    fused = tuple(kind_of_norm(node) or op_of(node) for node in steps)
    edges = tuple(
        dict.fromkeys(kind_of_norm(n) or nodes.name_of_op(n) for n in growth.edges(region))
    )
    return [Norm(reporting.name_of(n), _kind(n), fused, None, edges) for n in region.norms]


def _left(node: Node, reason: str) -> Norm:
    return Norm(reporting.name_of(node), _kind(node), (), reason)


def _is_foreign_norm(node: Node) -> bool:
    """Whether a node that has no rule is a norm, such as one of ATen's operators."""
    calls = node.op == "call_function" and node.target is not traced.call
    return calls and bool(_FOREIGN.search(_kind(node)))


def _kind(node: Node) -> str:
    return kind_of_norm(node) or getattr(node.target, "__name__", "")


def _program(call: Node, region: Region) -> Program:
    """The region's program, which also makes the casts that autocast would make of its outputs."""
    graph, results = region.translation.graph, list(call.users)
    graph._name = kind_of_norm(region.norms[0]) or ""
    values = [region.translation.values[output] for output in region.outputs]
    for i, result in enumerate(results):
        casts = {user: _autocast(user) for user in _readers(result)}
        dtypes = set(casts.values()) - {None}
        if example(result).dtype is not torch.float32 or len(dtypes) != 1:
            continue
        narrow = values[i].astype(*dtypes)
        if all(casts.values()):
            values[i] = narrow
        elif not nodes.is_ever_written(result):  # as for a matmul and the residual stream
            with call.graph.inserting_after(result):
                twin = call.graph.call_function(operator.getitem, (call, len(values)))
            twin.meta = result.meta
            values.append(narrow)
            for user in filter(casts.get, casts):
                user.replace_input_with(result, twin)
    graph.output(*values)
    return finish(graph)


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if op_of(user) not in ("size", "dim", "numel")]


def _autocast(user: Node) -> torch.dtype | None:
    """The dtype that autocast casts a float32 operand of `user` to, or that of all its views."""
    found: set[Any] = set()
    if op_of(user) in (*strides.MATMULS, *nodes.CONVOLUTIONS):
        found = {example(user).dtype}
    elif is_whole(user):
        found = set(map(_autocast, _readers(user)))
    return found.pop() if found in ({torch.float16}, {torch.bfloat16}) else None


def _protect_saved(graph: Graph, calls: Mapping[Node, Region], nested: bool) -> None:
    """Clone what a region may save for backward and the model then overwrites.

    Eager saves other tensors than a region does, so it may allow the write. Inductor drops these
    clones once the write has become a new tensor.
    """
    later: set[Any] = set()
    if nested:  # the enclosing graph may write to anything that it can reach
        later = nodes.storages([node for node in graph.nodes if nodes.is_ever_written(node)])
    for node in reversed(list(graph.nodes)):
        if node in calls and any(value.requires_grad for value in example(node)):
            for result in list(node.users):
                if nodes.storages(result) & later:
                    nodes.supersede(result, torch.clone, result)
            for source in node.all_input_nodes:
                if nodes.storages(source) & (later - nodes.writes(node)):
                    with graph.inserting_before(node):
                        clone = graph.call_function(torch.clone, (source,))
                    clone.meta["example_value"] = example(source)
                    node.replace_input_with(source, clone)
        later |= nodes.writes(node)
