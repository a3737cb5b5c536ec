"""The history as one tidy Parquet table."""

import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...files import atomic
from ...graph.storage import stamp
from .finding import Finding

if TYPE_CHECKING:
    import pyarrow as pa


def to_table(findings: list[Finding]) -> pa.Table:
    import pyarrow as pa

    plain = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    types: dict[Any, Any] = {**plain, **{kind | None: value for kind, value in plain.items()}}
    types |= {list[str]: pa.list_(pa.string()), list[float]: pa.list_(pa.float64())}
    types |= {dict[str, str]: pa.map_(pa.string(), pa.string()), datetime: pa.timestamp("us", "UTC")}
    types[dict[str, dict[str, float]] | None] = pa.map_(pa.string(), pa.map_(pa.string(), pa.float64()))
    columns = {
        name: types.get(field.annotation, pa.string())
        for name, field in Finding.model_fields.items()
        if name != "origin"
    }
    schema = pa.schema(columns, {"circuit_plugin": json.dumps(stamp("history"))})
    return pa.Table.from_pylist([finding.model_dump(exclude={"origin"}) for finding in findings], schema)


def write_table(table: pa.Table, path: Path) -> None:
    import pyarrow.parquet as pq

    with atomic(path) as scratch:
        pq.write_table(table, scratch, compression="zstd", write_page_checksum=True)
