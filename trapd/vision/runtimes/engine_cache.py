"""A disk cache of TensorRT engines. An engine is valid only for one graph, TensorRT version and GPU."""

import hashlib
import json
import logging
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trapd.bundles.manifest import ShapeProfile
from trapd.vision.runtimes import GpuError

log = logging.getLogger(__name__)
EngineT = TypeVar("EngineT")
BUILD_TIMEOUT_S = 600
MAX_CACHED_ENGINES = 24
_FAILURE_SUFFIX = ".failed"
# A cached file is the SHA-256 digest of the serialized engine, followed by the engine.
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class EngineCache:
    directory: Path
    # The TensorRT version and the GPU.
    platform: str

    def load_engine(
        self, graph_bytes: bytes, shape_profile: ShapeProfile, deserialize: Callable[[bytes], EngineT | None]
    ) -> EngineT:
        """Return the cached engine for a graph. Build it first if it is missing, corrupt or rejected."""
        key = hashlib.sha256(graph_bytes + f"{tuple(shape_profile)} {self.platform}".encode()).hexdigest()[
            :24
        ]
        path = self.directory / f"{key}.engine"
        cached = _read_verified_engine(path)
        engine = deserialize(cached) if cached else None
        if engine is None:
            engine = deserialize(self._build_and_store(graph_bytes, shape_profile, path))
        if engine is None:
            raise GpuError("TensorRT failed to load the engine that it had just built")
        return engine

    def _build_and_store(self, graph_bytes: bytes, shape_profile: ShapeProfile, path: Path) -> bytes:
        # Failures are cached too: a failing build can take as long as a successful one, and delays sweeps.
        failure_path = path.with_suffix(_FAILURE_SUFFIX)
        if failure_path.exists():
            raise GpuError(failure_path.read_text(errors="replace"))
        log.info("Building an engine for %s, which may take minutes", self.platform)
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.directory) as temp_directory:
            temp_path = Path(temp_directory, "engine")
            try:
                serialized_engine = build_engine(graph_bytes, shape_profile, temp_path)
            except GpuError as error:
                failure_path.write_text(str(error))
                raise
            temp_path.write_bytes(hashlib.sha256(serialized_engine).digest() + serialized_engine)
            temp_path.replace(path)
        self._evict_oldest_engines(path)
        return serialized_engine

    def _evict_oldest_engines(self, newest_path: Path) -> None:
        # `newest_path` sorts last whatever its modification time, since the clock may be wrong.
        paths = sorted(
            self.directory.glob("*.engine"), key=lambda path: (path == newest_path, path.stat().st_mtime)
        )
        for path in paths[:-MAX_CACHED_ENGINES]:
            path.unlink(missing_ok=True)


def clear_build_failures(directory: Path) -> None:
    """Delete the cached failures, so that those builds are tried again."""
    for path in directory.glob(f"*{_FAILURE_SUFFIX}"):
        path.unlink()


def build_engine(graph_bytes: bytes, shape_profile: ShapeProfile, path: Path) -> bytes:
    """Build an engine into `path`, and return it.

    The builder runs in a subprocess: it needs gigabytes of memory, and the station must survive its crash.
    """
    module = "trapd.vision.runtimes.engine_builder"
    command = [sys.executable, "-m", module, json.dumps(shape_profile), str(path)]
    try:
        process = subprocess.run(command, input=graph_bytes, capture_output=True, timeout=BUILD_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise GpuError(f"the engine build timed out after {BUILD_TIMEOUT_S} s") from None
    if -process.returncode in (signal.SIGINT, signal.SIGTERM):
        raise InterruptedError("the engine build was interrupted")
    if process.returncode != 0:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise GpuError(f"the engine build failed (status {process.returncode}) {last_line}".strip())
    return path.read_bytes()


def _read_verified_engine(path: Path) -> bytes | None:
    """Return None for a missing or corrupt file. TensorRT does not validate its input, and may crash."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    serialized_engine = content[_DIGEST_BYTES:]
    if hashlib.sha256(serialized_engine).digest() != content[:_DIGEST_BYTES]:
        return None
    return serialized_engine
