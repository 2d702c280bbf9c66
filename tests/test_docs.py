"""The docs are current: their links, commands and code paths exist, and generated pages match the code."""

import re
import runpy
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from trapd.cli.lazy_group import load_command_tree
from trapd.cli.main import app as station_app
from trapd.core.faults import FaultCode
from trapd.office.db import migrations as office_migrations
from trapd.station.db import migrations
from trapd_training.cli.main import app as training_app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md"), *ROOT.glob("models/*/*/*.md")])
SOURCE_DIRECTORIES = ("trapd", "firmware_bridge", "training", "benchmarks", "systemd", "examples")
PROGRAMS = {"trapd": load_command_tree(station_app), "trapd-train": load_command_tree(training_app)}
MAX_FRAME_PATH_MODULES = 12
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_command_lines(page):
    text = page.read_text().replace("\\\n", " ")
    shell_code = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    block_lines = re.findall(r"(?:^|bin/)(trapd(?:-train)? [^#|&>\n]+)", shell_code, re.MULTILINE)
    return block_lines + re.findall(r"`(trapd(?:-train)? [^`]+)`", text)


@parametrize_pages
def test_links_resolve(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text()):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in list_anchors(target), link


@parametrize_pages
def test_commands_and_options_exist(page):
    for line in list_command_lines(page):
        program, *words = shlex.split(line)
        command = PROGRAMS[program]
        option_names = {"--help"}
        for word in words:
            for parameter in command.params:
                option_names.update(parameter.opts, parameter.secondary_opts)
            option = re.match(r"\[?(--[\w-]+)", word)
            if word in getattr(command, "commands", ()):
                command = command.commands[word]
            elif option:
                assert option[1] in option_names, line
            else:
                assert command is not PROGRAMS[program], line


@parametrize_pages
def test_source_paths_exist(page):
    for path in re.findall(r"`((?:trapd|tests|training|firmware_bridge)/[\w/]+\.p[oy])`", page.read_text()):
        assert (ROOT / path).exists(), path


def test_pages_named_in_source_exist():
    for directory in SOURCE_DIRECTORIES:
        for path in (ROOT / directory).rglob("*"):
            if path.suffix in (".py", ".il", ".service", ".conf"):
                for page in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
                    assert (ROOT / page).exists(), path


def test_generated_files_are_current():
    generate_files = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["generate_files"]
    for path, content in generate_files().items():
        assert path.read_text(encoding="utf-8") == content, f"{path.name} is stale; run `make docs`"


def test_troubleshooting_lists_every_fault_code():
    page = (ROOT / "docs/operate/troubleshooting.md").read_text()
    assert [code.value for code in FaultCode if f"`{code.value}`" not in page] == []


def test_database_reference_lists_every_table_and_column():
    page = (ROOT / "docs/reference/database.md").read_text()
    station_text, _, office_text = page.partition("## Office schema")
    for text, scripts in ((station_text, migrations.MIGRATIONS), (office_text, office_migrations.MIGRATIONS)):
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript("".join(scripts))
            columns = connection.execute(
                "SELECT tables.name, columns.name FROM sqlite_master AS tables, "
                "pragma_table_info(tables.name) AS columns WHERE tables.name NOT LIKE 'sqlite%'"
            ).fetchall()
        rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", text, re.MULTILINE))
        assert columns
        assert [(table, column) for table, column in columns if f"`{column}`" not in rows[table]] == []


def test_architecture_follows_frame_through_at_most_12_modules():
    section = (ROOT / "docs/design/architecture.md").read_text().split("\n## ")[1]
    assert 0 < len(set(re.findall(r"trapd/[\w/]+\.py", section))) <= MAX_FRAME_PATH_MODULES
