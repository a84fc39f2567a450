"""CoNLL files as a DataFrame. Spark's executors fetch their bytes, and memfit's own reader reads them."""

import io
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession, functions

from memfit.errors import InputError
from memfit.spark.session import Batches, bound_batches, classic, map_batches
from memfit.tables.columns import find_fields, wanted_columns
from memfit.tables.fields import clean
from memfit.tables.formats import open_text
from memfit.tables.formats.arrow.columns import column_of
from memfit.tables.formats.text_input import choose_encoding
from memfit.tables.options import FormatOptions, TaggedOptions, input_list
from memfit.tables.output.builders import builder_for
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tables.streams import CallbackFile, InputStream
from memfit.tables.table import Selection

_ROLES = ("tokens", "tags")
_OUTPUT_BYTES = 1 << 20
_File = tuple[str, int]  # its URL and its size


def read_conll(
    spark: SparkSession,
    path: str | os.PathLike[str] | list[str],
    *,
    word_column: str | int | None = None,
    tag_column: str | int | None = None,
    encoding: str | None = None,
    escape_char: str | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
) -> DataFrame:
    """A row for each sentence, with `tokens` and `tags` as arrays of strings, in the files' order.

    `path` is whatever Spark reads: a file, a folder, a glob or a list of those, on any of its file systems.
    A file is read by one task. One without tags gives null ones.
    """
    given = {name: value for name, value in locals().items() if name not in ("spark", "path")}
    if not isinstance(spark, SparkSession):
        raise InputError(f"read_conll takes the SparkSession first, not a {type(spark).__name__}")
    columns = TaggedOptions.parse(given)
    words, tags = wanted_columns(columns.word_column, columns.tag_column)[0]
    options = ReadOptions.of(
        FormatOptions.parse(given | {"input_format": "conll"}), ((words, tags), (words,)), ()
    )
    choose_encoding(b"", encoding)
    paths = input_list(path)
    if not paths or not all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in paths):
        raise InputError(f"read_conll takes a path or a list of paths, not {path!r}")
    names = list(map(str, paths))
    try:
        # Otherwise Spark passes over inner folders in silence, and reads a file that is named twice as one.
        lines = classic(spark).read.text(names, lineSep="\n", recursiveFileLookup=True)
    except AnalysisException as error:
        raise InputError(f"cannot read {', '.join(names)}: {str(error).partition(' SQLSTATE')[0]}") from None
    if not (files := len(lines.inputFiles())):
        raise InputError(f"{', '.join(names)} has no files, or only those that Spark hides (_NAME, .NAME)")
    bound_batches(spark)
    # Spark cuts a large file into blocks. Its layout and encoding belong to the whole, so it is joined again.
    lines = lines.select(
        functions.col("_metadata.file_path").alias("file"),
        functions.col("_metadata.file_size").alias("size"),
        functions.col("_metadata.file_block_start").alias("block"),
        functions.monotonically_increasing_id().alias("number"),
        functions.col("value").cast("binary").alias("line"),
    )
    lines = lines.repartitionByRange(files, "file").sortWithinPartitions("file", "block", "number")
    schema = "tokens array<string>, tags array<string>"
    return map_batches(lines.select("file", "size", "line"), partial(_sentences, options), schema)


def _sentences(options: ReadOptions, batches: Batches) -> Batches:
    builders = [builder_for(pa.list_(pa.string())) for _ in _ROLES]
    size_bytes = 0
    for (url, file_bytes), pieces in groupby(_pieces(batches), lambda piece: piece[0]):
        chunks = filter(None, _joined((data for _, data in pieces), file_bytes))
        stream = CallbackFile(partial(next, chunks, b""))
        for row in _rows(unquote(url).removeprefix("file://").removeprefix("file:"), stream, options):
            size_bytes += sum(
                b.append(row.fields.get(role)) for b, role in zip(builders, _ROLES, strict=True)
            )
            if size_bytes >= _OUTPUT_BYTES:
                yield pa.RecordBatch.from_arrays([builder.finish() for builder in builders], _ROLES)
                size_bytes = 0
    if size_bytes:
        yield pa.RecordBatch.from_arrays([builder.finish() for builder in builders], _ROLES)


def _pieces(batches: Batches) -> Iterator[tuple[_File, bytes]]:
    """Runs of one file's lines, with line feeds between them."""
    for batch in batches:
        lines, start = column_of(batch.column(2)), 0
        for url, run in groupby(column_of(batch.column(0)).cells(0, len(batch))):
            end = start + sum(1 for _ in run)
            yield (url, batch.column(1)[start].as_py()), b"\n".join(lines.cells(start, end))
            start = end


def _joined(pieces: Iterator[bytes], file_bytes: int) -> Iterator[bytes]:
    """A file's bytes again. Only its size says whether it ended in a line feed, which matters in UTF-16."""
    total, last = 0, b""
    for number, last in enumerate(pieces):
        yield b"\n" + last if number else last
        total += len(last) + bool(number)
    # Spark may have unpacked the file. A line feed more is harmless then, unless it is half a character.
    if total + 1 == file_bytes or (total != file_bytes and (total % 2 or not last.endswith(b"\0"))):
        yield b"\n"


def _rows(name: str, stream: io.RawIOBase, options: ReadOptions) -> Iterator[Row]:
    table = open_text(InputStream(name, io.BufferedReader(stream), owned=False), "conll", options)
    table.select(Selection(find_fields(options.wanted, table.columns or (), name) or {}, ()))
    rejections, rejected, usable = Rejections(), 0, 0
    for row in table.rows(options.max_row_bytes):
        if isinstance(row, Row):
            row = clean(row, options, options.max_row_bytes)
        if isinstance(row, Row):
            usable += 1
            yield row
        elif isinstance(row, BadRow):
            if not options.skip_bad_rows:
                raise InputError(f"{row.place}: {row.reason}. skip_bad_rows=True leaves such sentences out")
            print(f"memfit: left out {row.place}: {row.reason}", file=sys.stderr)
            rejections.add(row)
            rejected += 1
    rejections.refuse_if_most(rejected, usable)
    for note in table.notes:
        print(f"memfit: note: {note}", file=sys.stderr)
