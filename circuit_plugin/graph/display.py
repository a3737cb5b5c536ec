"""How results show themselves in notebooks."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

SHOWN_ROWS = 10


def html_table(caption: str, table: pa.Table, total: int) -> str:
    """The first rows of a table that has `total` of them."""
    rows = [table.column_names, *(row.values() for row in table.slice(0, SHOWN_ROWS).to_pylist())]
    cells = [[escape(f"{cell:.4g}" if isinstance(cell, float) else str(cell)) for cell in row] for row in rows]
    lines = [
        "".join(f"<{tag}>{cell}</{tag}>" for cell in row)
        for row, tag in zip(cells, ["th"] + ["td"] * len(cells), strict=False)
    ]
    more = f"<p>and {total - SHOWN_ROWS:,} more rows, in <code>to_table()</code></p>" * (total > SHOWN_ROWS)
    return f"<p><b>{escape(caption)}</b></p><table><tr>{'</tr><tr>'.join(lines)}</tr></table>{more}"
