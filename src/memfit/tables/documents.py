"""Which of a folder's files are documents. Only their names are looked at, unless the user asks for all."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.tables.storage.listing import Listing

DOCUMENTS: Final = "documents"
MARKUP_ENDINGS: Final = ("md", "markdown", "mdx", "rst", "adoc")

_PACKED: Final = r"(?:\.(?:gz|gzip|zst|zstd))?\Z"
_DOCUMENT: Final = re.compile(rf"(?i)\.(?:txt|text|{'|'.join(MARKUP_ENDINGS)}){_PACKED}")
_TABLE: Final = re.compile(rf"(?i)\.(?:[ct]sv|jsonl?|ndjson|conllu?|iob2?|bio){_PACKED}")
# A folder of tables has these too.
_ABOUT_A_FOLDER: Final = re.compile(r"(?i)readme|licen[cs]e|copying|notice|changelog|citation|sources")
_NOT_A_DOCUMENT: Final = "not named as text or Markdown (--input-format documents reads any text file)"


@dataclass(frozen=True)
class DocumentRule:
    # Given with --input-format documents, which takes every file that passes it, whatever its name.
    is_text: Callable[[str], bool] | None = None
    is_expected: bool = False

    def refuse_stray_tables(self, folder: str, paths: Iterable[str], parts: Iterator[str]) -> None:
        """A sample in Parquet among many documents must not be read in their place."""
        if not self.is_expected:
            return
        names = filter(_DOCUMENT.search, map(os.path.basename, paths))
        endings = Counter(os.path.splitext(name)[1] for name in names if not _ABOUT_A_FOLDER.match(name))
        first = next(parts)
        if 1 + sum(1 for _ in parts) < endings.total():
            pattern = os.path.join(folder, "**", f"*{endings.most_common(1)[0][0]}")
            raise InputError(
                f"{folder} has {endings.total():,} documents, and also Parquet or Arrow, such as {first}: "
                f"for the documents, give --input-format documents, with a pattern such as '{pattern}' if "
                "it has other text too; for the table, give a pattern of its files"
            )

    def find(
        self, folder: str, paths: Iterable[str], leave_out: Callable[[str, str], None], scratch: Path | None
    ) -> Listing:
        """The documents among `paths`, sorted; none if the folder is more like one of tables."""
        found, documents, tables = Listing(scratch), 0, 0
        for path in paths:
            name = os.path.basename(path)
            if _DOCUMENT.search(name) or (self.is_text and self.is_text(path)):
                found[path] = path
                documents += not _ABOUT_A_FOLDER.match(name)
            else:
                leave_out(path, "not made of text" if self.is_text else _NOT_A_DOCUMENT)
                tables += bool(_TABLE.search(name))
        if self.is_text and not found:
            raise InputError(f"{folder} is a folder with no text files: name one that has the documents")
        return found if self.is_text or not tables or documents > tables else Listing()


def document_path(name: str, root: str) -> str:
    """The `path` of a document's row. `root` is the job's input, if it has only one."""
    for folder in (root.rstrip("/"), os.path.normpath(root)) if root else ():
        if name.startswith(f"{folder}/"):
            return name[len(folder) :].lstrip("/")
    return name
