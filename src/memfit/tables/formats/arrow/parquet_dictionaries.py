"""Reading a large categorical column of a Parquet file as plain values.

pyarrow holds such a column's dictionary five times over, and copies it for every batch. Values from pages
that are not encoded pile up in it. It does so wherever the Arrow schema in the footer asks for a dictionary,
and has no setting against that, so it is given a footer with another schema.
"""

import base64
from collections.abc import Container
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.buffers import FileBuffer, read
from memfit.tables.formats.arrow.parquet_pages import BY_DICTIONARY, ColumnChunk, pages
from memfit.tables.formats.arrow.thrift import varint

_MOST_ENCODED_BYTES: Final = 64 << 10  # more than any set of categories that keeps its order in the output


def is_large_dictionary(file: FileBuffer, chunk: ColumnChunk) -> bool:
    held = (page for page in pages(file, chunk) if page.is_dictionary or page.encoding not in BY_DICTIONARY)
    return sum(page.size for page in held) > _MOST_ENCODED_BYTES


def plain_metadata(file: FileBuffer, metadata: Any, names: Container[str]) -> Any:
    """The file's `metadata`, with no dictionary in these columns of its Arrow schema."""
    stored = metadata.metadata[b"ARROW:schema"]
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    fields = [field.with_type(_plain(field.type)) if field.name in names else field for field in schema]
    plain = base64.b64encode(pa.schema(fields).serialize())
    footer = bytes(read(file, file.length - 8 - metadata.serialized_size, file.length - 8))
    footer = footer.replace(varint(len(stored)) + stored, varint(len(plain)) + plain)
    reader = pq.ParquetReader(memory_pool=types.POOL)
    reader.open(pa.BufferReader(b"PAR1%b%bPAR1" % (footer, len(footer).to_bytes(4, "little"))))
    return reader.metadata


def _plain(type: Any) -> Any:
    if pa.types.is_dictionary(type):
        return type.value_type
    return types.with_children(types.stored(type), _plain) if types.stored(type).num_fields else type
