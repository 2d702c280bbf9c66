import sys

import pytest
from typer.testing import CliRunner

from trapd.cli.lazy_group import LazyCommand, create_lazy_app, load_command_tree

MODULE_NAME = "lazy_example"
TARGET = f"{MODULE_NAME}:print_double"


@pytest.fixture(autouse=True)
def example_module(tmp_path, monkeypatch):
    (tmp_path / f"{MODULE_NAME}.py").write_text("def print_double(value: int):\n    print(2 * value)\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop(MODULE_NAME, None)


def create_example_app(before_import=None):
    command = LazyCommand("double", TARGET, "Doubles.", before_import)
    return create_lazy_app([command, LazyCommand("group", [command], "Nested.")], help="Example.")


@pytest.mark.parametrize("arguments", [["--help"], ["group", "--help"]])
def test_help_lists_commands_without_importing_them(arguments):
    result = CliRunner().invoke(create_example_app(), arguments)
    assert result.exit_code == 0
    assert "Doubles." in result.output
    assert MODULE_NAME not in sys.modules


@pytest.mark.parametrize("arguments", [["double", "21"], ["group", "double", "21"]])
def test_invoked_command_is_imported_and_run(arguments):
    assert CliRunner().invoke(create_example_app(), arguments).output == "42\n"


def test_unknown_command_is_usage_error():
    assert CliRunner().invoke(create_example_app(), ["triple"]).exit_code == 2


def test_before_import_hook_runs_once_before_import():
    was_imported = []
    app = create_example_app(before_import=lambda: was_imported.append(MODULE_NAME in sys.modules))
    CliRunner().invoke(app, ["double", "1"])
    assert was_imported == [False]


def test_command_tree_loads_subgroups_without_running_hooks():
    root = load_command_tree(create_example_app(before_import=pytest.fail))
    assert [parameter.name for parameter in root.commands["group"].commands["double"].params] == ["value"]
