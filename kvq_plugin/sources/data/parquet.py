"""Streams the rows of a Parquet file as records."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvq_plugin.errors import InputError

# The signature, and the first byte of the Thrift header that always follows it.
MAGIC = b"PAR1\x15"
# Larger than a line's limit, since a row may embed images.
MAX_ROW_BYTES = 16 * 2**20

_BATCH_ROWS = 16
_BUFFER_BYTES = 2**20


def rows(path: Path, on_progress: Callable[[float], None]) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Unbuffered or pre-buffered, pyarrow would hold a whole row group, which may be the file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            # Times are never text, and not all of them convert to Python's.
            columns = [
                one.name for one in file.schema_arrow if not pyarrow.types.is_temporal(one.type)
            ]
            done = 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                for row in (batch.slice(index, 1) for index in range(len(batch))):
                    if row.nbytes > MAX_ROW_BYTES:
                        raise InputError(f"is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
                    yield _without_nulls(row.to_pylist(maps_as_pydicts="strict")[0])
                done += len(batch)
                on_progress(done / file.metadata.num_rows)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"cannot be read as Parquet ({error}); copy or save it again") from None


def _without_nulls(value: Any) -> Any:
    """A column's structs all have the same fields, so each holds nulls for the others' keys."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value
