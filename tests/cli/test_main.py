import subprocess
import sys
from importlib.metadata import version

import pytest

from support.stations import run_trapd
from trapd.cli.lazy_group import load_command_tree
from trapd.cli.main import app

HEAVY_MODULES = {"cv2", "onnxruntime", "flask", "amqtt"}
# Runs the CLI, and prints the names of the imported modules on a last line.
IMPORT_PROBE = """
import atexit, sys
from trapd.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def walk_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from walk_commands(subcommand)


def test_every_command_and_parameter_has_help():
    for command in walk_commands(load_command_tree(app)):
        assert command.help, command.name
        for parameter in command.params:
            assert parameter.help, f"{command.name} {parameter.name}"


def test_version_option():
    assert run_trapd("--version", check=True).stdout == f"trapd {version('trapd')}\n"


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [
        ([], {"numpy"}),
        (["model"], {"numpy"}),
        (["init"], HEAVY_MODULES),
        (["rig", "status"], HEAVY_MODULES),
        (["send"], HEAVY_MODULES),
        (["report"], HEAVY_MODULES),
    ],
    ids=["root", "model", "init", "rig status", "send", "report"],
)
def test_light_commands_import_no_heavy_libraries(command, forbidden_modules):
    process = subprocess.run(
        [sys.executable, "-c", IMPORT_PROBE, *command, "--help"], capture_output=True, text=True, check=True
    )
    imported_modules = set(process.stdout.splitlines()[-1].split())
    assert "typer" in imported_modules
    assert not imported_modules & forbidden_modules
