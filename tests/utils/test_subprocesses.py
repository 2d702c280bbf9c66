from pathlib import Path

import pytest

from support.waiting import wait_until
from trapd.utils.subprocesses import MAX_OUTPUT_BYTES, CommandError, run_command


def is_process_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_command_arguments_reach_no_shell():
    assert run_command(["echo", "$HOME; *", "稻"], 30) == "$HOME; * 稻\n"


def test_command_output_is_bounded():
    assert len(run_command(["head", "-c", "1000000", "/dev/zero"], 30)) == MAX_OUTPUT_BYTES


@pytest.mark.parametrize(
    ("arguments", "expected_fragments"),
    [
        (["sh", "-c", "echo no relay >&2; exit 3", "s3cret"], ["status 3", "no relay"]),
        (["/nonexistent/relay", "s3cret"], ["/nonexistent/relay"]),
    ],
)
def test_command_error_names_cause_without_arguments(arguments, expected_fragments):
    with pytest.raises(CommandError) as raised:
        run_command(arguments, 30)
    assert all(fragment in str(raised.value) for fragment in expected_fragments)
    assert "s3cret" not in str(raised.value)


def test_command_timeout_kills_children(tmp_path):
    process_id_path = tmp_path / "pid"
    with pytest.raises(CommandError, match="timed out"):
        run_command(["sh", "-c", 'sleep 600 & echo $! > "$0"; wait', str(process_id_path)], 2)
    wait_until(lambda: not is_process_running(int(process_id_path.read_text())))


def test_command_returns_while_its_child_keeps_stdout_open(tmp_path):
    marker_path = tmp_path / "running"
    marker_path.touch()
    try:
        script = 'while [ -e "$0" ]; do sleep 0.1; done & echo 12'
        assert run_command(["sh", "-c", script, str(marker_path)], 30) == "12\n"
    finally:
        marker_path.unlink()
