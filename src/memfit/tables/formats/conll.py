"""CoNLL: a word a line, and a blank line or a new id after each sentence. A sentence is a row."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice, starmap
from sys import getsizeof
from typing import Any, Final

from memfit.tables.cost import ROW_BYTES, VALUE_BYTES, excerpt, release, row_size, too_large, weigh
from memfit.tables.formats.conll_columns import NOT_A_WORD, TAG, ConllColumns, chosen_columns
from memfit.tables.formats.conll_layout import DOCUMENT_START, find_layout
from memfit.tables.formats.text_input import NOT_UTF8, TextInput, TextTable, TooLong
from memfit.tables.kinds import kind_of
from memfit.tables.rows import HELD_FACTOR, BadRow, ReadOptions, Row
from memfit.tables.spans import SPANS

_WORDS: Final = kind_of([""])
_EXCERPT_BYTES: Final = 16 << 10
_COMMENT: Final = re.compile(rb"#+(?:\Z|[^\t]*[ =])")
_SPACED_COMMENT: Final = re.compile(rb"#+ +[^\s,;|]")
_PREFIX_TAG: Final = re.compile(rb"[OBI]\Z|[BIESLUM][-_]\S")


class _Sentence:
    def __init__(self) -> None:
        self.line = 0
        self.words: list[str] = []
        self.tags: list[str] = []
        self.distinct_tags: dict[str, str] = {}
        self.stored_bytes = -1  # each line counts with its ending, but the last has none
        self.cost_bytes = 3 * ROW_BYTES
        self.raw = bytearray()  # its start
        self.fault: tuple[int, str] | None = None
        self.is_refused = False


class ConllTable(TextTable):
    column_hint = "; in CoNLL, give the column's number, counting from 1"

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        sample = text.sample
        chosen = chosen_columns(options.wanted) if sample.data.strip() else {}
        self._layout, columns = find_layout(sample, options)
        columns.chosen = chosen
        needs_tags = bool(options.wanted) and all(
            any(ask.role in ("tags", SPANS) for ask in alternative) for alternative in options.wanted
        )
        self._word, self._tags = columns.choose(self.name, needs_tags, bool(options.wanted))
        self._ids, self._only_ids_end = columns.ids(self.name, self._word, self._tags)
        self._known_tags = set(columns.values[self._tags.place][:256] if self._tags else ())
        self._numbered = columns.is_numbered and self._word > 0
        # With nothing else to end a sentence, the count of its words starts again.
        is_unbroken = self._numbered and len(columns.starts) == 1 and not self._ids
        self._first_number = columns.values[0][0] if is_unbroken and columns.values[0][0] in b"01" else None
        self._names = [chosen[role].column if role in chosen else role for role in ("tokens", "tags")]
        self.columns = dict.fromkeys(self._names[: 2 if self._tags else 1], _WORDS)
        if sample.complete and not sample.data.strip():
            self.columns = {}
        if line := self._layout.heading_line:
            text.note(f"{self.name}: line {line} names the columns, and the words start below it")
        self.rules = tuple(self._rules(columns))

    def _rules(self, columns: ConllColumns) -> Iterator[str]:
        """Those that the sample calls for. The first release lacked them, and read such a file otherwise."""
        layout, tags, sample = self._layout, self._tags, self.text.sample
        is_quoted = layout.quoted and (layout.separator != b"\t" or b'"' in sample.data)
        if is_quoted or layout.heading_line > 1 or (columns.headings and (layout.width > 2 or self._word)):
            yield "conll-headings"
        if self._ids or self._first_number:
            yield "conll-ids"
        marked = (line.rstrip() for line in sample.lines() if line[0] == 35 and line[1:2] != b" ")
        full = ((line, cells) for line in marked if len(cells := layout.cells(line)) == layout.width)
        if not self._numbered and any(starmap(self._is_comment, full)):
            yield "conll-comments"
        spelled = [
            tag for tag in set(columns.values[tags.place] if tags else ()) if not _PREFIX_TAG.match(tag)
        ]
        if (tags and tags.key) or any(TAG.match(tag) or tag in (b"-", b"_") for tag in spelled):
            yield "conll-tags"
        if tags and any(set(column) == {b"O"} for column in columns.values[: tags.place]):
            yield "conll-untagged-column"

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        sentence, ids = _Sentence(), dict.fromkeys(self._ids, 0)
        lines = enumerate(self.text.lines(limit_bytes), 1)
        for number, line in islice(lines, self._layout.heading_line, None):
            if isinstance(line, TooLong):
                sentence.raw = sentence.raw[:_EXCERPT_BYTES] + line.start.encode()
                sentence.stored_bytes += line.size_bytes + 1
            else:
                cells, ends = self._read(line, ids)
                if ends:
                    if sentence.words or sentence.fault:
                        yield self._finish(sentence)
                    sentence = _Sentence()
                if cells is None:  # a long comment takes memory too
                    sentence.stored_bytes = max(sentence.stored_bytes, len(line) - _EXCERPT_BYTES)
                if cells is None or sentence.is_refused:
                    continue
                sentence.stored_bytes += len(line) + 1
                if sentence.stored_bytes <= limit_bytes:
                    self._add(sentence, number, line, cells)
                    del cells
                    if sentence.cost_bytes <= HELD_FACTOR * limit_bytes:
                        continue
            size_bytes = row_size(sentence.stored_bytes, sentence.cost_bytes)
            if size_bytes > limit_bytes and not sentence.is_refused:
                reason = f"{too_large(limit_bytes)}, or put a blank line after each sentence"
                yield BadRow(
                    self.name, sentence.line or number, "line", reason, excerpt(sentence.raw), size_bytes
                )
                sentence = _Sentence()
                sentence.is_refused = True
        if sentence.words or sentence.fault:
            yield self._finish(sentence)

    def _read(self, line: bytes | bytearray, ids: dict[int, int]) -> tuple[list[Any] | None, bool]:
        """The line's cells, if it is a word's; and whether the sentence before it has ended."""
        layout = self._layout
        if not layout.has_text(line):
            return None, not self._only_ids_end
        if line[0] == 0xEF and line.startswith(codecs.BOM_UTF8) and line[3:4].strip():
            line = line[3:]  # files were joined with cat
        if line == layout.heading or line.startswith(DOCUMENT_START):
            return None, True
        cells = layout.cells(line)
        if line[0] == 35 and self._is_comment(line, cells):
            return None, False
        ends = cells[0] == self._first_number
        if ids and len(cells) == layout.width:
            for place, before in ids.items():
                if id_ := cells[place].strip():  # it may stand on only the first word
                    ids[place] = hash(bytes(id_))
                    ends |= ids[place] != before
            if cells[self._word] == DOCUMENT_START:
                return None, True
        return cells, ends

    def _add(self, sentence: _Sentence, number: int, line: bytes | bytearray, cells: list[Any]) -> None:
        layout, tags = self._layout, self._tags
        sentence.line = sentence.line or number
        if len(sentence.raw) < _EXCERPT_BYTES:
            sentence.raw += line[:_EXCERPT_BYTES]
            sentence.raw.append(10)
        if sentence.fault:
            return
        if len(cells) != layout.width or (tags and not cells[tags.place].strip()):
            count = "more" if len(cells) > layout.width else "fewer"
            reason = f"it has {count} columns than the {layout.width} of the lines around it: repair it"
            sentence.fault = number, reason
            return
        if self._numbered and not cells[0].isdigit() and NOT_A_WORD.match(cells[0]):
            return
        if layout.quoted and b'\\"' in line and layout.is_misquoted(line):
            sentence.fault = number, "a backslash comes before a quote in it: give --escape-char '\\'"
            return
        if type(line) is bytearray:
            release(line)
        try:
            word = cells[self._word].decode()
            word = word.strip(" ") or word
            if tags:
                cell = cells[tags.place].strip()
                tag = (tags.tag(cell) if tags.key else cell).decode()
                if tag not in sentence.distinct_tags:
                    sentence.cost_bytes += VALUE_BYTES + tag.__sizeof__()
                sentence.tags.append(sentence.distinct_tags.setdefault(tag, tag))
        except UnicodeDecodeError:
            sentence.fault = number, NOT_UTF8
            return
        sentence.words.append(word)
        sentence.cost_bytes += word.__sizeof__() + 36  # two list slots, and the allocator's rounding

    def _is_comment(self, line: bytes | bytearray, cells: list[Any]) -> bool:
        """`# O`, `##ing O` and `#tbt B-event` are words; `# text = ...` and `## doc-1` are comments."""
        layout = self._layout
        if self._numbered:
            return True
        if layout.width == 1:
            return len(cells) > 1
        if len(cells) == layout.width:
            tag = cells[self._tags.place].strip() if self._tags else b"O"
            if layout.separator:
                return bool(_SPACED_COMMENT.match(line)) or (b" " in tag and not tag.isupper())
            if TAG.match(tag) or tag.isupper() or tag in (b"-", b"_") or bytes(tag) in self._known_tags:
                return False
        return bool(_COMMENT.match(line))

    def _finish(self, sentence: _Sentence) -> Row | BadRow:
        size_bytes = row_size(sentence.stored_bytes, sentence.cost_bytes)
        if sentence.fault:
            line, reason = sentence.fault
            return BadRow(self.name, line, "line", reason, excerpt(sentence.raw), size_bytes)
        values = dict(zip(self._names, (sentence.words, sentence.tags), strict=True))
        fields = {role: values[name] for role, name in self.selection.fields.items()}
        cells = {name: values[name] for name in self.selection.cells}
        held_bytes = ROW_BYTES + getsizeof(cells) + weigh(sentence.words)
        held_bytes += getsizeof(sentence.tags) + weigh(list(sentence.distinct_tags))
        return Row(self.name, sentence.line, "line", fields, cells, held_bytes, False, size_bytes)
