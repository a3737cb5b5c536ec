"""`export`: a circuit in the form that another tool, or a paper, takes."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from ..errors import InputError, choose
from ..features.circuits.circuit import FeatureCircuit
from ..files import PathLike, as_path, atomic, inert, write_bytes, write_text
from ..graph import Ranking
from ..graph.eap_ig import to_graph_json, to_graph_tensors
from ..graph.loading import as_circuit
from . import PICTURES
from .study import Study

FORMATS = ("json", "pt", "mib", "graphml", "csv", *PICTURES)


def export(
    source: Any, path: PathLike, *, to: str | None = None, edges: int | None = None, curves: bool = False
) -> Path:
    """Write a ranking, a circuit, a circuit of features or a study's picture, and give the file's path.

    Args:
        to: By default the path's ending. "json" and "pt" are EAP-IG's graphs. "mib" makes `path` a folder for a
            submission to MIB, which is named for its task and model, as in submission/ioi_gpt2.
        edges: The size of the circuit to take from a ranking.
        curves: As for `draw`.
    """
    target = as_path(path)
    kind = choose("format", to or target.suffix.lower()[1:], FORMATS)
    on_features = isinstance(source, FeatureCircuit)
    is_whole = on_features or isinstance(source, Study)
    if is_whole and edges is not None:
        raise InputError(f"A {type(source).__name__} has only its own size. Leave out edges, or give a ranking.")
    if (curves or isinstance(source, Study)) and kind not in PICTURES:
        raise InputError(f"A study and its curves are exported as pictures. For {kind}, give a ranking or a circuit.")
    circuit, ranking = (
        source if is_whole else as_circuit(source, edges),
        source if isinstance(source, Ranking) else None,
    )
    if kind in ("json", "pt", "mib") and (on_features or (kind == "mib" and ranking is None)):
        raise InputError(f"The format {kind} needs a ranking of edges between heads and MLPs. Give one.")
    if kind in ("json", "mib"):
        target = target / "importances.json" if kind == "mib" else target
        write_text(target, json.dumps(to_graph_json(circuit, ranking), allow_nan=False))
    elif kind == "pt":
        import torch

        with atomic(target) as scratch:
            torch.save(to_graph_tensors(circuit, ranking), scratch)
    elif kind == "graphml":
        import networkx as nx

        with atomic(target) as scratch:
            nx.write_graphml(circuit.to_networkx(), scratch)
    elif kind == "csv":
        table, text = (ranking if ranking is not None and edges is None else circuit).to_table(), io.StringIO()
        rows = ([inert(x) if isinstance(x, str) else x for x in row.values()] for row in table.to_pylist())
        csv.writer(text).writerows([table.column_names, *rows])
        write_text(target, text.getvalue())
    else:
        from .figures import draw

        write_bytes(target, draw(circuit, curves=curves).encoded(kind))
    return target
