"""Words and tags as people save them give the clean file's sentences, or a refusal that names the flag."""

import csv
import json

import numpy as np
import pandas
import pytest
from tables.test_read_support import NER, read, write

from memfit.errors import InputError
from memfit.tables.columns import wanted_columns
from memfit.tables.formats import open_text
from memfit.tables.rows import ReadOptions
from memfit.tables.streams import InputFile

GOLD = wanted_columns(None, None)
MADE = [
    (["Nadia", "Okoye", ",", "of", "Lagos", '"', "#"], ["B-PER", "I-PER", "O", "O", "B-LOC", "O", "O"]),
    (["1,200", "null", "d'Arc", ";", "a\\b", "##s"], ["O", "O", "B-PER", "O", "O", "O"]),
    (["Oslo"], ["B-LOC"]),
    (["It", "rained", "in", "Köln", "."], ["O", "O", "O", "B-LOC", "O"]),
]


def sentences(path, wanted=GOLD, **options):
    return [(row.fields["tokens"], row.fields["tags"]) for row in read(path, wanted=wanted, **options)]


def lines(line, between="\n", before=""):
    return between.join(
        before.format(id=id_)
        + "".join(
            line.format(id=id_, n=n, word=word, tag=tag) + "\n"
            for n, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
        )
        for id_, sentence in enumerate(MADE)
    )


def word_rows(names=("sentence_id", "words", "labels")):
    rows = [(id_, *pair) for id_, sentence in enumerate(MADE) for pair in zip(*sentence, strict=True)]
    return pandas.DataFrame(rows, columns=names)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "saving", [{}, {"index": False}, {"quoting": csv.QUOTE_ALL, "lineterminator": "\r\n"}]
)
def test_a_word_a_row_as_pandas_saves_it(tmp_path, separator, saving):
    word_rows().to_csv(path := tmp_path / "a.csv", sep=separator, **saving)
    assert sentences(path) == MADE
    assert [row.fields["tokens"] for row in read(path, wanted=NER)] == [words for words, _ in MADE]


def test_an_id_on_only_the_first_row_under_a_title_and_with_empty_rows(tmp_path):
    table = word_rows(("Sentence #", "WORD", "Tag"))
    table.insert(2, "POS", "NN")
    table["Sentence #"] = table["Sentence #"].map("Sentence: {}".format).drop_duplicates()
    rows = table[["Tag", "POS", "Sentence #", "WORD"]].to_csv(index=False).splitlines()
    rows[3:3] = [",,,", ""]
    text = "\n".join(["Names in the news,,,", "", *rows, *rows])
    assert sentences(write(tmp_path, "a.csv", text)) == MADE * 2


@pytest.mark.parametrize(
    "content",
    [
        "sent\tlemma\ttoken\tner\n" + lines("{id}\tx{n}\t{word}\t{tag}", between=""),
        "doc_id word tag\n" + lines("d1 {word} {tag}"),
        "id\tword\ttag\n" + lines("{id}\t{word}\t{tag}", between=""),
        "word\ttag\tphrase\n" + lines("{word}\t{tag}\t{id}", between=""),
        "seq\tword\ttag\n" + lines("{n}\t{word}\t{tag}"),
        "word\ttag\tner\n" + lines("{word}\tNN\t{tag}"),
        "# global.columns = ID LEMMA FORM NER\n" + lines("{n}\tx\t{word}\t{tag}"),
        lines("{n}\t{word}\t{tag}", between=""),
        lines("{word}\t{tag}", before="## text-{id}\t<a:PER> b\n#doc\tits text\n"),
        lines("{n}\t{word}\t_\tX\t_\tCase=Nom\t0\troot\t_\tSpaceAfter=No|NE={tag}", before="# text = a\n"),
        lines("{n}\t{word}\t_\tX\t_\t_\t0\troot\t_\tname={tag}").replace("name=O", "_"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("name", ["a.conll", "a.tsv"])
def test_headings_ids_comments_and_pairs(tmp_path, name, content):
    assert sentences(write(tmp_path, name, content)) == MADE


@pytest.mark.parametrize("column", ["10", "NE"])
def test_a_flag_may_name_a_pair(tmp_path, column):
    path = write(tmp_path, "a.conllu", lines("{n}\t{word}" + "\t_" * 7 + "\tNE={tag}"))
    assert sentences(path, wanted_columns(None, column)) == MADE


@pytest.mark.parametrize(
    ("first", "between"),
    [("doc{id}", "\n"), ("{id}", ""), ("news", "\n"), ("{id}-w{n}", "\n"), ("NNP", "\n")],
)
def test_two_candidates_for_the_words_need_the_flag(tmp_path, first, between):
    path = write(tmp_path, "a.conll", lines(first + "\t{word}\t{tag}", between))
    with pytest.raises(InputError, match=r"column 2 has 'Nadia'.*--word-column"):
        sentences(path)
    assert sentences(path, wanted_columns("2", None)) == MADE


def test_a_first_column_of_labels_is_not_taken_for_the_words(tmp_path):
    content = "".join(
        f"{('hi', 'en', 'univ')[at % 3]}\t{line}" if line.strip() else line
        for at, line in enumerate(lines("{word}\t{tag}").splitlines(True))
    )
    path = write(tmp_path, "a.conll", content)
    with pytest.raises(InputError, match=r"column 1 has 'hi'.*column 2 has 'Nadia'.*--word-column"):
        sentences(path)
    assert sentences(path, wanted_columns("2", None)) == MADE


@pytest.mark.parametrize(
    ("name", "content", "rules"),
    [
        ("a.conll", lines("{word} NN B-NP {tag}", before="# text = a\n"), ()),
        ("a.conll", "word\tner\n" + lines("{word}\t{tag}"), ()),
        ("a.conll", lines("{n}\t{word}\t{tag}\tO"), ()),
        ("a.conll", lines("{word} O {tag}"), ("conll-untagged-column",)),
        ("a.conll", "id word tag\n" + lines("{id} {word} {tag}", ""), ("conll-headings", "conll-ids")),
        ("a.conll", lines("{word}\t{tag}", before="## text-{id}\tits text\n"), ("conll-comments",)),
        ("a.conllu", lines("{n}\t{word}" + "\t_" * 7 + "\tNE={tag}"), ("conll-tags",)),
    ],
    ids=range(7),
)
def test_rules_that_the_first_release_lacked_are_named(tmp_path, name, content, rules):
    path = write(tmp_path, name, content)
    assert sentences(path) == MADE
    assert open_text(InputFile(name, path), "conll", ReadOptions(GOLD)).rules == rules


@pytest.mark.parametrize(
    ("content", "rules"),
    [
        ("a PER-B\nb O\n", ("conll-tags",)),
        ("a B-PER\nb -\n", ("conll-tags",)),
        ("id\ttext\n1\ta\n", ("txt-as-table",)),
        ("a\n", ()),
    ],
)
def test_the_rules_of_a_txt_file(tmp_path, content, rules):
    path = write(tmp_path, "a.txt", content)
    assert open_text(InputFile("a.txt", path), "txt", ReadOptions(NER)).rules == rules


@pytest.mark.parametrize("content", ["sentence,tag\n1,O\n1,B-X\n", "sentence,word,tag\n1,,O\n1,,B-X\n"])
def test_ids_never_stand_in_for_missing_words(tmp_path, content):
    with pytest.raises(InputError, match="--word-column"):
        sentences(write(tmp_path, "a.csv", content))


def test_rows_in_another_order_are_refused(tmp_path):
    word_rows().sort_values("words").to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="sort the rows by sentence"):
        sentences(path)


def test_a_first_word_that_could_be_a_heading_is_kept(tmp_path):
    path = write(tmp_path, "a.conll", "Tag DATE\nder O\nArbeit O\n")
    assert sentences(path) == [(["Tag", "der", "Arbeit"], ["DATE", "O", "O"])]


def test_two_headed_columns_of_tags_need_the_flag(tmp_path):
    path = write(tmp_path, "a.conll", "word label ner\n" + lines("{word} O {tag}"))
    with pytest.raises(InputError, match=r"several columns of tags.*--tag-column"):
        sentences(path)
    assert sentences(path, wanted_columns(None, "ner")) == MADE


def test_flags_name_headings_in_any_language_or_give_them(tmp_path):
    word_rows(("Satz", "Wort", "Klasse")).to_csv(path := tmp_path / "a.csv", index=False)
    assert sentences(path, wanted_columns("Wort", "Klasse")) == MADE
    word_rows().to_csv(path, index=False, header=False, sep="~")
    assert sentences(path, delimiter="~", column_names=("sentence", "word", "tag")) == MADE


def test_sparks_quotes_are_refused_or_read(tmp_path):
    path = write(tmp_path, "a.csv", 'sentence,word,tag\n1,"\\"",O\n1,Oslo,B-LOC\n')
    with pytest.raises(InputError, match=r"line 2: .*--escape-char"):
        sentences(path)
    assert sentences(path, escape_char="\\") == [(['"', "Oslo"], ["O", "B-LOC"])]


@pytest.mark.parametrize("line", ["{} {}", "{}\t{}"])
def test_a_word_may_be_a_space(tmp_path, line):
    words, tags = list("A b c "), ["B-X", "I-X", "I-X", "O", "O", "O"]
    path = write(tmp_path, "a.conll", "\n".join(map(line.format, words, tags)))
    assert sentences(path) == [(words, tags)]


@pytest.mark.parametrize(
    "kind",
    [list, tuple, np.array, lambda items: np.array(items, object), lambda items: list(np.array(items))],
)
def test_lists_as_python_and_numpy_print_them(tmp_path, kind):
    made = [*MADE, (['it\'s "so"', "\n", "..."] * 40, ["O"] * 120)]
    rows = [(kind(words), kind(tags)) for words, tags in made]
    pandas.DataFrame(rows, columns=["tokens", "ner_tags"]).to_csv(path := tmp_path / "a.csv")
    assert sentences(path) == made


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.array(["a"] * 2000)), "cut short"),
        ("['a' 'b', 'c']", "list of words"),
        ("[a, b]", "list of words"),
        ("['a', str(1)]", "list of words"),
    ],
    ids=range(4),
)
def test_a_list_that_cannot_be_read_whole_is_refused(tmp_path, cell, message):
    path = write(tmp_path, "a.jsonl", json.dumps({"tokens": cell, "tags": "[0 1]"}))
    with pytest.raises(InputError, match=message):
        sentences(path)
