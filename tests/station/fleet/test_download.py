import random
from contextlib import suppress

import pytest

from trapd.errors import TrapdError
from trapd.mqtt.chunks import MAX_CHUNK_BYTES, Chunk, describe_files, parse_chunk
from trapd.mqtt.desired_state import BundleFile
from trapd.mqtt.validation import InvalidMessageError
from trapd.station.fleet.download import BundleDownload, CorruptFileError, validate_files
from trapd.station.fleet.pacing import MAX_TIMEOUT_S, RequestPacer

CONTENTS = {
    "manifest.json": random.Random(1).randbytes(300),
    "a.onnx": random.Random(2).randbytes(1000),
    "copy-of-a.onnx": random.Random(2).randbytes(1000),
    "MODEL_CARD.md": b"",
}
FILES = describe_files(CONTENTS)
CONTENTS_BY_DIGEST = {FILES[name].sha256: content for name, content in CONTENTS.items()}


def serve_chunk(request):
    data = CONTENTS_BY_DIGEST[request.sha256][request.offset : request.offset + request.length_bytes]
    return Chunk(request.sha256, request.offset, data)


def mutate_bytes(payload, rng):
    index = rng.randrange(len(payload))
    return payload[:index] + rng.randbytes(rng.randrange(3)) + payload[index + rng.choice([0, 1, 1000]) :]


def read_assembled_files(download):
    with download.assemble_bundle() as directory:
        return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("seed", range(15))
def test_download_survives_mutated_replayed_and_interrupted_chunks(tmp_path, seed):
    rng = random.Random(seed)
    directory = tmp_path / "files"
    download = BundleDownload(directory, FILES, [])
    payloads = []
    while not download.is_complete:
        payloads.append(serve_chunk(download.build_request(rng.randint(1, 500))).to_bytes())
        payload = rng.choice(
            [payloads[-1], payloads[-1], rng.choice(payloads), mutate_bytes(payloads[-1], rng)]
        )
        with suppress(CorruptFileError, InvalidMessageError):
            download.add_chunk(parse_chunk(payload))
        assert sum(path.stat().st_size for path in directory.iterdir()) <= download.total_bytes == 1300
        if rng.random() < 0.2:
            remaining_bytes = download.remaining_bytes
            download = BundleDownload(directory, FILES, [])
            assert download.remaining_bytes == remaining_bytes
    assert read_assembled_files(download) == CONTENTS


def test_download_reuses_intact_file_under_any_name_and_deletes_stale_ones(tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle/renamed.onnx").write_bytes(CONTENTS["a.onnx"])
    (tmp_path / "bundle/manifest.json").write_bytes(bytes(300))
    (tmp_path / "files").mkdir()
    (tmp_path / "files/stale.part").write_bytes(b"stale")
    (tmp_path / "files" / FILES["manifest.json"].sha256).write_bytes(bytes(300))
    download = BundleDownload(tmp_path / "files", FILES, [tmp_path / "bundle"])
    assert (download.total_bytes, download.remaining_bytes) == (300, 300)
    assert download.add_chunk(serve_chunk(download.build_request(1000)))
    assert read_assembled_files(download) == CONTENTS
    assert not (tmp_path / "files/stale.part").exists()


@pytest.mark.parametrize(
    "sizes",
    [{"run.py": 1}, {"head.npz": 10**8}, {"a.onnx": 15 * 10**8, "b.onnx": 15 * 10**8}],
    ids=["file-type", "file-size", "bundle-size"],
)
def test_validation_rejects_files_beyond_limits(sizes):
    validate_files(FILES)
    with pytest.raises(TrapdError):
        validate_files(
            FILES | {name: BundleFile(size_bytes=size, sha256="0" * 64) for name, size in sizes.items()}
        )


@pytest.mark.parametrize("bytes_per_s", [1000, 20_000, 10**7])
def test_pacer_keeps_each_chunk_near_two_seconds_of_link(bytes_per_s):
    pacer = RequestPacer()
    now_s = 0.0
    for _ in range(20):
        pacer.record_request(now_s)
        now_s += 0.1 + pacer.length_bytes / bytes_per_s
        pacer.record_response(pacer.length_bytes, now_s)
    assert min(bytes_per_s / 2, MAX_CHUNK_BYTES) <= pacer.length_bytes <= 2.1 * bytes_per_s


def test_pacer_backs_off_while_office_is_silent_and_then_recovers():
    pacer = RequestPacer()
    request_count = 0
    for now_s in range(3600):
        if pacer.is_request_due(now_s):
            pacer.record_request(now_s)
            request_count += 1
    assert 3600 / MAX_TIMEOUT_S <= request_count <= 3600 / MAX_TIMEOUT_S + 5
    for _ in range(10):
        pacer.record_request(3600)
        pacer.record_response(pacer.length_bytes, 3600.1)
    assert pacer.length_bytes == MAX_CHUNK_BYTES
