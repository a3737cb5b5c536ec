"""`export`: a circuit in the form that another tool, or a paper, takes."""

import csv
import json
from pathlib import Path
from typing import Any

from ..errors import InputError, choose
from ..features.circuits.circuit import FeatureCircuit
from ..features.graphs.graph import AttributionGraph
from ..features.graphs.neuronpedia import viewer_json
from ..files import PathLike, as_path, atomic, inert, write_bytes, write_text
from ..graph import Ranking
from ..graph.eap_ig import graph_json, to_graph_tensors
from ..graph.loading import as_circuit
from . import PICTURES
from .study import Study

FORMATS = ("json", "pt", "mib", "graphml", "csv", *PICTURES)


def export(
    source: Any, path: PathLike, *, to: str | None = None, edges: int | None = None, curves: bool = False
) -> Path:
    """Write a ranking, a circuit, a circuit of features, a study, an explanation or a map. Gives the file's path.

    Args:
        to: By default the path's ending. "json" and "pt" are EAP-IG's graphs. "mib" makes `path` a folder for a
            submission to MIB, which is named for its task and model, as in submission/ioi_gpt2. An attribution graph
            is written as its page ("html"), or for Neuronpedia ("json").
        edges: The size of the circuit to take from a ranking.
        curves: As for `draw`.
    """
    target = as_path(path)
    if isinstance(source, AttributionGraph):
        if choose("format for an attribution graph", to or target.suffix.lower()[1:], ("html", "json")) == "html":
            from .graph_page import graph_page

            write_text(target, graph_page(source))
        else:
            write_text(target, json.dumps(viewer_json(source, target.stem), allow_nan=False))
        return target
    kind = choose("format", to or target.suffix.lower()[1:], FORMATS)
    on_features = isinstance(source, FeatureCircuit)
    is_account = hasattr(type(source), "picture")
    is_whole = on_features or is_account or isinstance(source, Study)
    if is_account and kind not in ("csv", *PICTURES):
        raise InputError(f"A {type(source).__name__} is exported as a picture or as csv, and not as {kind}.")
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
        with atomic(target) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(graph_json(circuit, ranking))
    elif kind == "pt":
        import torch

        with atomic(target) as scratch:
            torch.save(to_graph_tensors(circuit, ranking), scratch)
    elif kind == "graphml":
        import networkx as nx

        with atomic(target) as scratch:
            nx.write_graphml(circuit.to_networkx(), scratch)
    elif kind == "csv":
        table = (ranking if ranking is not None and edges is None else circuit).to_table()
        with atomic(target) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(table.column_names)
            for part in table.to_batches(2**16):
                csv.writer(file).writerows(zip(*map(_inert_column, part.columns), strict=True))
    else:
        from .figures import draw

        write_bytes(target, draw(circuit, curves=curves).encoded(kind))
    return target


def _inert_column(column: Any) -> list[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    is_plain = not pa.types.is_string(column.type) or pc.all(pc.match_substring_regex(column, r"^\w[!-~]*$")).as_py()
    return column.to_pylist() if is_plain else [text and inert(text) for text in column.to_pylist()]
