"""Makes the samples in `tests/stored`: `PYTHONPATH=tests python -m support.stored tests/stored/NAME.tar.xz`.

Run it when a format gets a new version, under a new name. An archive that is there is never made again.
"""

import json
import os
import pkgutil
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import memfit
from memfit.models.tagger import TaggerShape
from support import tagged
from support.command import write_jsonl

WORDS = ["Marta", "met", "Jonas", "Berg", "in", "New", "York", "for", "Siemens"]
LOADING = {"batch_size": 3, "seed": 5}
TRAINING = {"epochs": 20, "learning_rate": 0.02, "validation_split": 0.2, "threads": 1, "quiet": True}
PREPARING = {"text": "texts.jsonl", "pretrain": "texts.jsonl", "ner": "train.conll"}
FORECASTING = {"horizon": 4, "id_column": "shop", "quiet": True}
FORECAST_SUFFIXES = ("csv", "parquet")


@contextmanager
def small_tagger():
    """The usual one's checkpoint takes megabytes."""
    shape = partial(TaggerShape, projection=8, character=4, filters=4, hidden=8)
    with patch("memfit.train.frozen.tagging.TaggerShape", shape), patch("memfit.train.job.find_spec", _none):
        yield


def _none(name):
    return None


def _make_encoder(folder):
    import torch
    import transformers

    words = [*tagged.OTHERS, *(word for names in tagged.NAMES.values() for word in " ".join(names).split())]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=64, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    os.utime(f"{folder}/model.safetensors", (1e9, 1e9))  # jobs know weights by their date, which tar rounds


def _stop_at(method, call, job):
    """Runs `job` until the given call of `method`, which finds the disk full."""
    owner, name = method.rsplit(".", 1)
    real, calls = getattr(pkgutil.resolve_name(owner), name), []

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise OSError(28, "No space left on device")
        return real(*arguments, **options)

    with patch(method, failing), suppress(memfit.MemfitError):
        job()


def _make():
    _make_encoder("encoder")
    made = tagged.sentences(60)
    tagged.write_conll("train.conll", made)
    tagged.write_vectors("vectors.txt")
    write_jsonl("texts.jsonl", [{"text": " ".join(words)} for words, _ in made])

    memfit.prepare("encoder", "train.conll", "prepared", task="ner", quiet=True)
    loader = memfit.Loader("prepared", **LOADING)
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches)
    expected = {"loader_state": loader.state_dict()}
    expected["batches"] = [{name: values.tolist() for name, values in batch.items()} for batch in batches]

    with small_tagger():
        memfit.train("vectors.txt", "train.conll", "over-vectors", **TRAINING)
        memfit.train("encoder", "train.conll", "over-encoder", **TRAINING)
        with patch("memfit.train.loop._CHECKPOINT_SECONDS", 0):
            job = partial(memfit.train, "vectors.txt", "train.conll", "half-trained", **TRAINING)
            _stop_at("memfit.train.frozen.learner.FrozenLearner.save", 31, job)
    with small_tagger():
        memfit.train("encoder", "train.conll", "fine-tuned", method="finetune", **TRAINING)
    expected["entities"] = {
        name: next(memfit.load(name).predict([WORDS]))
        for name in ("over-vectors", "over-encoder", "fine-tuned")
    }
    job = partial(memfit.predict, "encoder", "texts.jsonl", "half.jsonl", quiet=True)
    _stop_at("memfit.tables.output.jsonl.JsonLines.stage", 1, job)
    Path("expected.json").write_text(json.dumps(expected))


def _make_classifier():
    _make_encoder("encoder")
    write_jsonl("train.jsonl", tagged.labelled(tagged.sentences(60), several=True))
    with small_tagger():
        memfit.train("encoder", "train.jsonl", "classifier", task="classify", **TRAINING)
    classes = next(memfit.load("classifier", top_k=3).predict([" ".join(WORDS)]))
    Path("expected.json").write_text(json.dumps(classes))


def _make_forecasts():
    from support.forecasters import make_forecaster, shops

    make_forecaster(Path("model"), "chronos2")
    os.utime("model/model.safetensors", (1e9, 1e9))
    shops((30, 9, 20), 0)[["shop", "day", "sold"]].to_csv("sales.csv", index=False)
    for suffix in FORECAST_SUFFIXES:
        memfit.forecast("model", "sales.csv", f"whole.{suffix}", **FORECASTING)
        with patch("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0):
            job = partial(memfit.forecast, "model", "sales.csv", f"half.{suffix}", **FORECASTING)
            _stop_at("memfit.forecast.rows.RowWriter.write", 3, job)
    dates = {path.name: path.stat().st_mtime_ns for path in Path().glob("whole.*")}  # which tar rounds
    Path("expected.json").write_text(json.dumps(dates))


def _make_prepared():
    _make_encoder("encoder")
    tagged.write_conll("train.conll", tagged.sentences(60))
    write_jsonl("texts.jsonl", [{"text": " ".join(words)} for words, _ in tagged.sentences(60)])
    for task, source in PREPARING.items():
        job = partial(memfit.prepare, "encoder", source, task=task, quiet=True)
        job(f"whole-{task}")
        _stop_at("memfit.prepare.output._Folder.stage", 1, partial(job, f"half-{task}"))
    Path("expected.json").write_text("{}")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        Path(scratch, "made").mkdir()
        with chdir(Path(scratch, "made")):
            makers = {
                "classifier": _make_classifier,
                "forecasts": _make_forecasts,
                "prepared": _make_prepared,
            }
            makers.get(Path(sys.argv[1]).name.partition("-")[0], _make)()
            archive.add(".", filter=_anonymous)
