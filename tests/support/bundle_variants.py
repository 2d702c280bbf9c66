"""Copies of the starter without its second stage, which is slow, and with chosen defects."""

import numpy as np

from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.vision.head import Head

STARTER = open_bundle()


def write_bundle(directory, file_overrides=None, **manifest_overrides):
    """Write the starter's detector and first stage, as a bundle that is named after `directory`."""
    changes = {"name": directory.name, "second_stage": None} | manifest_overrides
    manifest = STARTER.manifest.model_copy(update=changes)
    files = {name: STARTER.read_file(name) for name in manifest.files if name in STARTER.manifest.files}
    files |= file_overrides or {}
    files["manifest.json"] = serialize_manifest(manifest, files)
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def write_with_head(directory, rows=slice(None), bias_offsets=None, **manifest_overrides):
    """Write a bundle whose head has the starter's `rows`, with `bias_offsets` added by label."""
    head = Head.from_file(STARTER, "head.npz")
    offsets = np.array([(bias_offsets or {}).get(name, 0) for name in STARTER.manifest.label_names])
    changed_head = Head(head.weight[rows], (head.bias + offsets)[rows])
    return write_bundle(directory, {"head.npz": changed_head.to_bytes()}, **manifest_overrides)


def write_with_detector(directory, **changes):
    return write_bundle(directory, detector=STARTER.manifest.detector.model_copy(update=changes))
