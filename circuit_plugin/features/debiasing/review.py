"""The file in which a person decides which features to remove: a table that any spreadsheet opens."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping

from ...errors import InputError, choose
from ...files import PathLike, as_path, inert, write_text
from ...graph.storage import FORMAT_VERSION
from ...tasks.cells import as_text, column_key, flatten
from ...tasks.readers import read_file
from ..bases.names import Node
from ..circuits.circuit import Card

COLUMNS = ("decision", "feature", "effect", "label", "promotes", "passages", "link", "reason", "saes")
PARTS = ("before", "token", "after")
_TEXT = r"((?>\\[\[\]|\\]|.)*?)"
_PASSAGE = re.compile(rf"{_TEXT}\[\[{_TEXT}\]\]{_TEXT}(?: \| |\Z)")


def write_review(
    path: PathLike, effects: Mapping[str, float], cards: Mapping[str, Card], saes: Mapping[str, str]
) -> None:
    """`saes` has each site's digest. It ties each row to the SAE whose feature that is."""
    if as_path(path).exists():
        raise InputError(f"{path} exists, and may hold decisions. Move it away, or choose another name.")
    table = io.StringIO()
    rows = csv.writer(table)
    rows.writerow(COLUMNS)
    for name, effect in effects.items():
        card = cards[name]
        passages = " | ".join("{}[[{}]]{}".format(*(_escaped(x[part]) for part in PARTS)) for x in card.passages)
        evidence = [card.label or "", " ".join(map(repr, card.promotes)), passages, card.link or ""]
        rows.writerow(["", name, f"{effect:.4g}", *map(inert, evidence), "", _tie(saes[Node.parse(name).site])])
    write_text(path, "\ufeff" + table.getvalue())  # The mark tells Excel that this is UTF-8.


def read_review(path: PathLike, saes: Mapping[str, str] | None) -> dict[str, str]:
    """Each feature that has a decision, with "keep" or "remove". With `saes`, each must be a feature of those."""
    advice = "Keep the columns `decision`, `feature` and `saes`."
    decisions: dict[str, str] = {}
    records = read_file(as_path(path), lambda name: column_key(name) == "feature", advice)
    for row, cells in ((row, flatten(record)) for row, record in records):
        if not {"decision", "feature", "saes"} <= set(cells):
            raise InputError(f"{path} has lost a column. {advice}")
        if cells["decision"] is not None:
            try:
                node, tie = Node.parse(cells["feature"]), as_text(cells["saes"] or "").strip().lower()
                if tie and saes is not None and tie != _tie(saes.get(node.site, "")):
                    raise InputError(
                        f"{node} was reviewed under other SAEs, whose features differ. Write a new review."
                    )
                name = node.anywhere
                decision = choose("decision", as_text(cells["decision"]).strip().lower(), ("keep", "remove"))
                if decisions.setdefault(name, decision) != decision:
                    raise InputError(f"{name} is both kept and removed.")
            except InputError as error:
                raise InputError(f"Row {row} of {path}: {error}") from None
    return decisions


def review_rows(path: PathLike) -> list[dict[str, str]]:
    """The file as it stands, for its page."""
    records = read_file(as_path(path), lambda name: column_key(name) == "feature")
    rows = [dict.fromkeys(COLUMNS, "") | {column_key(k): str(v or "") for k, v in row.items()} for _, row in records]
    return [row | {"decision": row["decision"].strip().lower()} for row in rows]


def passages_of(cell: str) -> list[list[str]]:
    """Each passage of a row, as the text before its token, the token, and the text after it."""
    found = _PASSAGE.findall(re.sub(r"^'(?=[=+@-])", "", cell)) if "[[" in cell else []
    return [[re.sub(r"\\([\[\]|\\])", r"\1", part) for part in passage] for passage in found]


def _escaped(text: str) -> str:
    """On one line, and with a backslash before whatever marks a token or parts passages."""
    return re.sub(r"[\[\]|\\]", r"\\\g<0>", re.sub(r"\r?\n", "⏎", text))


def _tie(saes: str) -> str:
    """The format's version and the SAEs' digest. A spreadsheet would take a bare digest for a number."""
    return f"v{FORMAT_VERSION}-{saes}"
