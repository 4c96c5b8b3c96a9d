"""Rows from Parquet."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from maxqwen import files
from maxqwen.data.tables.row import Row, check_size, check_unique, is_blank
from maxqwen.errors import UserError

_BATCH_ROWS = 64  # all are unpacked before the first can be refused as too long


def parquet_rows(path: epath.Path, name: str, max_chars: int) -> Iterator[Row]:
    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet

    number = 0
    with files.reading(path), path.open("rb") as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=_BATCH_ROWS):
                check_unique(batch.schema.names, name)
                for index, field in enumerate(batch.schema):
                    if field.type == pyarrow.float32():  # Widened directly, 0.1 would become 0.10000000149.
                        shortest = batch.column(index).cast(pyarrow.string()).cast(pyarrow.float64())
                        batch = batch.set_column(index, field.name, shortest)
                for cells in batch.to_pylist():
                    number += 1
                    check_size(_characters(cells), f"{name}:{number}", max_chars)
                    if not is_blank(cells):
                        yield Row(f"{name}:{number}", cells)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{name} is not a Parquet file, or is cut off: {error}") from None


def _characters(cell: Any) -> int:
    if isinstance(cell, dict | list | tuple):
        return sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0
