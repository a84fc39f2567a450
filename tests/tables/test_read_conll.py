import pytest
from tables.test_read_support import NER, cells, read, texts, write

from memfit.errors import InputError

SENTENCES = [
    {"tokens": ["#", "José", "Ruiz", "n/a", "#tbt"], "tags": ["O", "B-PER", "I-PER", "O", "B-event"]},
    {"tokens": ["#1", '"', "null", "NaN", "\u200b", "\xa0"], "tags": ["O", "O", "O", "O", "O", "S-X"]},
]


def conll(line: str, between: str = "\n", before: str = "") -> str:
    return between.join(
        before
        + "".join(
            line.format(n=n, word=word, tag=tag) + "\n"
            for n, (word, tag) in enumerate(zip(*sentence.values(), strict=True), 1)
        )
        for sentence in SENTENCES
    )


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "eng.testa"])
@pytest.mark.parametrize(
    "content",
    [
        conll("{word}\t{tag}"),
        conll("{word}\t{tag}", between="\t\n\n").rstrip("\n"),
        conll("{word} {tag}", before="# comment\n# text = a b\n#\n"),
        conll("{word}   {tag} \r", between="\r\n"),
        conll("{word} NN B-NP {tag}", between="", before="-DOCSTART- -X- -X- O\n"),
        conll("{n}\t{word}\t{tag}\t-\t-", before="# sent_id = 1\n"),
        conll("{n}\t{word}\t{tag}\tO"),
        "word\tner\n" + conll("{word}\t{tag}"),
    ],
    ids=range(8),
)
def test_layouts(content, name, tmp_path):
    rows = read(write(tmp_path, name, content), wanted=NER)
    assert [row.cells for row in rows] == SENTENCES
    assert [row.fields for row in rows] == [{"tokens": sentence["tokens"]} for sentence in SENTENCES]


def test_the_tag_may_come_first(tmp_path):
    path = write(tmp_path, "a.bio", "O\tsee\nB-TITLE\tUp\n")
    assert cells(path, wanted=NER) == [{"tokens": ["see", "Up"], "tags": ["O", "B-TITLE"]}]


def test_words_without_tags(tmp_path):
    path = write(tmp_path, "a.conll", "# a comment\n#\n1\n#tbt\n\nb\n")
    assert cells(path, wanted=NER) == [{"tokens": ["#", "1", "#tbt"]}, {"tokens": ["b"]}]


def test_conllu_ranges_are_not_words(tmp_path):
    words = [("1", "Ve"), ("2-3", "al"), ("2", "a"), ("3", "el"), ("4", "mar"), ("5", ".")]
    path = write(tmp_path, "a.conllu", "".join(f"{n}\t{word}" + "\t_" * 8 + "\n" for n, word in words))
    assert cells(path, wanted=NER) == [{"tokens": ["Ve", "a", "el", "mar", "."]}]


@pytest.mark.parametrize("ragged", ["lost", "#lost", "lost\t", "a\tO\tO"])
def test_a_ragged_line_spoils_only_its_sentence(ragged, tmp_path):
    path = write(tmp_path, "a.conll", f"a\tO\n\nb\tB-X\n{ragged}\nc\tO\n\nd\tO\n")
    with pytest.raises(InputError, match=r"a\.conll, line 4: it has (fewer|more) columns"):
        read(path, wanted=NER)
    first, bad, last = read(path, wanted=NER, skip_bad_rows=True)
    assert (first.line, bad.raw, last.line) == (1, f"b\tB-X\n{ragged}\nc\tO", 7)


def test_a_sentence_with_no_end_is_refused(tmp_path):
    path = write(tmp_path, "a.conll", "a\tO\n" * 5000 + "\nb\tO\n")
    bad, row = read(path, wanted=NER, max_row_bytes=15_000, skip_bad_rows=True)
    assert "--max-row-bytes" in bad.reason
    assert row.fields == {"tokens": ["b"]}


def test_text_is_not_taken_for_conll(tmp_path):
    lines = ["Plan B", "Vitamin B", "Type O", "Hello world"]
    assert texts(write(tmp_path, "a.txt", "\n".join(lines)), wanted=NER) == lines
    assert texts(write(tmp_path, "a.txt", "Bob B-PER\nran O\n")) == ["Bob B-PER", "ran O"]
    assert texts(write(tmp_path, "a.tsv", "text\tlabel\nBob\tB-PER\nran\tO\n"), wanted=NER) == ["Bob", "ran"]
