"""Imports run one way, a job imports no more than it needs, and nothing reports home."""

import ast
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import memfit
from memfit.runtime.tiles import pack

# A package may import itself and those after it.
LAYERS = ["__main__", "cli", "spark", "__init__", "api"]
LAYERS += ["serve", "train", "predict", "forecast", "estimate", "prepare", "loader"]
LAYERS += ["runtime", "tokenize", "models", "tables", "job", "memory", "errors"]
SOURCE = Path(memfit.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module


def test_imports_run_one_way():
    for path in SOURCE.rglob("*.py"):
        own = LAYERS.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for package, layer, *_ in (f"{name}.__init__".split(".") for name in imports(path)):
            assert package != "memfit" or LAYERS.index(layer) >= own, f"{path} imports {layer}"


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path in SOURCE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_importing_a_feature_leaves_its_function_in_place():
    check = "import memfit.predict.job; assert callable(memfit.predict)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_help_imports_no_numpy():
    check = "import sys, memfit.cli; memfit.cli.command_parser('predict'); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


_WATCHED = """
import os, sys
def watch(event, arguments):
    if event.startswith("socket."):
        os._exit(71)
sys.addaudithook(watch)
{job}
print(*sorted({{name.partition(".")[0] for name in sys.modules}}))
"""


@pytest.mark.parametrize(
    "job",
    [
        "import memfit.cli; memfit.cli.main()",
        "import memfit; list(memfit.load(sys.argv[2]).predict(['a']))",
    ],
)
def test_no_socket_is_opened_and_heavy_libraries_stay_out(zoo, tmp_path, job):
    (tmp_path / "in.csv").write_text("text\nMarta left\n")
    command = [sys.executable, "-c", _WATCHED.format(job=job), "predict", zoo(), "in.csv", "-o", "out.jsonl"]
    loaded = set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert "tokenizers" in loaded
    assert not loaded & {"torch", "transformers", "pyarrow", "pandas", "huggingface_hub"}


def test_tiles_hold_every_sequence_once_and_no_padding():
    rng = random.Random(0)
    for _ in range(200):
        lengths = [rng.choice([2, 2, 9, rng.randint(2, 700)]) for _ in range(rng.randint(1, 80))]
        tiles = pack(lengths, 512, rng.randint(1, 5))
        assert sorted(member for tile in tiles for member in tile.members) == list(range(len(lengths)))
        for tile in tiles:
            assert tile.tokens == sum(lengths[member] for member in tile.members)
            assert tile.tokens <= 512 or len(tile.members) == 1
            assert all(lengths[member] == group.length for group in tile.groups for member in group.members)
