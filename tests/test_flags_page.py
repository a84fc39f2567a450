"""docs/flags.md is written from the help strings, and those state the real defaults."""

from dataclasses import fields

import pytest

from memfit.cli import COMMANDS
from scripts.write_flags_page import PAGE, page


def test_the_page_of_flags_is_current():
    assert PAGE.read_text() == page(), "docs/flags.md is stale: run `make docs`, and commit the page"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_states_each_default(command):
    options = COMMANDS[command].options
    flags = {name: one for name, one in options.declarations().items() if one.count == "flag"}
    for field in fields(options):
        # Sizes are stated in other units, and the default of --malloc is called "default".
        if field.name in flags.keys() - {"max_row_bytes", "malloc"} and type(field.default) in (str, int):
            assert f"(default: {field.default}" in flags[field.name].help, field.name
