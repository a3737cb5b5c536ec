"""`circuits explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import circuit_plugin as cp

from ..errors import InputError
from . import options as o
from .run_folder import is_follower
from .saved_task import load_as_saved, pairs_to_test
from .summary import out as terminal
from .summary import print_explanation, print_json


@o.grouped
def explain(
    *,
    run: Annotated[Path, Argument(help="A run's folder; or, with --model and --task, any saved circuit.")],
    model: Annotated[
        str | None, Option(help="Measure it in full on this model. Default: the run's own account.")
    ] = None,
    task: Annotated[str | None, Option(help="Any pairs of it that found the circuit are left out.")] = None,
    edges: o.Edges = None,
    out: Annotated[Path | None, Option(help="Also save the explanation as this JSON file.")] = None,
    all_pairs: o.AllPairs = False,
    as_json: o.Json = False,
    reading: o.TaskOptions,
    loading: o.ModelOptions,
    memory: o.Memory = None,
) -> None:
    """Say what each part of a circuit does."""
    from ..graph.loading import as_circuit
    from ..graph.storage import stored_kind

    if out is not None and out.exists() and stored_kind(out) != "explanation":
        raise InputError(f"{out} holds something other than an explanation. Give another --out.")
    if model is None and task is None and edges is None:
        file = run / "study.json" if run.is_dir() else run
        kind = stored_kind(file)
        about = (
            cp.Study.load(file).explanation
            if kind == "study"
            else cp.Explanation.load(file)
            if kind == "explanation"
            else None
        )
        if about is None:
            raise InputError(f"{run} holds no explanation. Give --model and --task to measure one.")
    elif model is None or task is None:
        raise InputError("That needs new measurements. Give both --model and --task.")
    else:
        file = run / ("circuit.json" if edges is None else "ranking.parquet") if run.is_dir() else run
        whole, _ = load_as_saved(task, reading, [cp.load_edges(file).provenance])
        loaded = loading.load(model)
        circuit = as_circuit(cp.load_edges(file, loaded), edges)
        about = cp.explain(loaded, pairs_to_test(whole, loaded, [circuit], all_pairs)[1], circuit, memory=memory)
    if is_follower():
        return
    if out is not None:
        about.save(out)
    if as_json:
        print_json(about.data)
    else:
        print_explanation(about)
        terminal.print(f"\nMeasured on {about.data['sample_pairs']:,} pairs. A total effect with a ~ is an estimate.")
