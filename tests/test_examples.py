"""The examples. Those that train run on tiny models, and on data that such a model can learn."""

import json
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.command import write_jsonl

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = ["Maria", "Peter", "Anna", "John"]
CITIES = ["Paris", "London", "Berlin", "Rome"]
FILLER = ["we", "saw", "it", "rain", "all", "day", "and", "went", "home"]


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one in this process, where torch and transformers are imported already."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # models this small only wait for a second thread
    yield run
    torch.set_num_threads(threads)


def filler(rng, most):
    return " ".join(rng.choices(FILLER, k=rng.randint(1, most)))


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def labelled(path, labels):
    rng = random.Random(0)
    rows = [{"text": f"{CITIES[row % 3]} {filler(rng, 3)}", "label": labels[row % 3]} for row in range(90)]
    return write_jsonl(path, rows)


def test_a_torch_loop_resumes_with_the_same_losses(example, zoo, tmp_path):
    rng = random.Random(0)
    (tmp_path / "in.txt").write_text("\n\n".join(f"{filler(rng, 9)}. {filler(rng, 9)}." for _ in range(50)))
    arguments, flags = (zoo(), tmp_path / "in.txt"), ("--epochs", 2, "--learning-rate", 0.02)
    unbroken = losses(example("torch_loop.py", *arguments, tmp_path / "whole", *flags))
    first = losses(example("torch_loop.py", *arguments, tmp_path / "parts", *flags, "--stop-after", 1))
    rest = losses(example("torch_loop.py", *arguments, tmp_path / "parts", *flags))
    assert len(first) == 1 and len(unbroken) >= 4 and unbroken[-1] < unbroken[0] - 1
    assert first + rest == pytest.approx(unbroken, abs=2e-4)


def test_the_trainer_trains_and_resumes_in_the_middle_of_an_epoch(example, zoo, tmp_path):
    model, table = zoo("bert", "classify"), labelled(tmp_path / "in.jsonl", [0, 1, 2])
    flags = ("--labels", 3, "--learning-rate", 0.01, "--save-steps", 8)
    assert "270 rows" in example("hf_trainer.py", model, table, tmp_path / "whole", *flags)
    resume = ("--resume", tmp_path / "whole/checkpoint-8")
    assert "148 rows" in example("hf_trainer.py", model, table, tmp_path / "rest", *flags, *resume)
    folders = model, tmp_path / "whole/model", tmp_path / "rest/model"
    before, whole, rest = (load_file(folder / "model.safetensors")["classifier.weight"] for folder in folders)
    assert (whole - before).abs().max() > 0.01
    torch.testing.assert_close(rest, whole)


@pytest.mark.slow
def test_two_ranks_share_the_rows_in_equal_steps(zoo, tmp_path):
    sentences = [f"{NAMES[row % 4]} B-PER\n" + "went O\n" * (row % 7) + "Paris B-LOC\n" for row in range(101)]
    (tmp_path / "in.conll").write_text("\n".join(sentences))
    command = [sys.executable, EXAMPLES / "ddp.py", zoo("bert", "ner"), tmp_path / "in.conll", tmp_path]
    printed = subprocess.check_output(
        [*command, "--epochs", "2", "--max-tokens", "128"], text=True, timeout=300
    )
    (steps, rows), (other_steps, other_rows) = re.findall(r"(\d+) steps, (\d+) rows", printed)
    assert steps == other_steps and int(rows) + int(other_rows) == 2 * 101
    assert len(load_file(tmp_path / "model/model.safetensors")["classifier.bias"]) >= 3


def write_squad(path, count, seed):
    rng, paragraphs = random.Random(seed), []
    for number in range(count):
        before, city = f"{filler(rng, 30)} ", rng.choice(CITIES)
        answers = [{"text": city, "answer_start": len(before)}]
        question = {"id": str(number), "question": "Where?", "answers": answers}
        paragraphs.append({"context": f"{before}{city} {filler(rng, 9)}", "qas": [question]})
    path.write_text(json.dumps({"version": "1.1", "data": [{"title": "t", "paragraphs": paragraphs}]}))
    return path


def test_question_answering_learns_answers_across_windows(example, zoo, tmp_path):
    files = write_squad(tmp_path / "train.json", 200, 0), write_squad(tmp_path / "test.json", 40, 1)
    arguments = (zoo("bert", "qa"), *files, tmp_path / "out", "--max-length", 24, "--learning-rate", 0.01)
    untrained = json.loads(example("question_answering.py", *arguments, "--epochs", 0))
    trained = json.loads(example("question_answering.py", *arguments, "--epochs", 4))
    assert untrained["exact_match"] < 50 and trained["f1"] >= trained["exact_match"] >= 90


def test_answers_are_scored_as_squad_scores_them(tmp_path):
    context = "The Eiffel Tower, in Paris"
    golds = [["eiffel tower", "x"], ["Tower in Paris"], ["Paris"]]
    questions = [{"answers": [{"text": text} for text in texts]} for texts in golds]
    path = tmp_path / "test.json"
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": context, "qas": questions}]}]}))
    score = runpy.run_path(str(EXAMPLES / "question_answering.py"))["score"]
    # An exact match; one word shared of two and three, for an F1 of 0.4; and no answer.
    found = score({0: (0.0, 0, 17), 1: (0.0, 4, 16)}, path)
    assert found == pytest.approx({"exact_match": 100 / 3, "f1": 140 / 3})


def test_a_users_own_map_feeds_the_loader(example, zoo, tmp_path):
    table = labelled(tmp_path / "in.jsonl", ["billing", "delivery", "other"])
    arguments = (zoo("bert", "classify"), table, tmp_path, "--epochs", 8, "--learning-rate", 0.01)
    first, *_, last = losses(example("datasets_map.py", *arguments))
    assert last < first / 2


def test_a_folder_is_indexed_searched_and_updated(example, tmp_path):
    folder, index = tmp_path / "notes", tmp_path / "index.parquet"
    (folder / "travel").mkdir(parents=True)
    weather = "\n\n".join(f"On day {day} {filler(random.Random(day), 9)}." * 4 for day in range(6))
    (folder / "travel/ferry.md").write_text(f"# Diary\n\n{weather}\n\n# Ferry\n\nThe ferry leaves at nine.\n")
    (folder / "bread.md").write_text("# Bread\n\nBake the loaf for forty minutes.\n")
    (folder / "parking.md").write_text("# Parking\n\nVisitors leave their cars behind the library.\n")

    def best(query):
        return example("search_folder.py", "search", index, query).splitlines()[0]

    assert example("search_folder.py", "index", folder, index).endswith(" 0 of them reused\n")
    assert "ferry.md" in best("When does the boat go?")
    (folder / "parking.md").unlink()
    (folder / "bread.md").write_text("# Bread\n\nBake the loaf for one hour.\n")
    (folder / "garage.md").write_text("# Garage\n\nVisitors park their cars underground.\n")
    chunks, reused = map(int, re.findall(r"\d+", example("search_folder.py", "index", folder, index)))
    assert chunks - 2 == reused > 1
    assert "one hour" in best("How long do I bake bread?")
    found = example("search_folder.py", "search", index, "Where can visitors park?")
    assert "garage.md" in found.splitlines()[0] and "parking.md" not in found
