"""`memfit predict` as a user meets it: flags, exit statuses, receipts, and stopping and resuming."""

import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest

import memfit
from support import texts
from support.answers import assert_same
from support.command import MEMFIT, predict, read_jsonl, write_jsonl


@pytest.fixture
def job(zoo, tmp_path):
    (tmp_path / "in.csv").write_text('id;Text \n007;Marta left\n008;\n009;"two\nlines"\n010;' + "word " * 600)
    return [zoo("bert", "classify"), tmp_path / "in.csv", "-o", tmp_path / "out.jsonl"]


def test_a_job_and_its_receipt(job):
    run = predict(*job)
    rows = read_jsonl(job[-1])
    assert (run.status, run.stdout) == (0, "") and "4 rows" in run.stderr
    assert [list(row) for row in rows] == [["id", "Text ", "classification"]] * 4
    assert [(row["id"], row["classification"] is None) for row in rows[:2]] == [("007", False), ("008", True)]
    assert run.receipt["counts"] == {"truncated": 1, "replaced": 0, "rejected": 0, "reused": 0}
    assert (run.receipt["rows"], run.receipt["tokens"]) == (4, 4 + 4 + 512)
    assert sum(run.receipt["stages"].values()) == pytest.approx(run.receipt["seconds"], abs=1e-3)


def test_a_finished_job_is_left_alone_and_a_changed_one_is_noticed(job, tmp_path):
    job[0] = shutil.copytree(job[0], tmp_path / "model")
    assert predict(*job, "--quiet").stderr == ""
    made = job[-1].stat().st_mtime_ns
    again = predict(*job, "--budget", "300MiB", "--threads", 1)
    assert again.status == 0 and "up to date" in again.stderr and job[-1].stat().st_mtime_ns == made
    assert predict(*job, "--top-k", 2).status == 2
    for path, old, new in [(job[1], b"Marta", b"Marco"), (job[0] / "config.json", b"billing", b"invoice")]:
        stamp = path.stat()
        path.write_bytes(path.read_bytes().replace(old, new))
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        changed = predict(*job)
        assert changed.status == 2 and "--overwrite" in changed.stderr
        assert predict(*job, "--overwrite").status == 0


def test_a_dry_run_writes_nothing(job, tmp_path):
    run = predict(*job, "--dry-run")
    assert run.status == 0 and all(word in run.stdout for word in ("plan", "memory", "disk", "time"))
    assert run.receipt["plan"]["estimated_rows"] == 4 and "measured_peak_bytes" not in run.receipt
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_dry_run_says_what_stands_in_the_way(job, capsys):
    def said(**flags):
        memfit.predict(*job[:2], job[-1], **flags)
        return capsys.readouterr().err

    said()
    assert "up to date" in said(dry_run=True)
    assert re.search("would be refused: .* already exists, and --top-k", said(dry_run=True, top_k=2))
    assert "refused" not in said(dry_run=True, top_k=2, overwrite=True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--budget 512", "512MiB"),
        ("--task ner", "--task classify"),
        ("--task poem", "embed, sparse, classify"),
        ("--stride 8", "does not apply"),
        ("--max-length 513", "512"),
        ("--top-k 0", "--top-k"),
        ("--threads 0", "--threads"),
        ("--shard 2/2", "0/4"),
        ("--limit -1", "--limit"),
        pytest.param("--device cuda:99", "GPU", marks=pytest.mark.slow),
        ("--dtype int4", "float32"),
        ("--text-column body", "Text"),
        ("--output-column id", "--output-column"),
        ("--revision main", "folder"),
        ("--budg 1GiB", "no --budg here: did you mean --budget?"),
    ],
)
def test_bad_usage(job, flags, named):
    run = predict(*job, *flags.split())
    assert run.status == 2 and named in run.stderr and not job[-1].exists()


def test_a_receipt_on_a_redirected_stream_keeps_what_is_there(job, tmp_path):
    with (tmp_path / "log").open("a") as log:
        subprocess.run(
            [*MEMFIT, "predict", *job[:3], "-", "--receipt", "/dev/stdout"], stdout=log, check=True
        )
    assert re.fullmatch(r'(\{"id".*\n){4}\{\n  "budget_bytes(.|\n)*', (tmp_path / "log").read_text())


def test_rows_that_could_pass_unseen(zoo, tmp_path):
    (tmp_path / "a.csv").write_text("text\none\n\ntwo\n")
    (tmp_path / "b.jsonl").write_text('{"text": "three"}\n' * 100 + '{"Text": "four"}\n')
    run = predict(zoo(), tmp_path / "a.csv", tmp_path / "b.jsonl", "-o", tmp_path / "out.npy")
    assert "a.csv: 1 blank line was left out" in run.stderr and run.receipt["counts"]["blank_lines"] == 1
    assert np.isfinite(np.load(tmp_path / "out.npy")).all(axis=1).tolist() == [True] * 103


def test_a_pipe(zoo):
    run = predict(zoo("bert", "classify"), "-", "-o", "-", input='{"text": "a\\u0000b", "n": 1.10}\n')
    assert run.stdout.startswith('{"text":"a\\u0000b","n":1.10,"classification":[{"label":')
    assert run.receipt["counts"]["replaced"] == 1


def test_a_reader_that_leaves_early(zoo, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}] * 20_000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*MEMFIT, "predict", zoo(), source, "-o", "-"], **pipes) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 1)


def test_shards_limit_and_kept_columns(job):
    found = []
    for shard in ("0/2", "1/2"):
        predict(
            *job,
            "--overwrite",
            "--limit",
            3,
            "--shard",
            shard,
            "--keep-columns",
            "id",
            "--output-column",
            "y",
        )
        found.append([(*row, row["id"]) for row in read_jsonl(job[-1])])
    assert found == [[("id", "y", "007"), ("id", "y", "009")], [("id", "y", "008")]]


def test_the_progress_bar(job):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(
        [*MEMFIT, "predict", *job, "--budget", "300MiB"], stderr=theirs, env=environment, check=True
    )
    shown = os.read(ours, 1 << 16).decode()
    assert re.search(r"4/4 rows, [\d.,]+ rows/s, [\d.]+ s left, \d+ MiB of 300 MiB", shown)


def test_python_takes_tables(zoo, tmp_path):
    frame = pd.DataFrame({"n": [1, 2], "text": ["Marta left", "Lisbon"]})
    receipt = memfit.predict(zoo(), frame, tmp_path / "out.parquet", budget=1 << 30, quiet=True)
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert receipt.rows == 2 and written["n"].tolist() == [1, 2]
    assert_same(written["embedding"].tolist(), list(memfit.load(zoo()).predict(frame["text"])))


def test_a_predictor_reads_lazily_and_survives_an_abandoned_call(zoo):
    def endless():
        while True:
            yield "Marta left"

    with memfit.load(zoo()) as predictor:
        first = next(predictor.predict(endless()))
        with pytest.raises(memfit.InputError, match="row 2"):
            list(predictor.predict(["fine", {"body": "x"}]))
        assert_same(list(predictor.predict(["Marta left"])), [first])
    with pytest.raises(memfit.MemfitError, match="closed"):
        predictor.predict(["a"])


def test_rows_of_a_table_are_read_by_name(zoo):
    frame = pd.DataFrame({"context": ["Marta left Lisbon by ferry"], "question": ["Who left?"]})
    with memfit.load(zoo("bert", "qa"), threads=np.int64(1)) as predictor:
        wanted = list(predictor.predict(frame.to_dict("records")))
        assert list(predictor.predict(row for _, row in frame.iterrows())) == wanted
        assert list(predictor.predict(frame.itertuples(index=False))) == wanted


_INTERRUPTED = """
import os, random, signal, sys, memfit
predictor, chance = memfit.load(sys.argv[1]), random.Random(0)
wanted = next(predictor.predict(["a b"])).tolist()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 4e-3))
        list(predictor.predict(["a b"] * 3))
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
started = predictor.predict(["a b"] * 9000)
next(started)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
assert next(predictor.predict(["a b"])).tolist() == wanted
try:
    list(started)
except memfit.MemfitError as error:
    print(error)
"""


def test_a_predictor_outlives_interrupts_and_forks(zoo):
    said = subprocess.check_output([MEMFIT[0], "-c", _INTERRUPTED, zoo()], text=True, timeout=120)
    assert "before the process forked" in said


class TestResuming:
    ROWS = 1500

    @pytest.fixture(scope="class")
    @classmethod
    def whole(cls, zoo, tmp_path_factory):
        """A job of some seconds, and its unbroken output."""
        folder = tmp_path_factory.mktemp("whole")
        rows = [{"n": at, "text": texts.prose(at, 30)} for at in range(cls.ROWS)]
        job = [zoo(hidden=384, heads=12, layers=1), write_jsonl(folder / "in.jsonl", rows)]
        receipt = predict(*job, "-o", folder / "out.npy").receipt
        return job, np.load(folder / "out.npy"), receipt

    # Saves after every wave, so that the test does not depend on the machine's speed.
    _EAGER = (
        "from memfit import cli; from memfit.job import life_cycle as c; c.CHECKPOINT_SECONDS = 0; cli.main()"
    )

    def start(self, job, output, **options):
        command = [MEMFIT[0], "-c", self._EAGER, "predict", *job, "-o", output, "--threads", "1"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)

    def assert_resumes(self, whole, output):
        job, vectors, receipt = whole
        assert not output.exists()
        changed = predict(*job, "-o", output, "--dimensions", 8)
        assert changed.status == 2 and "--dimensions" in changed.stderr
        run = predict(*job, "-o", output, "--budget", smallest_of(receipt))
        assert 0 < run.receipt["plan"]["resumed_rows"] < self.ROWS
        assert (run.receipt["rows"], run.receipt["tokens"]) == (receipt["rows"], receipt["tokens"])
        rows = read_jsonl(output)
        assert [row["n"] for row in rows] == list(range(self.ROWS))
        np.testing.assert_allclose([row["embedding"] for row in rows], vectors, atol=1e-5)

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
    @pytest.mark.slow_but("SIGKILL")
    def test_after_a_signal(self, whole, tmp_path, number):
        child = self.start(
            whole[0], tmp_path / "out.jsonl", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
        )
        while sum(size_of(path) for path in tmp_path.rglob("*")) < 1 << 20:
            assert child.poll() is None
            time.sleep(0.01)
        child.send_signal(number)
        _, said = child.communicate()
        if number != signal.SIGKILL:
            assert child.returncode == 1 and "to resume" in said and "Traceback" not in said
        self.assert_resumes(whole, tmp_path / "out.jsonl")

    def test_after_a_full_disk(self, whole, tmp_path):
        def limit_files():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

        child = self.start(whole[0], tmp_path / "out.jsonl", preexec_fn=limit_files)
        _, said = child.communicate()
        assert child.returncode == 1 and "resume" in said and "Traceback" not in said
        self.assert_resumes(whole, tmp_path / "out.jsonl")


def test_a_signal_as_the_command_ends_prints_no_traceback():
    late = "import os, time, memfit.cli as c; c.main(); os.kill(os.getpid(), 15); time.sleep(9)"
    done = subprocess.run([MEMFIT[0], "-c", late, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")


def test_a_signal_during_a_finalizer_still_stops_the_job():
    program = """
import signal, time, memfit.cli as c
class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
c._run = lambda _: (Doomed() and None, time.sleep(9))
c.main()
"""
    done = subprocess.run([MEMFIT[0], "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "memfit: stopped by SIGTERM\n")


def smallest_of(receipt):
    return f"{receipt['smallest_budget_bytes']}B"


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # the job renames its state as it saves
        return 0


def test_help_has_an_example():
    for words in ([], ["predict"]):
        shown = subprocess.check_output([*MEMFIT, *words, "--help"], text=True)
        assert "memfit predict dslim/bert-base-NER" in shown
    assert subprocess.check_output([*MEMFIT, "--version"], text=True).startswith("memfit 0.")
