"""A message never sends its reader to a flag that the command lacks.

Shared code serves several commands, so each flag that it names must be a flag of them all. The runner in
`support/command.py` checks the same of whatever a command really prints.
"""

import ast
import pickle
import traceback
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather

import memfit
from memfit.job.children import error_as_json, error_from_json
from support import forecasters
from support.command import flags_named, flags_of

SOURCE = Path(memfit.__file__).parent
ALL = "predict forecast estimate prepare train evaluate serve"
READERS = "predict forecast prepare train evaluate"
TEXT_READERS = "predict prepare train evaluate"
TAG_READERS = "prepare train evaluate"
WRITERS = "predict forecast prepare train"
TEXT_MODELS = "predict train evaluate serve"

# The commands that can print what a file says. The longest path that matches counts, and a path with a flag
# is about that flag alone. Narrow one only where no other command can reach the message.
PRINTED_BY = {
    "": ALL,
    "cli/": "",  # each command's own text
    "spark/": "",
    "estimate/": "estimate",
    "estimate/own_job.py": "",  # other commands, to be typed
    "forecast/": "forecast",
    "prepare/": "prepare",
    "serve/": "serve",
    "train/": "train",
    "train/evaluate.py": "evaluate",
    "train/scorers/": "evaluate",
    "predict/": "predict",
    "predict/tasks/": "predict serve",
    "predict/tasks/__init__.py": TEXT_MODELS,
    "predict/tasks/heads.py": TEXT_MODELS,
    "predict/tasks/qa.py": TEXT_MODELS,
    "runtime/": TEXT_MODELS,
    "runtime/choice.py --dtype": "predict evaluate serve",
    "runtime/torch/tracing/": f"estimate {TEXT_MODELS}",
    "runtime/torch/tracing/tracer.py --lora-rank": "estimate train",
    "runtime/torch/tracing/tracer.py --new-tokens": "estimate",
    "tokenize/tag_check.py": TAG_READERS,
    "tables/": READERS,
    **dict.fromkeys(["tables/labels.py", "tables/offsets.py", "tables/spans.py"], "train evaluate"),
    **dict.fromkeys(["tables/formats/annotations.py", "tables/formats/qa.py"], TEXT_READERS),
    "tables/columns.py --word-column": TAG_READERS,
    "tables/columns.py --tag-column": TAG_READERS,
    "tables/inputs.py --task": TEXT_READERS,
    "tables/formats/json_rows.py --task": TEXT_READERS,
    "tables/formats/conll_columns.py --word-column": TEXT_READERS,
    "tables/formats/conll_columns.py --tag-column": TAG_READERS,
    **dict.fromkeys(
        [
            f"tables/{name}.py --keep-columns"
            for name in ("columns", "open", "scan", "formats/qa_records", "formats/arrow/base")
        ],
        "predict prepare",
    ),
    "tables/output/": "predict forecast",
    "tables/output/contract.py": "predict",  # these two are about copied columns
    "tables/output/parquet.py": "predict",
    "job/output/": WRITERS,
    "job/life_cycle.py": WRITERS,
    "job/cloud/bucket.py --shard": WRITERS,
    "job/job.py": f"{READERS} serve",
    "job/plots.py": "forecast estimate",
    "job/options.py --device-budget": f"forecast estimate {TEXT_MODELS}",
    "job/options.py --max-length": TEXT_MODELS,
}


def _messages(path):
    """Strings other than docstrings, and the options that `spelled` turns into flags."""
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)) if node not in docstrings:
                yield node.lineno, text
            case ast.Call(ast.Name("spelled"), [ast.Constant(str(option))]):
                yield node.lineno, f"--{option.replace('_', '-')}"


def test_the_source_names_only_flags_of_the_commands_that_reach_it():
    strays = []
    for path in SOURCE.rglob("*.py"):
        name = str(path.relative_to(SOURCE))
        for line, text in _messages(path):
            for flag in flags_named(text):
                place = max(filter(f"{name} {flag}".startswith, PRINTED_BY), key=len)
                if lacking := [one for one in PRINTED_BY[place].split() if flag not in flags_of(one)]:
                    strays.append(f"{name}:{line} names {flag}, which {', '.join(lacking)} lack")
    assert not strays, "\n".join(["reword these, or narrow PRINTED_BY:", *sorted(strays)])


def test_a_traceback_gives_each_flags_keyword_and_leaves_the_message_alone():
    message = "a/--top-k/b--c.csv has the row '--stride': lower --max-length, or run `pip install --user x`"
    error = memfit.DoesNotFit(message, 1)
    for one in (
        error,
        pickle.loads(pickle.dumps(error)),
        error_from_json(error_as_json(error)),
    ):  # as Spark's
        assert str(one) == message
        assert traceback.format_exception_only(one)[1:] == [
            "In Python, --stride is stride=, --max-length is max_length=\n"
        ]
    assert len(traceback.format_exception_only(memfit.InputError("the input has no rows"))) == 1


@pytest.fixture(scope="module")
def bad_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    texts = {
        "nested.json": '{"data": [{"title": "a", "paragraphs": []}]}',
        "other.csv": "body,tokens\na,b\nc,d\n",
        "cut.jsonl": '{"text": "a", "label": "b"}\n{"text": \n',
        "tags.conll": "B-PER\tO\nO\tB-LOC\nO\tO\n\nO\tO\n",
        "two.conll": "word\ttoken\ttag\nNadia\tnadia\tB-PER\nleft\tleave\tO\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    union = pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array(["a", "b"])])
    feather.write_feather(pa.table({"text": union}), folder / "union.arrow")
    return folder


@pytest.mark.parametrize("verb", READERS.split())
def test_a_bad_input_is_refused_with_the_commands_own_flags(
    verb, bad_inputs, zoo, tmp_path_factory, tmp_path
):
    is_forecast = verb == "forecast"
    model = forecasters.shared("timer", tmp_path_factory)[0] if is_forecast else zoo(task="ner")
    options = {"horizon": 2} if is_forecast else {"task": "ner"}
    options |= {"cache_dir": tmp_path / "cache"} if verb == "train" else {}
    cases = [(path.name, {}) for path in bad_inputs.iterdir() if path.name != "tags.conll"]
    cases += [("nested.json", {"input_format": name}) for name in ("label-studio", "squad", "conll")]
    cases += [] if is_forecast else [("tags.conll", {"word_column": 1})]
    refusals = []
    for name, more in cases:
        try:
            getattr(memfit, verb)(model, bad_inputs / name, **options, **more, dry_run=True, quiet=True)
        except memfit.InputError as error:
            refusals.append(str(error))
    assert len(refusals) >= 5
    assert [said for said in refusals if flags_named(said) - flags_of(verb)] == []
