"""The modules of the model that an ONNX graph was exported from, as far as its nodes name them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_READS_ONLY_THE_SHAPE = ("Shape", "Size")


@dataclass
class Module:
    path: str
    class_name: str
    nodes: list[Any] = field(default_factory=list)
    """With those of the modules inside it, in the graph's order."""
    parts: list[Any] = field(default_factory=list)
    """Its own nodes and its children, in the order in which they end."""
    inputs: list[str] = field(default_factory=list)
    """These two are the values that cross its border, the main one first."""
    outputs: list[str] = field(default_factory=list)

    def walk(self) -> Iterator[Module]:
        yield self
        for part in self.parts:
            if isinstance(part, Module):
                yield from part.walk()


def _scopes(node: Any) -> list[tuple[str, str]]:
    """The path and the class of each module around a node, from the root inwards."""
    metadata = {entry.key: entry.value for entry in getattr(node, "metadata_props", ())}
    if paths := metadata.get("pkg.torch.onnx.name_scopes"):
        classes = ast.literal_eval(metadata["pkg.torch.onnx.class_hierarchy"])
        # The last of each is the operator.
        scopes = zip(ast.literal_eval(paths)[:-1], classes)
        return [(path, name.rpartition(".")[2]) for path, name in scopes if path]
    # The older exporter gives names such as /encoder/layer.0/output/MatMul, and /stage/stage.0/Conv in a Sequential.
    found, path, last = [], "", ""
    for part in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        own = part.removeprefix(f"{last}.")
        path, last = f"{path}.{own}".lstrip("."), part
        found.append((path, ""))
    return found


def _varying_values(graph: Any) -> set[str]:
    """Those that depend on the elements of an input, and not only on weights and shapes."""
    varying = {value.name for value in graph.input} - {weight.name for weight in graph.initializer}
    for node in graph.node:
        if node.op_type not in _READS_ONLY_THE_SHAPE and not varying.isdisjoint(node.input):
            varying.update(node.output)
    return varying


def _scopes_of_nodes(graph: Any, varying: set[str]) -> Iterator[tuple[Any, list[tuple[str, str]]]]:
    """The optimiser's new nodes name no module, and go to that of the node before them."""
    scopes_of_value: dict[str, list[tuple[str, str]]] = {}
    for node in graph.node:
        scopes = _scopes(node)
        if not scopes and not getattr(node, "metadata_props", None) and not node.name.startswith("/"):
            scopes = next((scopes_of_value[name] for name in node.input if name in scopes_of_value), [])
        if not varying.isdisjoint(node.output):
            scopes_of_value.update(dict.fromkeys(node.output, scopes))
            yield node, scopes


def read(graph: Any) -> Module:
    """The root."""
    varying, root = _varying_values(graph), Module("", "")
    modules, readers = {"": root}, defaultdict(list)
    for node, scopes in _scopes_of_nodes(graph, varying):
        around = root
        root.nodes.append(node)
        for path, class_name in scopes:
            module = modules.setdefault(path, Module(path, class_name))
            module.nodes.append(node)
            around.parts = [part for part in around.parts if part is not module] + [module]
            around = module
        around.parts.append(node)
        for name in node.input:
            readers[name].append(id(node))
    results = {value.name for value in graph.output}
    for module in modules.values():
        own, made = set(map(id, module.nodes)), [name for node in module.nodes for name in node.output]
        is_made = set(made)
        given = (name for node in module.nodes for name in node.input if name in varying and name not in is_made)
        module.inputs = list(dict.fromkeys(given))
        module.outputs = [name for name in reversed(made) if name in results or not own.issuperset(readers[name])]
    return root
