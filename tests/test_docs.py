"""The manual's links lead somewhere, and its commands are ones that memfit takes."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest

from memfit.cli import command_parser
from memfit.cli.commands import COMMANDS
from memfit.serve.options import MODEL_KEYS, SERVER_KEYS, ServeOptions

PROJECT = Path(__file__).parents[1]
PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"), *PROJECT.glob("examples/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The command itself, its module under torchrun, or its image under `docker run`.
CALL = re.compile(r"(?:^|\| |-m |--rm )memfit(?::\S+)? (.*)", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def commands(page):
    for language, block in FENCE.findall(page.read_text()):
        if language == "sh":
            for line in CALL.findall(block.replace("\\\n", " ")):
                yield list(takewhile(lambda word: word not in ("&", "|"), shlex.split(line, comments=True)))


@each_page
def test_links_and_anchors_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PROJECT.glob("docs/*.md")) <= {path for path, _ in links(PROJECT / "README.md")}


def test_pages_that_other_files_name_exist():
    files = [PROJECT / "Makefile", PROJECT / "Dockerfile", *PROJECT.glob("deploy/*.*")]
    for path in [*files, *PROJECT.glob("src/**/*.py"), *PROJECT.glob("benchmarks/**/*.py")]:
        for name in re.findall(r"docs/[a-z-]+\.md", path.read_text()):
            assert (PROJECT / name).exists(), f"{path} names {name}"


def test_each_setting_of_the_server_that_has_no_flag_is_described():
    section = prose(PROJECT / "docs/serve.md").partition("## Settings")[2].partition("\n## ")[0]
    keys = {*SERVER_KEYS, *MODEL_KEYS}.difference(ServeOptions.declarations())
    assert "max_inputs" in keys and not keys.difference(re.findall(r"`(\w+)", section))


def test_every_command_line_parses():
    found = [command for page in PAGES for command in commands(page)]
    assert {name for name, *_ in found} == set(COMMANDS)
    for name, *arguments in found:
        _, unknown = command_parser(name).parse_known_intermixed_args(arguments)
        assert not unknown, f"memfit {name} {shlex.join(arguments)}"


@each_page
def test_python_examples_compile(page):
    for language, block in FENCE.findall(page.read_text()):
        if language == "python":
            compile(block, str(page), "exec")
