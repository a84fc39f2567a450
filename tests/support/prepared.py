"""What `prepare` should give, worked out with `transformers` in the way of its own examples."""

import functools

import pyarrow as pa

from support.models import tokenizer_folder

BERT, MULTILINGUAL = "google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"
ROBERTA, XLMR = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"


@functools.cache
def reference(name, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name if "/" in name[:1] else tokenizer_folder(name), **options)


def read_folder(folder):
    with pa.OSFile(str(folder / "data-00000-of-00001.arrow")) as file:
        table = pa.ipc.open_stream(file).read_all()
    table.validate(full=True)
    return table.to_pydict()


def qa_rows(tokenizer, examples, max_length, stride):
    """`examples` has lists under question, context and answers."""
    rows = tokenizer(
        examples["question"],
        examples["context"],
        truncation="only_second",
        max_length=max_length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    rows["example_id"] = rows.pop("overflow_to_sample_mapping")
    found = []
    for at, (example, offsets) in enumerate(zip(rows["example_id"], rows["offset_mapping"], strict=True)):
        owners, answers = rows.sequence_ids(at), examples["answers"][example]
        first = last = 0
        if answers["text"] and 1 in owners:
            begin, end = owners.index(1), len(owners) - 1 - owners[::-1].index(1)
            start, stop = answers["answer_start"][0], answers["answer_start"][0] + len(answers["text"][0])
            if offsets[begin][0] <= start and offsets[end][1] >= stop:
                first, last = begin, end
                while first < end and offsets[first + 1][0] <= start:
                    first += 1
                while last > begin and offsets[last - 1][1] >= stop:
                    last -= 1
        found.append((first, last))
    rows["start_positions"], rows["end_positions"] = map(list, zip(*found, strict=True))
    return rows


def ner_rows(tokenizer, sentences, labels, max_length, stride):
    options = {"is_split_into_words": True, "max_length": max_length, "stride": stride}
    rows = tokenizer(
        sentences, truncation=True, return_overflowing_tokens=True, return_offsets_mapping=True, **options
    )
    rows["example_id"] = rows.pop("overflow_to_sample_mapping")
    whole = tokenizer(sentences, is_split_into_words=True, add_special_tokens=False, verbose=False)
    step = max_length - tokenizer.num_special_tokens_to_add() - stride
    rows["word_ids"], rows["labels"] = [], []
    del rows["offset_mapping"]
    for at, example in enumerate(rows["example_id"]):
        words, everything = rows.word_ids(at), [None, *whole.word_ids(example)]
        before = iter(everything[(at - rows["example_id"].index(example)) * step :])
        rows["word_ids"].append([-1 if word is None else word for word in words])
        rows["labels"].append(
            [-100 if word is None or word == next(before) else labels[example][word] for word in words]
        )
    return rows


def assert_same(ours, theirs):
    for name, column in theirs.items():
        if name == "offset_mapping":
            column = [[list(pair) for pair in row] for row in column]
        assert len(ours[name]) == len(column), name
        for at, (mine, wanted) in enumerate(zip(ours[name], column, strict=True)):
            assert mine == wanted, f"{name}, row {at}"
    assert ("token_type_ids" in ours) == ("token_type_ids" in theirs)
