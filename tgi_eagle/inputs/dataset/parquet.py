"""Streams the rows of a Parquet file, as the `datasets` library and pandas save them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.inputs.dataset.turns import EXPECTED_KEYS, is_read

_BATCH_ROWS = 16  # each may hold pictures
_BUFFER_BYTES = 1 << 20  # without a buffer, a whole row group is read at once


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not (columns := [name for name in names if is_read(name)]):
                raise SetupError(f"{path}: expected {EXPECTED_KEYS}, but its columns are {names}")
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    yield _decoded(row, pa.struct(batch.schema))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise SetupError(f"{path}: the Parquet file is damaged: {one_line(error)}") from error


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores a field as JSON if its type varies, as a message's content may."""
    if isinstance(kind, pa.JsonType) and value is not None:
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and not pa.types.is_map(kind):
        return [_decoded(item, kind.value_type) for item in value]
    return value
