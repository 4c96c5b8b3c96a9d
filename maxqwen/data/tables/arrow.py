"""Rows from Parquet and Arrow."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from maxqwen.data.tables.row import Row, characters, check_size, check_unique, is_blank
from maxqwen.errors import UserError
from maxqwen.storage import files

_BATCH_ROWS = 64  # all are unpacked before the first can be refused as too long


def arrow_rows(path: epath.Path, name: str, suffix: str, max_chars: int, *, drop_nulls: bool = False) -> Iterator[Row]:
    """Yields the rows of a Parquet or Arrow file.

    These formats give each object the keys of all the others, as nulls. `drop_nulls` takes them out again.
    """
    import pyarrow
    import pyarrow.compute

    number = 0
    with files.reading(path), path.open("rb") as file:
        try:
            for batch in _batches(file, suffix):
                check_unique(batch.schema.names, name)
                for index, field in enumerate(batch.schema):
                    if field.type == pyarrow.float32():  # Widened directly, 0.1 would become 0.10000000149.
                        shortest = batch.column(index).cast(pyarrow.string()).cast(pyarrow.float64())
                        batch = batch.set_column(index, field.name, shortest)
                kinds = {field.name: field.type for field in batch.schema}
                for stored in batch.to_pylist():
                    number += 1
                    check_size(characters(stored), f"{name}:{number}", max_chars)
                    cells = {column: _decoded(cell, kinds[column], drop_nulls) for column, cell in stored.items()}
                    if not is_blank(cells):
                        yield Row(f"{name}:{number}", cells, is_columnar=True)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
            kind = "a Parquet" if suffix == ".parquet" else "an Arrow"
            raise UserError(f"{name} is not {kind} file, or is cut off: {error}") from None


def _batches(file: Any, suffix: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if suffix == ".parquet":
        yield from pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=_BATCH_ROWS)
        return
    # Arrow's file format is its stream format, which `save_to_disk` writes, after these 8 bytes.
    if file.read(8) != b"ARROW1\0\0":
        file.seek(0)
    for batch in pyarrow.ipc.open_stream(file):
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _decoded(cell: Any, kind: Any, drop_nulls: bool) -> Any:
    """`datasets` stores values of mixed types as JSON text, in a type that says so."""
    if isinstance(cell, str):
        return json.loads(cell) if getattr(kind, "extension_name", None) == "arrow.json" else cell
    if isinstance(cell, dict):
        kept = {key: value for key, value in cell.items() if value is not None or not drop_nulls}
        struct = getattr(kind, "storage_type", kind)
        return {key: _decoded(value, struct.field(key).type, drop_nulls) for key, value in kept.items()}
    if isinstance(cell, list) and hasattr(kind, "value_type"):
        return [_decoded(value, kind.value_type, drop_nulls) for value in cell]
    return cell
