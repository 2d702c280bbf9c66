"""Opens a bundle, which is the directory of a trained model, and verifies its files as they are read."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from trapd.bundles.manifest import (
    FULL_PRECISION,
    LATEST_FORMAT_VERSION,
    MANIFEST_FILE,
    BaseManifest,
    ClassifierManifest,
    CounterManifest,
    Graph,
    RuntimeName,
    SegmenterManifest,
    requires_gpu,
)
from trapd.core.labels import select_named_subjects
from trapd.core.records import ModelMetadata
from trapd.errors import TrapdError, format_validation_error
from trapd.utils.size_limits import check_file_size

MAX_BUNDLE_BYTES = 2 * 10**9
# The limit for each file but a graph: the manifest, a head, an image or the model card.
MAX_DATA_FILE_BYTES = 50 * 10**6
COMMAND_BY_KIND = {"counter": "trapd count", "classifier": "trapd classify", "segmenter": "trapd segment"}
_MANIFEST_TYPE_BY_KIND: dict[str, type[BaseManifest]] = {
    "counter": CounterManifest,
    "classifier": ClassifierManifest,
    "segmenter": SegmenterManifest,
}
ManifestT = TypeVar("ManifestT", bound=BaseManifest)
ManifestT_co = TypeVar("ManifestT_co", bound=BaseManifest, covariant=True)


class _ManifestHeader(BaseModel):
    format_version: PositiveInt
    kind: str = "counter"


@dataclass(frozen=True)
class GenericBundle(Generic[ManifestT_co]):
    directory: Path
    manifest: ManifestT_co
    # The name and a digest of the manifest file's bytes, which cover the weights through their checksums.
    id: str

    @property
    def metadata(self: "Bundle") -> ModelMetadata:
        groups = {label.name: label.group for label in self.manifest.labels}
        named_subjects = select_named_subjects(self.manifest.taxonomy)
        return ModelMetadata(self.id, groups, self.manifest.errors, named_subjects)

    @property
    def cpu_runtime(self) -> RuntimeName:
        """The fastest CPU runtime that the bundle supports."""
        return next((name for name in self.manifest.runtimes if not requires_gpu(name)), FULL_PRECISION)

    def read_graph(self, graph: Graph, runtime: RuntimeName) -> bytes:
        name = graph.get_file(runtime)
        if name is None:
            raise TrapdError(
                f"{self.directory / graph.file} does not support {runtime}; "
                f"its runtimes are {', '.join(graph.runtimes)}."
            )
        return self.read_file(name)

    def read_file(self, name: str) -> bytes:
        """Return the content of one of the bundle's files, after verifying its checksum."""
        path = self.directory / name
        content = read_bounded_file(path)
        if hashlib.sha256(content).hexdigest() != self.manifest.sha256.get(name):
            raise TrapdError(f"{path} does not match its checksum. Copy the bundle again.")
        return content


Bundle: TypeAlias = GenericBundle[CounterManifest]
AnyBundle: TypeAlias = GenericBundle[BaseManifest]


def open_bundle(directory: Path | None = None) -> Bundle:
    """Open the counter in `directory`, or by default the starter."""
    if directory is None:
        directory = Path(str(resources.files("trapd_models"))) / "starter"
    return open_bundle_as(CounterManifest, directory)


def open_bundle_as(manifest_type: type[ManifestT], directory: Path) -> GenericBundle[ManifestT]:
    """Open the bundle in `directory`, whose manifest must be a `manifest_type`."""
    manifest_path = directory / MANIFEST_FILE
    # A training run's directory holds its bundle in this subdirectory.
    export_directory = directory / "bundle"
    if not manifest_path.exists() and export_directory.is_dir():
        raise TrapdError(f"{directory} has no {MANIFEST_FILE}. Did you mean {export_directory}?")
    content = read_bounded_file(manifest_path)
    manifest = _parse_manifest(content, manifest_path)
    if not isinstance(manifest, manifest_type):
        raise TrapdError(
            f"{directory} holds a {manifest.kind}, which is for `{COMMAND_BY_KIND[manifest.kind]}`."
        )
    return GenericBundle(directory, manifest, f"{manifest.name}-{hashlib.sha256(content).hexdigest()[:8]}")


def serialize_manifest(manifest: BaseManifest, files: Mapping[str, bytes]) -> bytes:
    """Return the content of the manifest file, with the checksum of each file that it refers to."""
    sha256 = {name: hashlib.sha256(files[name]).hexdigest() for name in manifest.files}
    return f"{manifest.model_copy(update={'sha256': sha256}).model_dump_json(indent=2)}\n".encode()


def get_max_file_bytes(name: str) -> int:
    return MAX_BUNDLE_BYTES if name.lower().endswith(".onnx") else MAX_DATA_FILE_BYTES


def read_bounded_file(path: Path) -> bytes:
    """Return the content of a bundle's file. Raise TrapdError if it exceeds the limit for its type."""
    try:
        size_bytes = path.stat().st_size
        check_file_size(path, size_bytes, get_max_file_bytes(path.name))
        with path.open("rb") as file:
            # A device has size 0, and no end.
            return file.read(size_bytes)
    except OSError as error:
        raise TrapdError(f"{path}: {error.strerror}. Is {path.parent} a complete model bundle?") from None


def _parse_manifest(content: bytes, path: Path) -> BaseManifest:
    try:
        header = _ManifestHeader.model_validate_json(content)
        if header.format_version > LATEST_FORMAT_VERSION:
            raise TrapdError(
                f"{path} has format_version {header.format_version}; "
                f"this trapd reads up to {LATEST_FORMAT_VERSION}. Upgrade trapd."
            )
        # An unknown kind is reported by the counter's schema.
        manifest_type = _MANIFEST_TYPE_BY_KIND.get(header.kind, CounterManifest)
        return manifest_type.model_validate_json(content, strict=True, by_alias=True, by_name=False)
    except ValidationError as error:
        raise TrapdError(f"{path} is not a valid manifest ({format_validation_error(error)}).") from None
