"""Sentences with entities, written as character spans in the shape of each annotation tool's export."""

import json

from support.command import write_jsonl
from support.tables import write_table
from support.tagged import tags_of


def in_characters(words, entities):
    """The text, and its spans as [start, end, label]."""
    text = " ".join(words)
    ends = [len(" ".join(words[:count])) for count in range(len(words) + 1)]
    return text, [[ends[start] + (start > 0), ends[end], label] for label, start, end in entities]


def in_utf16(text, spans):
    return [[*(len(text[:at].encode("utf-16-le")) // 2 for at in span[:2]), span[2]] for span in spans]


def objects(spans, keys=("start", "end", "label")):
    return [dict(zip(keys, span, strict=True)) for span in spans]


def predicted(text, spans):
    found = [one | {"text": text[one["start"] : one["end"]], "score": 0.5} for one in objects(spans)]
    return {"text": text, "entities": found}


def regions(text, spans, counted=None):
    return [
        {"start": start, "end": end, "text": text[span[0] : span[1]].replace("\n", "\\n"), "labels": [label]}
        for span, (start, end, label) in zip(spans, counted or spans, strict=True)
    ]


def annotation(text, spans, counted=None, **more):
    result = [{"value": value, "type": "labels"} for value in regions(text, spans, counted)]
    choice = {"value": {"choices": ["news"]}, "type": "choices"}
    return {"completed_by": 1, "result": [*result, choice], "was_cancelled": False} | more


def task(text, *annotations):
    guess = [annotation(text, [[0, 1, "GUESS"]])]
    return {"id": 7, "annotations": list(annotations), "predictions": guess, "data": {"text": text}}


def prodigy(text, spans, **more):
    row = {"text": text, "tokens": [{"text": text, "start": 0, "end": len(text), "id": 0}]}
    return row | {"_view_id": "ner_manual", "answer": "accept"} | {"spans": objects(spans)} | more


def _sparse(row):
    return {key: value for key, value in row.items() if value != []}


_OFFSETS = ("start_offset", "end_offset", "label")
ROWS = {
    **{f"predict.{format}": predicted for format in ("jsonl", "csv", "parquet")},
    "pandas.csv": lambda text, spans: {"id": 1, "text": text, "entities": [*map(tuple, spans)]},
    "doccano.jsonl": lambda text, spans: {"text": text, "label": in_utf16(text, spans), "Comments": []},
    "doccano-early.jsonl": lambda text, spans: {"data": text, "label": in_utf16(text, spans)},
    "doccano-relations.jsonl": lambda text, spans: {
        "text": text,
        "entities": objects(in_utf16(text, spans), _OFFSETS),
        "relations": [],
    },
    "label-studio.json": lambda text, spans: task(text, annotation(text, spans)),
    "label-studio-early.json": lambda text, spans: task(text, annotation(text, spans, in_utf16(text, spans))),
    "label-studio-min.json": lambda text, spans: _sparse(
        {"text": text, "label": regions(text, spans), "annotation_id": 3}
    ),
    "label-studio.csv": lambda text, spans: {
        "annotation_id": 3,
        "label": json.dumps(regions(text, spans)) if spans else "",
        "text": text,
    },
    "prodigy.jsonl": lambda text, spans: _sparse(prodigy(text, spans)),
    "spacy-docs.jsonl": lambda text, spans: {"text": text, "ents": objects(spans), "spans": {}, "tokens": []},
    "spacy-pairs.json": lambda text, spans: [text, {"entities": spans}],
    "spacy-pairs.jsonl": lambda text, spans: [text, {"entities": spans}],
}
EXPORTS = [*ROWS, "spacy-corpus.json", "spacy-corpus.jsonl"]


def write_export(path, made):
    """The file's name, one of EXPORTS, says its shape."""
    if path.name in ROWS:
        return write_table(path, [ROWS[path.name](*in_characters(*sentence)) for sentence in made])
    tagged = (zip(words, tags_of(len(words), entities, "BILOU"), strict=True) for words, entities in made)
    sentences = [{"tokens": objects(pairs, ("orth", "ner"))} for pairs in tagged]
    documents = [
        {"id": 0, "paragraphs": [{"raw": None, "sentences": some}, {"sentences": []}]}
        for some in (sentences[:3], sentences[3:])
    ]
    if path.suffix == ".jsonl":
        return write_jsonl(path, documents)
    path.write_text(json.dumps(documents, indent=2))
    return path
