"""`prepare` stays inside its plan on the worst text, and its budget does not change what it writes."""

import random
import string

import pytest

import memfit
from memfit.memory.allocator import trim
from memfit.memory.meter import process_bytes
from support.command import MIB, run, smallest_budget, write_jsonl
from support.prepared import BERT, ROBERTA
from support.texts import prose


def worst_texts():
    """A token for each byte; rows of next to nothing; words that never repeat; no space at all."""
    rng = random.Random(0)
    yield from ("!" * 3000 for _ in range(300))
    yield from ("🙂" * 16_000 for _ in range(8))
    yield from ("" if at % 2 else "a" for at in range(40_000))
    for length in (3, 9, 90):
        letters = "".join(rng.choices(string.ascii_lowercase, k=300_000))
        for at in range(0, len(letters), 3000):
            yield " ".join(letters[start : start + length] for start in range(at, at + 3000, length))
    yield "".join(rng.choices(string.ascii_letters + "字", k=200_000))


def rows_for(task, texts):
    for text in texts:
        if task == "ner":
            words = list(text[:2000]) if text[:1] == "!" else text.split()
            yield {"tokens": words, "tags": ["O"] * len(words)}
        else:
            yield {"question": "Who?", "context": text} if task == "qa" else {"text": text}


@pytest.mark.parametrize(
    ("name", "task", "flags"),
    [
        (BERT, "text", ["--max-length", 4096, "--keep-columns", "text"]),
        (ROBERTA, "pack", []),
        (BERT, "pretrain", []),
        (ROBERTA, "qa", []),
        (BERT, "ner", []),
    ],
    ids=["text", "pack", "pretrain", "qa", "ner"],
)
@pytest.mark.slow_but("text")
def test_the_smallest_budget_holds_and_changes_nothing(tmp_path, name, task, flags):
    source = write_jsonl(tmp_path / "in.jsonl", rows_for(task, worst_texts()))
    # A low row limit, whose room would otherwise hide a mistake in the rest of the plan.
    arguments = [name, source, "--task", task, *flags, "--max-row-bytes", "256KiB", "-o"]
    smallest = smallest_budget(*arguments, tmp_path / "tight", verb="prepare")
    written = []
    for output, budget in (("tight", smallest), ("ample", "2GiB")):
        done = run("prepare", *arguments, tmp_path / output, "--budget", budget)
        assert done.status == 0, done.stderr
        print(task, budget, done.peak_bytes // MIB, "MiB of", done.receipt["planned_peak_bytes"] // MIB)
        assert done.peak_bytes <= done.receipt["planned_peak_bytes"] <= done.receipt["budget_bytes"]
        written.append((tmp_path / output / "data-00000-of-00001.arrow").read_bytes())
    assert written[0] == written[1]


@pytest.mark.parametrize("task", ["text", "pack", "qa"])
@pytest.mark.slow_but("qa")
def test_rows_at_the_limit(tmp_path, task):
    large = ("🙂 " + prose(0, 5000) * 150)[:4_000_000]
    source = write_jsonl(tmp_path / "in.jsonl", rows_for(task, [large, "a", large, large[::-1]]))
    arguments = [
        BERT,
        source,
        "--task",
        task,
        *["--keep-columns", "text"] * (task == "text"),
        "-o",
        tmp_path / "out",
    ]
    done = run("prepare", *arguments, "--budget", smallest_budget(*arguments, verb="prepare"))
    print(task, done.peak_bytes // MIB, "MiB of", done.receipt["planned_peak_bytes"] // MIB)
    assert done.status == 0 and done.peak_bytes <= done.receipt["planned_peak_bytes"]


def test_a_question_larger_than_a_tight_budget_allows_is_refused_before_any_work(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", rows_for("qa", ["a", " " * (20 * MIB)]))
    arguments = [BERT, source, "--task", "qa", "--skip-bad-rows", "-o", tmp_path / "out"]
    refused = run("prepare", *arguments, "--budget", "256MiB")
    assert refused.status == 3 and "--max-row-bytes" in refused.stderr and refused.peak_bytes < 256 * MIB
    done = run("prepare", *arguments, "--budget", f"{refused.receipt['smallest_budget_bytes']}B")
    assert (done.status, done.receipt["rows"], done.receipt["counts"]["rejected"]) == (0, 2, 0)


def test_a_call_hands_back_what_it_has_freed(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", rows_for("text", ["a"]))
    memfit.prepare(ROBERTA, source, tmp_path / "out", quiet=True)
    held_bytes = process_bytes("RssAnon")
    trim()
    assert held_bytes - process_bytes("RssAnon") < 4 * MIB
