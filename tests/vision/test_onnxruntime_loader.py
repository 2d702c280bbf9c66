import pytest

from trapd.vision.runtimes import RuntimeUnavailableError, onnxruntime_loader

load_uncached = onnxruntime_loader.load_onnxruntime.__wrapped__


@pytest.fixture
def cpu_directory(tmp_path, monkeypatch):
    """The core lists of a computer with two of its six cores offline."""
    for name, cores in {"possible": "0-5", "present": "0-5", "online": "0-3"}.items():
        (tmp_path / name).write_text(f"{cores}\n")
    monkeypatch.setattr(onnxruntime_loader, "CPU_DIRECTORY", tmp_path)
    return tmp_path


@pytest.fixture
def aborting_release(tmp_path, monkeypatch):
    """Child processes get an onnxruntime that aborts on import."""
    (tmp_path / "onnxruntime.py").write_text("import os\nos.abort()\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.usefixtures("cpu_directory", "aborting_release")
def test_abort_with_cores_offline_raises_error_that_names_nvpmodel():
    with pytest.raises(RuntimeUnavailableError, match=r"0-3.*nvpmodel"):
        load_uncached()


@pytest.mark.usefixtures("cpu_directory")
def test_unaffected_release_loads_with_cores_offline():
    assert load_uncached().__name__ == "onnxruntime"


@pytest.mark.usefixtures("aborting_release")
def test_no_child_process_is_consulted_with_all_cores_online(cpu_directory):
    (cpu_directory / "online").write_text("0-5\n")
    assert load_uncached().__name__ == "onnxruntime"
