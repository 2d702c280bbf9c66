import pytest
import torch

from support.training import write_leaf_classes, write_leaf_masks, write_plate_dataset


@pytest.fixture(autouse=True)
def isolated_process_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Other tests run in parallel, and torch's idle threads spin.
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def box_dataset(tmp_path_factory, counter):
    return write_plate_dataset(tmp_path_factory.mktemp("plates"), counter)


@pytest.fixture(scope="session")
def class_dataset(tmp_path_factory):
    return write_leaf_classes(tmp_path_factory.mktemp("leaves"))


@pytest.fixture(scope="session")
def mask_dataset(tmp_path_factory):
    return write_leaf_masks(tmp_path_factory.mktemp("lesions"))
