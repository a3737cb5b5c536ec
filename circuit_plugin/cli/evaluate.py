"""`circuits evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as o
from .summary import print_json, print_result


def evaluate(
    model: o.ModelName,
    task: o.TaskName,
    circuit: Annotated[Path, Option(help="A circuit.json, a ranking.parquet, or a graph of EAP-IG or MIB.")],
    edges: o.Edges = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    metric: o.Metric = None,
    ablation: o.Ablation = None,
    column: o.Column = None,
    size: o.Size = None,
    corruption: o.Corruption = None,
    bos: o.Bos = True,
    chat: o.Chat = False,
    exact_answers: o.ExactAnswers = False,
    skip_unusable: o.SkipUnusable = False,
    unrelated: o.Unrelated = None,
    revision: o.Revision = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    remote: o.Remote = False,
    memory: o.Memory = None,
) -> None:
    """Measure a saved circuit on every pair of a task, whether or not the pair helped to find it."""
    given = dict(locals())
    import circuit_plugin as cp

    from ..graph.loading import as_circuit

    saved, pairs, others = cp.load_edges(circuit), o.task_of(given), o.unrelated_of(given)
    loaded = cp.load(model, **o.model_options(given))
    # Another tool's graph does not say whether its model has grouped queries.
    chosen = as_circuit(saved if saved.graph.finest == loaded.graph else cp.load_edges(circuit, loaded), edges)
    result = cp.evaluate(loaded, pairs, chosen, memory=memory, unrelated=others).to_dict()
    if as_json:
        print_json(result)
    else:
        print_result(result, chosen)
