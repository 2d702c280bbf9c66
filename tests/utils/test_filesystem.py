import pytest

from trapd.errors import TrapdError
from trapd.utils.filesystem import (
    TEMP_DIRECTORY_PREFIX,
    LockHeldError,
    create_temp_directory,
    lock_state_directory,
    replace_atomically,
    sanitize_filename,
    write_atomically,
)


def test_atomic_write_creates_parents_and_leaves_no_temp_file(tmp_path):
    path = tmp_path / "directory/file"
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"
    assert list(path.parent.iterdir()) == [path]


def test_atomic_replace_keeps_original_on_error(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"original")

    def write_and_fail():
        with replace_atomically(path) as temp_path:
            temp_path.write_bytes(b"partial")
            raise RuntimeError

    with pytest.raises(RuntimeError):
        write_and_fail()
    assert path.read_bytes() == b"original"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("螟蛾 2", "螟蛾 2"), ("a/b\\c:d", "a_b_c_d"), ("..", "__"), ("name ", "name_"), ("x" * 99, "x" * 60)],
)
def test_filename_sanitizing(text, expected):
    assert sanitize_filename(text) == expected


def test_state_lock_is_exclusive_until_released(tmp_path):
    with lock_state_directory(tmp_path), pytest.raises(LockHeldError):
        lock_state_directory(tmp_path)
    lock_state_directory(tmp_path).close()


def test_state_lock_error_names_config_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TrapdError, match=r"\[office\] state_dir"):
        lock_state_directory(tmp_path / "file/state", "office")


def test_temp_directory_in_use_is_not_deleted_as_stale(tmp_path):
    (tmp_path / f"{TEMP_DIRECTORY_PREFIX}stale/subdirectory").mkdir(parents=True)
    (tmp_path / "tmp-unrelated").mkdir()
    with create_temp_directory(tmp_path) as first, create_temp_directory(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "tmp-unrelated"}
    assert list(tmp_path.iterdir()) == [tmp_path / "tmp-unrelated"]
