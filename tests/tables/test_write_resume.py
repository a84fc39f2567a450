"""Nothing is lost: kills, full disks, damaged state, and outputs that are not this job's to replace."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from memfit.errors import InputError
from memfit.tables import kinds
from memfit.tables.output import open_output
from memfit.tables.rows import BadRow, ResultColumn, Row

JOB = {"input": ("a.csv", 1), "model": "bert", "options": {"max_length": 128}}
ROWS = 300
NAMES = ["out.jsonl", "out.csv", "out.npy", "out.parquet", "out/"]
COLUMN = ResultColumn("embedding", "vector", 64)
COLUMNS = {"id": kinds.INT64}
GOOD = [number for number in range(ROWS) if number % 70 != 1]


class Stop(Exception):
    pass


def run(target, identity=JOB, overwrite=False, stop_at=None, inputs=(), rejects=True):
    """The row from which the job went on; None if it had nothing to do."""
    output = open_output(str(target), COLUMN)
    try:
        if (tally := output.check(identity, overwrite, inputs)) is not None:
            assert tally == {"rows": ROWS}
            return None
        done, tally = output.start(identity, COLUMNS, overwrite)
        assert tally == ({"rows": done} if done else {})
        for number in range(done, ROWS):
            if number == stop_at:
                raise Stop
            if rejects and number % 70 == 1:
                output.reject(BadRow("a.csv", number, "line", "bad", "raw"))
            else:
                output.write(Row("a.csv", number, "line", {}, {"id": number}, 100), np.full(64, number, "f4"))
            if number % 100 == 49:
                output.checkpoint({"rows": number + 1})
        output.finish({"rows": ROWS})
        return done
    finally:
        output.close()


def stop(target, at=200, **options):
    with pytest.raises(Stop):
        run(target, stop_at=at, **options)


def assert_whole(target):
    import pandas as pd  # not at the top: this file is also the program that is killed

    path = Path(target)
    if path.suffix == ".npy":
        np.testing.assert_array_equal(np.load(path)[:, -1], [n if n in GOOD else np.nan for n in range(ROWS)])
    elif path.suffix == ".csv":
        frame = pd.read_csv(path)
        assert frame["id"].tolist() == [json.loads(cell)[-1] for cell in frame["embedding"]] == GOOD
    else:
        frame = pd.read_json(path, lines=True) if path.suffix == ".jsonl" else pd.read_parquet(path)
        assert frame["id"].tolist() == [vector[-1] for vector in frame["embedding"]] == GOOD
    rejected = Path(f"{path}.rejected").read_text().splitlines()
    assert [json.loads(line)["line"] for line in rejected] == list(range(1, ROWS, 70))


def child(*arguments):
    return subprocess.run(
        [sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True, check=False
    )


@pytest.fixture(params=NAMES)
def target(request, tmp_path):
    return f"{tmp_path}/{request.param}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_job_resumes_from_its_last_checkpoint(target, tmp_path):
    stop(target, at=20)
    assert not os.listdir(tmp_path)
    stop(target, at=100)
    stop(target, at=200, overwrite=True)
    assert not os.path.exists(target)
    assert run(target) == 150
    assert_whole(target)
    assert [found.name for found in tmp_path.glob(".*.memfit/*")] == ["finished"]
    assert run(target) is None
    assert run(target, overwrite=True) == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_but("out.jsonl", "out.parquet")
def test_a_kill_at_any_step_loses_nothing(tmp_path, name):
    killed = child("kill", tmp_path, name)
    assert killed.returncode == 0, killed.stderr
    assert len(os.listdir(tmp_path)) > 30
    for folder in tmp_path.iterdir():
        target = f"{folder}/{name}"
        # A folder is absent for the instant between two renames.
        if (folder / "before").exists() and (os.path.exists(target) or name != "out/"):
            is_old = os.stat(target).st_ino == int((folder / "before").read_text())
            if not is_old:
                assert_whole(target)
        elif os.path.exists(target):
            assert_whole(target)
        run(target, overwrite=(folder / "before").exists())
        assert_whole(target)


def test_a_full_disk_is_explained_and_resumed(target):
    full = child("fill", target, 50_000)
    assert "MemfitError: the disk is full" in full.stderr
    assert "resumes" in full.stderr
    assert not os.path.exists(target)
    assert run(target) in (50, 150)
    assert_whole(target)


def test_an_old_output_stays_until_the_new_one_is_whole(path):
    path.write_text("mine")
    with pytest.raises(InputError, match="already exists: add --overwrite"):
        run(path)
    stop(path, overwrite=True)
    assert path.read_text() == "mine"
    assert run(path) == 150
    assert_whole(path)


def test_a_changed_job_is_named(path):
    changes = [
        ({**JOB, "input": ("a.csv", 2)}, "the input changed"),
        ({**JOB, "model": "other"}, "the model changed"),
        ({**JOB, "options": {"max_length": 64}}, r"--max-length \(was 128, now 64\) changed"),
    ]
    stop(path)
    for identity, message in [*changes, (None, "cannot resume")]:
        with pytest.raises(InputError, match=f"150 rows saved.*{message}.*--overwrite, which starts again"):
            run(path, identity)
    assert run(path) == 150
    for identity, message in changes:
        with pytest.raises(InputError, match=f"already exists.*{message}"):
            run(path, identity)
    stop(path, overwrite=True)
    assert run(path, changes[0][0], overwrite=True, rejects=False) == 0
    assert not Path(f"{path}.rejected").exists()


def test_an_output_that_was_touched_or_removed(path):
    run(path)
    path.unlink()
    assert run(path) == 0
    with path.open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match="changed after memfit wrote it"):
        run(path)


def test_an_output_that_appears_meanwhile_is_not_replaced(path):
    output = open_output(str(path), COLUMN)
    output.start(JOB, COLUMNS, overwrite=False)
    path.write_text("mine")
    with pytest.raises(InputError, match="something else wrote"):
        output.finish({})
    output.close()
    assert path.read_text() == "mine"


@pytest.mark.parametrize("name", ["progress", "rows", "rejected"])
@pytest.mark.parametrize("damage", [lambda data: data[:20], lambda data: data.replace(b"1", b"2", 2)])
def test_damaged_state_starts_again(path, name, damage):
    stop(path)
    damaged = path.with_name(".out.jsonl.memfit") / name
    damaged.write_bytes(damage(damaged.read_bytes()))
    assert run(path) == 0
    assert_whole(path)


def test_a_checkpoint_after_a_failed_write_saves_no_part_of_a_row(path):
    output = open_output(str(path), COLUMN)
    output.start(JOB, COLUMNS, overwrite=False)
    output.write(Row("a.csv", 0, "line", {}, {"id": 0}, 100), None)
    with pytest.raises(ValueError, match="shape"):
        output.write(Row("a.csv", 1, "line", {}, {"id": 1}, 100), np.zeros(3))
    output.checkpoint({"rows": 1})
    output.close()
    assert run(path) == 0


def test_a_job_with_no_identity_leaves_no_state(path):
    stop(path, identity=None)
    assert not os.listdir(path.parent)
    run(path)
    run(path, None, overwrite=True)
    assert sorted(os.listdir(path.parent)) == ["out.jsonl", "out.jsonl.rejected"]


def test_a_second_job_is_refused(path):
    first, second = open_output(str(path), COLUMN), open_output(str(path), COLUMN)
    second.check(JOB, True, [])
    first.start(JOB, COLUMNS, overwrite=False)
    for attempt in (lambda: second.start(JOB, COLUMNS, overwrite=True), lambda: run(path, overwrite=True)):
        with pytest.raises(InputError, match="another memfit job"):
            attempt()
    second.close()
    first.finish({})
    first.close()
    assert path.exists()


def test_inputs_and_other_peoples_files_are_never_replaced(tmp_path, path):
    path.write_text("input")
    (tmp_path / "link.jsonl").symlink_to(path)
    (tmp_path / "spark").mkdir()
    (tmp_path / "spark" / "part-00000.parquet").write_text("theirs")
    for target, inputs, message in [
        (tmp_path / "link.jsonl", [path], "would replace the input"),
        (f"{tmp_path}/", [path], "holds the input"),
        (tmp_path / "spark" / "out.parquet", [tmp_path / "spark"], "inside the input folder"),
        (f"{tmp_path}/spark/", [], "part-00000.parquet, which memfit did not write"),
        (f"{path}/", [], "is not a folder"),
        (path / "below.csv", [], "is not a folder"),
    ]:
        with pytest.raises(InputError, match=message):
            run(target, overwrite=True, inputs=inputs)
    assert sorted(os.listdir(tmp_path)) == ["link.jsonl", "out.jsonl", "spark"]


def kill_at_every_step(root, name):
    """A job for each file operation that a whole run makes, and some killed at seeded lines between them."""
    open_output(name, COLUMN)  # its imports, once
    chance = random.Random(0)
    for lines in chance.sample(range(8000), 5):
        killed_after(lines, f"{root}/line-{lines}/{name}", by_line=True)
    step = 0
    while killed_after(step, f"{root}/step-{step}/{name}", by_line=False):
        step += 1


def killed_after(steps, target, by_line):
    folder = Path(target).parent
    folder.mkdir()
    if replaces := steps % 2 == 1:
        run(target, {**JOB, "model": "old"}, rejects=False)
        (folder / "before").write_text(str(os.stat(target).st_ino))
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 9
    left = iter(range(steps, -1, -1))

    def step(*_):
        if not next(left):
            os.kill(os.getpid(), 9)
        return step

    if by_line:
        sys.settrace(step)
    else:
        sys.addaudithook(
            lambda event, _: (
                event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod") and step()
            )
        )
        os.fsync = step
    run(target, overwrite=replaces)
    os._exit(0)


if __name__ == "__main__":
    import resource

    if sys.argv[1] == "kill":
        os.fsync = lambda descriptor: None  # a kill does not lose the page cache
        kill_at_every_step(*sys.argv[2:])
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
        run(sys.argv[2])
