"""`circuits evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import circuit_plugin as cp

from . import options as o
from .summary import print_json, print_result


@o.grouped
def evaluate(
    *,
    model: o.ModelName,
    task: o.TaskName,
    circuit: Annotated[Path, Option(help="A circuit.json, a ranking.parquet, or a graph of EAP-IG or MIB.")],
    edges: o.Edges = None,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    unrelated: o.Unrelated = None,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Measure a saved circuit on every pair of a task, whether or not the pair helped to find it."""
    from ..graph.loading import as_circuit

    saved, pairs, others = cp.load_edges(circuit), reading.load(task), reading.load_unrelated(unrelated)
    loaded = loading.load(model)
    # Another tool's graph does not say whether its model has grouped queries.
    chosen = as_circuit(saved if saved.graph.finest == loaded.graph else cp.load_edges(circuit, loaded), edges)
    result = cp.evaluate(loaded, pairs, chosen, memory=memory, unrelated=others).to_dict()
    if as_json:
        print_json(result)
    else:
        print_result(result, chosen)
