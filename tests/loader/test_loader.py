"""What a loader's batches hold, against pyarrow, datasets and transformers' collator."""

import gc
import os
import shutil
import threading
import time

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

from memfit import InputError, Loader, MemfitError
from memfit.loader import order
from support.folders import lists, token_table, write_folder
from support.models import FAMILIES, tokenizer_folder

PADS = {"input_ids": 7, "labels": -100, "word_ids": -1}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 40_000)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "data", token_table(500))


def expected(rows, name, left=False):
    cells = [row[name] for row in rows]
    if not isinstance(cells[0], list):
        return cells
    width, pad = max(map(len, cells)), [0, 0] if name == "offset_mapping" else PADS.get(name, 0)
    cells = [[-1 if value is None else value for value in cell] for cell in cells]
    pads = [[pad] * (width - len(cell)) for cell in cells]
    return [more + cell if left else cell + more for cell, more in zip(cells, pads, strict=True)]


def rich_table(count):
    table = token_table(count, shortest=0)
    lengths = np.array([len(row) for row in table["input_ids"].to_pylist()])
    total = int(lengths.sum())
    more = {
        "offset_mapping": lists(pa.FixedSizeListArray.from_arrays(np.arange(2 * total), 2), lengths),
        "word_ids": lists(pa.array(np.arange(total), mask=np.arange(total) % 97 == 0), lengths),
        "flags": lists(np.arange(total) % 3 == 0, lengths),
        "other": pa.array([[row] * (row % 5) for row in range(count)], pa.large_list(pa.uint16())),
        "vector": pa.FixedSizeListArray.from_arrays(np.arange(3.0 * count), 3),
        "is_odd": np.arange(count) % 2 == 1,
        "start_positions": lengths // 2,
        "title": [None if row % 61 == 0 else "né😀" * (row % 4) for row in range(count)],
        "words": [[f"w{row}", None, "é"][: row % 4] for row in range(count)],
    }
    # Columns that are not read, before those that are, each with its own count of buffers.
    unread = {
        "nothing": pa.nulls(count),
        "view": pa.array(["more than twelve bytes"] * count, pa.string_view()),
        "answers": [{"text": ["a"], "start": [1]}] * count,
        "category": pa.array(["x"] * count).dictionary_encode(),
    }
    read = dict(zip(table.column_names, table.columns, strict=True)) | more
    return pa.table(unread | read), list(read)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "options",
    [{"batch_size": 1}, {"batch_size": 13}, {"batch_size": 200, "shuffle": False}, {"max_tokens": 150}],
)
def test_every_kind_of_column_is_what_pyarrow_reads(tmp_path, side, options):
    table, names = rich_table(300)
    folder = write_folder(tmp_path / "data", table, chunk_rows=17, files=3, padding_side=side)
    rows, seen = table.to_pylist(), []
    for batch in Loader(folder, columns=names, **options):
        seen += (ids := batch["example_id"].tolist())
        chosen = [rows[number] for number in ids]
        assert list(batch) == names
        assert batch.pop("title") == [row["title"] for row in chosen]
        assert batch.pop("words") == [row["words"] for row in chosen]
        shifts = [(batch["input_ids"].shape[1] - len(row["input_ids"])) * (side == "left") for row in chosen]
        batch["start_positions"] -= torch.tensor(shifts)
        for name, tensor in batch.items():
            assert tensor.tolist() == expected(chosen, name, side == "left"), name
            kind = {"vector": torch.float32, "flags": torch.bool, "is_odd": torch.bool}.get(name, torch.int64)
            assert tensor.dtype == kind and tensor.is_contiguous()
    assert sorted(seen) == list(range(300))


def test_a_mapped_dataset_gives_the_collators_batches(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(FAMILIES["roberta"]))
    texts = [" ".join(["Marta left"] * (1 + row % 9)) for row in range(100)]
    data = datasets.Dataset.from_dict({"text": texts, "label": [row % 3 for row in range(100)]})
    data = data.map(lambda rows: tokenizer(rows["text"], return_offsets_mapping=True), batched=True)
    data.save_to_disk(tmp_path / "data", num_shards=3)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    theirs = torch.utils.data.DataLoader(
        data.remove_columns(["text", "offset_mapping"]), 8, collate_fn=collate
    )
    options = {"shuffle": False, "pad_token_id": tokenizer.pad_token_id}
    for ours, their in zip(Loader(tmp_path / "data", 8, **options), theirs, strict=True):
        torch.testing.assert_close(ours, dict(their))
    first = next(iter(Loader(tmp_path / "data", 8, columns=["label", "offset_mapping"], **options)))
    assert first["label"].tolist() == list(data["label"][:8])
    assert first["offset_mapping"].tolist() == expected(data.to_list()[:8], "offset_mapping")


def test_default_columns_are_a_models(folder, tmp_path):
    names = ["input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"]
    assert list(next(iter(Loader(folder)))) == names
    named = write_folder(tmp_path / "named", pa.table({"input_ids": [[1], [2]], "label": ["cat", "dog"]}))
    with pytest.warns(UserWarning, match="'label' holds string"):
        assert list(next(iter(Loader(named)))) == ["input_ids"]


def test_batches_that_are_kept_stay_as_they_were(tmp_path):
    table = token_table(1500, 200, 300)
    rows = table.select(["input_ids"]).to_pylist()
    loader = Loader(write_folder(tmp_path / "data", table), 8, columns=["input_ids", "example_id"])
    views = [lambda whole: whole, lambda whole: whole[:], torch.Tensor.numpy, torch.Tensor.detach]
    kept = []
    for step, batch in enumerate(loader):
        if step % 3 == 0:
            kept.append((batch["example_id"], views[step % 4](batch["input_ids"])))
        else:
            batch["input_ids"].zero_()
    del loader
    gc.collect()
    for ids, tokens in kept:
        assert tokens.tolist() == expected([rows[number] for number in ids], "input_ids")


def test_leaving_a_loop_leaves_no_thread_and_no_file(folder):
    loader = Loader(folder, 2)
    gc.collect()
    before = threading.active_count(), len(os.listdir("/proc/self/fd"))
    for _ in loader:
        assert threading.active_count() == before[0] + 1
        break
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    next(iter(loader))
    assert len(list(loader)) == 250
    assert (threading.active_count(), len(os.listdir("/proc/self/fd"))) == before


def test_a_newer_pass_ends_the_older(folder):
    loader = Loader(folder)
    with pytest.raises(MemfitError, match="make two loaders"):
        list(zip(loader, loader, strict=True))


def test_the_receipt_tells_work_from_waiting(folder):
    loader, tokens, cells = Loader(folder, 100), 0, 0
    for batch in loader:
        tokens, cells = tokens + int(batch["attention_mask"].sum()), cells + batch["input_ids"].numel()
        time.sleep(0.01)
    receipt = loader.receipt()
    assert (receipt.rows, receipt.tokens) == (500, tokens)
    assert receipt.counts == {"batches": 5, "padding": cells - tokens}
    work, wait = receipt.stages["work"], receipt.stages["wait"]
    assert work >= 0.05 and wait > 0 and receipt.background_seconds > 0
    assert receipt.wait_share == pytest.approx(wait / (wait + work), abs=0.003)
    assert receipt.seconds == pytest.approx(sum(receipt.stages.values()), abs=0.001)


def test_tensors_go_to_the_device_and_text_stays(tmp_path):
    folder = write_folder(tmp_path / "data", pa.table({"input_ids": [[1], [2, 3]], "id": ["a", "b"]}))
    (batch,) = Loader(folder, device="meta", columns="input_ids,id", shuffle=False)
    assert (batch["input_ids"].device.type, batch["input_ids"].shape, batch["id"]) == (
        "meta",
        (2, 2),
        ["a", "b"],
    )


def test_a_device_that_this_torch_lacks_is_refused_at_once(folder):
    with pytest.raises(InputError, match="device xla is not available"):
        Loader(folder, device="xla")


def test_a_launcher_with_no_process_group_gets_a_warning(folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="every process will read every row") as caught:
        Loader(folder)
        Loader(folder, world_size=1)
    assert [warning.filename for warning in caught] == [__file__]


def test_no_rows_and_more_files_than_stay_open(tmp_path):
    empty = write_folder(tmp_path / "empty", token_table(0))
    assert list(Loader(empty)) == list(Loader(empty, max_tokens=9)) == []
    many = write_folder(tmp_path / "many", token_table(140), files=150)
    assert sorted(torch.cat([b["example_id"] for b in Loader(many, columns="example_id")])) == list(
        range(140)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size takes a whole number"),
        ({"batch_size": 8, "max_tokens": 99}, "give only one"),
        ({"max_tokens": 39}, "raise max_tokens to 40"),
        ({"max_tokens": 99, "columns": ["example_id"]}, "needs a column of lists"),
        ({"columns": ["input_id"]}, "no column 'input_id' .it has input_ids, "),
        ({"columns": []}, "one or more columns"),
        ({"shuffle": "no"}, "True or False"),
        ({"world_size": 2}, "give rank as well"),
        ({"world_size": 2, "rank": 2}, "from 0 to 1"),
        ({"world_size": 3, "rank": 0, "batch_size": 1}, "drop_last=True"),
        ({"device": "gpu"}, "not one that torch knows"),
        ({"device": "cuda:99"}, "not available"),
        ({"budget": "128"}, "has no unit"),
    ],
)
def test_bad_arguments(folder, options, message):
    with pytest.raises(InputError, match=message):
        Loader(folder, **options)


@pytest.mark.parametrize(
    ("columns", "description", "message"),
    [
        ({"input_ids": [[1], [2, 3]]}, {"prepared": False}, "pass pad_token_id"),
        ({"input_ids": [[1], [2, 3]]}, {"pad_token_id": None}, "no padding token"),
        ({"text": ["a"]}, {}, "tokenize it with `memfit prepare`"),
        ({"input_ids": [[1], None]}, {}, "null among rows 0 to 1"),
        ({"input_ids": [[1], [None]]}, {}, "null among rows 0 to 1"),
        ({"input_ids": [[[1], [2, 3]]]}, {}, "give them one length"),
        ({"input_ids": [{"a": 1}]}, {}, "cast or flatten it"),
        ({"labels": np.array([2**63], np.uint64)}, {}, "too large for int64"),
    ],
)
def test_data_that_makes_no_batch(tmp_path, columns, description, message):
    with pytest.raises(InputError, match=message):
        list(Loader(write_folder(tmp_path / "data", pa.table(columns), **description)))


def test_rows_of_one_length_need_no_padding_token(tmp_path):
    folder = write_folder(tmp_path / "data", token_table(9, 5, 5), prepared=False)
    assert [batch["input_ids"].shape for batch in Loader(folder)] == [(9, 5)]


def test_rows_of_one_length_are_found_without_their_offsets(tmp_path):
    """`halves` has one length in each of its two files, and so is not such a column."""
    table = token_table(600, 5, 5).select(["input_ids", "example_id"])
    more = {
        "offset_mapping": [[[row, at] for at in range(3)] for row in range(600)],
        "code": [f"{row:04d}" for row in range(600)],
        "words": [["é" * (row % 3), str(row)] for row in range(600)],
        "halves": [[row] * (2 + row // 300) for row in range(600)],
    }
    for name, cells in more.items():
        table = table.append_column(name, [cells])
    rows, seen = table.to_pylist(), []
    for batch in Loader(write_folder(tmp_path / "data", table, 17, 2), 13, columns=table.column_names):
        seen += (ids := batch["example_id"].tolist())
        for name, cell in batch.items():
            found = cell if isinstance(cell, list) else cell.tolist()
            assert found == expected([rows[number] for number in ids], name), name
    assert sorted(seen) == list(range(600))


def test_what_is_not_a_folder_of_data(tmp_path, folder):
    data = datasets.Dataset.from_dict({"input_ids": [[1]]})
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "splits")
    packed = write_folder(tmp_path / "packed", table := token_table(9), prepared=False)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(str(next(packed.glob("*.arrow"))), table.schema, options=options) as writer:
        writer.write_table(table)
    mixed = write_folder(tmp_path / "mixed", table, files=2, prepared=False)
    shutil.copyfile(next((tmp_path / "splits/test").glob("*.arrow")), max(mixed.glob("*.arrow")))
    for source, message in [
        (tmp_path / "splits", "the splits train, test: give one"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "no memfit.json"),
        (folder / "state.json", "is a file"),
        (data, "save_to_disk"),
        (packed, "is compressed"),
        (mixed, "has different columns"),
    ]:
        with pytest.raises(InputError, match=message):
            Loader(source, pad_token_id=0)


@pytest.mark.parametrize("prepared", [True, False])
def test_a_file_cut_anywhere_is_refused(tmp_path, prepared):
    folder = write_folder(tmp_path / "data", token_table(6), chunk_rows=2, prepared=prepared)
    (path,) = folder.glob("*.arrow")
    for size in reversed(range(0, path.stat().st_size, 8)):
        os.truncate(path, size)
        with pytest.raises(InputError, match=path.name):
            Loader(folder, pad_token_id=0)


def test_damage_never_ends_in_another_error(tmp_path):
    table, names = rich_table(8)
    (path,) = write_folder(tmp_path / "data", table, chunk_rows=4).glob("*.arrow")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in random.integers(len(whole), size=120):
        path.write_bytes(whole[:at] + bytes([random.choice([0, 1, 127, 255])]) + whole[at + 1 :])
        try:
            list(Loader(path.parent, columns=names))
        except MemfitError:
            refused += 1
    assert refused > 8


def test_a_file_that_changes_under_the_loader(folder):
    loader = Loader(folder, 1)
    (path,) = folder.glob("*.arrow")
    with pytest.raises(InputError, match="changed after the loader opened it"):
        for _ in loader:
            os.truncate(path, 1000)
    with pytest.raises(InputError, match="changed after the loader opened it"):
        list(loader)
