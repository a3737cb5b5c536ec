"""`circuits evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import circuit_plugin as cp

from . import options as o
from .run_folder import is_follower
from .saved_task import load_as_saved, pairs_to_test
from .summary import print_json, print_result


@o.grouped
def evaluate(
    *,
    model: o.ModelName,
    task: o.TaskName,
    circuit: Annotated[Path, Option(help="A circuit.json, a ranking.parquet, or a graph of EAP-IG or MIB.")],
    edges: o.Edges = None,
    all_pairs: o.AllPairs = False,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    unrelated: o.Unrelated = None,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Measure a saved circuit on the pairs of a task that did not help to find it, with the saved task options."""
    from ..graph.loading import as_circuit

    saved = cp.load_edges(circuit)
    whole, reading = load_as_saved(task, reading, [saved.provenance])
    others, loaded = reading.load_unrelated(unrelated), loading.load(model)
    # Another tool's graph does not say whether its model has grouped queries.
    chosen = as_circuit(saved if saved.graph.finest == loaded.graph else cp.load_edges(circuit, loaded), edges)
    _, pairs = pairs_to_test(whole, loaded, [chosen], all_pairs)
    result = cp.evaluate(loaded, pairs, chosen, memory=memory, unrelated=others).to_dict()
    if is_follower():
        return
    if as_json:
        print_json(result)
    else:
        print_result(result, chosen)
