"""Every command line that 0.1.0 accepted still parses."""

import pytest

from compatibility.command_tree import describe_app
from compatibility.release import FIXTURES, read_json
from trapd.cli.main import app as station_app
from trapd_training.cli.main import app as training_app

APPS = {"trapd": station_app, "trapd-train": training_app}


@pytest.fixture(scope="module", params=APPS)
def command_pairs(request):
    """The path, current description and 0.1.0 description of each command that 0.1.0 had."""
    actual = describe_app(APPS[request.param])
    expected = read_json(FIXTURES / f"command_trees/{request.param}.json")
    assert expected.keys() <= actual.keys()
    return [(path, actual[path], command) for path, command in expected.items()]


def test_options_have_only_additions(command_pairs):
    for path, actual, expected in command_pairs:
        for flag, option in expected["options"].items():
            assert flag in actual["options"], f"{path} {flag}"
            current = actual["options"][flag]
            assert current["is_flag"] == option["is_flag"], f"{path} {flag}"
            assert current["nargs"] == option["nargs"], f"{path} {flag}"
            assert current["multiple"] or not option["multiple"], f"{path} {flag}"


def test_no_option_becomes_required(command_pairs):
    for path, actual, expected in command_pairs:
        for flag, option in actual["options"].items():
            if option["required"]:
                assert expected["options"].get(flag, {}).get("required"), f"{path} {flag}"


def test_positional_arguments_keep_order(command_pairs):
    """An argument may be renamed, since users do not type its name. A name that remains keeps its index."""
    for path, actual, expected in command_pairs:
        names = [argument["name"] for argument in expected["arguments"]]
        assert len(actual["arguments"]) >= len(names), path
        for index, argument in enumerate(actual["arguments"]):
            if argument["name"] in names:
                assert index == names.index(argument["name"]), path
            if index < len(names):
                previous = expected["arguments"][index]
                assert argument["nargs"] == previous["nargs"], path
                assert previous["required"] or not argument["required"], path
            else:
                assert not argument["required"], path
