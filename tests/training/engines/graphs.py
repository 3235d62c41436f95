"""Reads the graphs that the engines build for a TPU."""


def functions_of(graph):
    """The nodes of each function in a GraphDef, by the function's name."""
    return {function.signature.name: function.node_def for function in graph.library.function}


def with_called(nodes, functions):
    """Yields the nodes, and those of every function that they call."""
    for node in nodes:
        yield node
        names = [node.op] + [attr.func.name for attr in node.attr.values()]
        for name in names:
            yield from with_called(functions.get(name, ()), functions)
