"""NNTrainer's execution order, which also fixes the layout of weight and data files."""

from nntcli.errors import InputError
from nntcli.graph.node import LayerNode


def topological_order(nodes: list[LayerNode]) -> list[LayerNode]:
    """The reverse post-order of a depth-first search: of two branches, the later one runs first."""
    users: dict[str, list[LayerNode]] = {node.name: [] for node in nodes}
    for node in nodes:
        for source, _ in node.inputs:
            users[source].append(node)
    finished: dict[LayerNode, None] = {}
    for root in nodes:
        if root in finished:
            continue
        path = {root: iter(users[root.name])}  # each node on it, with its unvisited users
        while path:
            node = next(reversed(path))
            user = next((user for user in path[node] if user not in finished), None)
            if user is None:
                finished[path.popitem()[0]] = None
            elif user in path:
                raise _cycle_error(list(path), user)
            else:
                path[user] = iter(users[user.name])
    return list(reversed(finished))


def _cycle_error(path: list[LayerNode], repeated: LayerNode) -> InputError:
    cycle = path[path.index(repeated) :]
    names = list(dict.fromkeys(node.section.name for node in cycle))
    culprit = next(node for node in cycle if node.keys.input_layers)
    cause = f"is part of a cycle: {' -> '.join([*names, names[0]])}"
    return culprit.section.error("input_layers", cause, "A layer cannot read its own result.")
