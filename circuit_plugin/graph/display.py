"""How results show themselves in notebooks."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING, Any

from ..errors import need_extra

if TYPE_CHECKING:
    import pyarrow as pa

SHOWN_ROWS = 10


class Tabular:
    def to_table(self) -> pa.Table:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """`to_table()` as a DataFrame."""
        need_extra("pandas", "pandas", "to_pandas")
        return self.to_table().to_pandas()


def html_table(caption: str, table: pa.Table, total: int, shown: int = SHOWN_ROWS) -> str:
    """The first rows of a table that has `total` of them."""
    rows = [table.column_names, *(row.values() for row in table.slice(0, shown).to_pylist())]
    cells = [
        [escape(f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else str(cell)) for cell in row]
        for row in rows
    ]
    lines = [
        "".join(f"<{tag}>{cell}</{tag}>" for cell in row)
        for row, tag in zip(cells, ["th"] + ["td"] * len(cells), strict=False)
    ]
    more = f"<p>and {total - shown:,} more rows, in <code>to_table()</code></p>" * (total > shown)
    return f"<p><b>{escape(caption)}</b></p><table><tr>{'</tr><tr>'.join(lines)}</tr></table>{more}"
