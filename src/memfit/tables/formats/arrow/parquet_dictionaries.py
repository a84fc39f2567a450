"""Reading a large categorical column of a Parquet file as plain values.

pyarrow holds such a column's dictionary five times over, and copies it for every batch. Values from pages
that are not encoded pile up in it. It does so wherever the Arrow schema in the footer asks for a dictionary,
and has no setting against that, so it is given a footer with another schema.
"""

import base64
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.buffers import FileBuffer
from memfit.tables.formats.arrow.layout import read
from memfit.tables.formats.arrow.parquet_pages import BY_DICTIONARY, ColumnChunk, pages

_SCHEMA_KEY: Final = b"ARROW:schema"
_MOST_ENCODED_BYTES: Final = 64 << 10  # more than any set of categories that keeps its order in the output


def is_large_dictionary(file: FileBuffer, chunk: ColumnChunk, type: Any) -> bool:
    if not pa.types.is_dictionary(type):
        return False
    sizes = (
        page.size for page in pages(file, chunk) if page.is_dictionary or page.encoding not in BY_DICTIONARY
    )
    return sum(sizes) > _MOST_ENCODED_BYTES


def plain_metadata(file: FileBuffer, metadata: Any) -> Any:
    """The file's `metadata`, with no dictionary in its Arrow schema."""
    stored = metadata.metadata[_SCHEMA_KEY]
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    plain = base64.b64encode(pa.schema(map(_plain_field, schema)).serialize())
    footer = bytes(read(file, file.length - 8 - metadata.serialized_size, file.length - 8))
    footer = footer.replace(_thrift_string(stored), _thrift_string(plain))
    reader = pq.ParquetReader(memory_pool=types.POOL)
    reader.open(pa.BufferReader(b"PAR1%b%bPAR1" % (footer, len(footer).to_bytes(4, "little"))))
    return reader.metadata


def _plain_field(field: Any) -> Any:
    type = field.type
    if types.is_extension(type) and type.storage_type.num_fields:
        type = type.storage_type
    if pa.types.is_dictionary(type):
        return field.with_type(type.value_type)
    children = [_plain_field(type.field(index)) for index in range(type.num_fields)]
    if pa.types.is_struct(type):
        return field.with_type(pa.struct(children))
    if pa.types.is_map(type):
        return field.with_type(pa.map_(*children[0].type))
    if types.is_list(type):
        return field.with_type((pa.large_list if types.is_large(type) else pa.list_)(children[0]))
    return field


def _thrift_string(data: bytes) -> bytes:
    head, length = bytearray(), len(data)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + data
