"""`trapd fleet adapt` and `evaluate`, the Models page, and the crops that are offered for review."""

import json
from threading import Event

import pytest

from support.dashboard import create_client, find_text, get_page, list_attribute_values
from support.fleet import invoke_trapd
from support.office import make_health_payload, open_office_harness
from support.pool import LABELS, add_reviews, draw_crop, write_naive_bundle
from support.remote_review import RemoteReview, list_grid_keys, make_grid
from support.waiting import wait_until
from trapd.adaptation import embeddings, pooled
from trapd.bundles.archive import read_bundle_files
from trapd.config.loader import write_config
from trapd.errors import TrapdError
from trapd.i18n import LocalizedError
from trapd.mqtt.samples import SampleImage
from trapd.office.fleet import model_store, pool_worker
from trapd.office.fleet.model_store import ModelRecord, ModelStore
from trapd.office.fleet.pool_update import load_suggestions, update_pool

NIGHTS = ("2026-07-01", "2026-07-08")


@pytest.fixture(scope="module")
def naive_bundle(tmp_path_factory):
    return write_naive_bundle(tmp_path_factory.mktemp("bundle") / "naive")


@pytest.fixture
def office(tmp_path, naive_bundle):
    """An office that has the naive model, which the station `north` runs."""
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office") as office:
        write_config(tmp_path / "office.toml", office.config, "test")
        get_store(office).import_bundle(naive_bundle.directory, now_s=0)
        office.ingest_payloads(make_health_payload("north", model=naive_bundle.id))
        yield office


def get_store(office):
    return ModelStore(office.config.office.state_dir)


def run_fleet(office, *arguments):
    config_path = office.config.office.state_dir.with_suffix(".toml")
    return json.loads(invoke_trapd(config_path, "fleet", *arguments, "--json").stdout)


def list_holdouts(result):
    return [(evaluation["holdout"], evaluation["review_count"]) for evaluation in result["evaluations"]]


def test_adapt_validates_on_other_stations_and_nights_and_reuses_embeddings(
    office, naive_bundle, monkeypatch
):
    for station_id in ("north", "south"):
        for night in NIGHTS:
            add_reviews(office, station_id, night, LABELS * 4)
    corrupt = SampleImage(jpeg=b"\xff\xd8\xff", px_per_mm=10)
    add_reviews(
        office,
        "west",
        NIGHTS[0],
        LABELS,
        crops=[corrupt, draw_crop("", 0).model_copy(update={"px_per_mm": 0})],
    )

    result = run_fleet(office, "adapt")

    assert (result["baseline"], result["reviews"], result["stations"]) == (naive_bundle.id, 32, 2)
    assert list_holdouts(result) == [("stations", 32), ("nights", 32)]
    for evaluation in result["evaluations"]:
        assert evaluation["baseline"] == {"error_count": 16, "pest_f1": 0}
        assert evaluation["candidate"]["pest_f1"] > 0.9
    assert get_store(office).resolve_bundle(None, 0).id == result["model"]
    monkeypatch.delattr(embeddings, "_embed_crops")
    assert run_fleet(office, "adapt") == result


def test_adapt_excludes_nights_that_the_model_in_use_learned(office):
    add_reviews(office, "north", NIGHTS[0], LABELS * 6)
    first = run_fleet(office, "adapt")
    assert (list_holdouts(first), first["recommended"]) == ([("insects", 12)], True)
    office.ingest_payloads(make_health_payload("north", model=first["model"]))
    with pytest.raises(LocalizedError):
        run_fleet(office, "adapt")

    for night in ("2026-07-08", "2026-07-15"):
        add_reviews(office, "north", night, LABELS * 3)
    second = run_fleet(office, "adapt")

    assert (second["baseline"], second["reviews"]) == (first["model"], 24)
    assert (list_holdouts(second), second["recommended"]) == ([("nights", 12)], False)
    with pytest.raises(TrapdError):
        get_store(office).resolve_bundle(None, 0)


def test_adapt_rejects_new_reviews_that_only_correct_mistakes(office):
    add_reviews(office, "north", NIGHTS[0], LABELS * 6)
    first_id = run_fleet(office, "adapt")["model"]
    crops = [draw_crop("brown", seed) for seed in range(6)]
    for night in ("2026-07-08", "2026-07-15"):
        add_reviews(office, "north", night, ["other_insect"] * 6, crops=crops)

    for arguments in (("adapt", "--from", first_id), ("evaluate", "starter", "--against", first_id)):
        with pytest.raises(LocalizedError, match="mistakes"):
            run_fleet(office, *arguments)


def test_adapt_learns_label_of_new_pest_group(office):
    for night in NIGHTS:
        add_reviews(office, "north", night, (*LABELS, "moth") * 4, label_groups={"moth": "moths"})

    result = run_fleet(office, "adapt")

    manifest = get_store(office).find_bundle(result["model"]).manifest
    assert (manifest.labels[-1].name, manifest.labels[-1].group) == ("moth", "moths")
    assert (manifest.pest_length_mm, result["recommended"]) == (None, True)


def test_evaluate_omits_training_nights(office, tmp_path):
    for night in NIGHTS:
        add_reviews(office, "north", night, LABELS * 6)
    with office.database.transaction():
        office.database.pool.mark_training_nights([("north", NIGHTS[0])])

    result = run_fleet(office, "evaluate", str(write_naive_bundle(tmp_path / "copy").directory))

    assert (list_holdouts(result), result["recommended"]) == ([("nights", 12)], False)


def test_evaluate_uses_exported_nights_that_the_candidate_did_not_learn(office):
    add_reviews(office, "north", NIGHTS[0], LABELS * 6)
    model_id = run_fleet(office, "adapt")["model"]
    add_reviews(office, "north", NIGHTS[1], LABELS * 5)
    with office.database.transaction():
        office.database.pool.mark_training_nights(("north", night) for night in NIGHTS)

    assert list_holdouts(run_fleet(office, "evaluate", model_id)) == [("nights", 10)]


def test_update_caches_all_that_a_refit_needs(office, monkeypatch):
    monkeypatch.setattr(pooled, "CROPS_PER_COMMIT", 5)
    add_reviews(office, "north", NIGHTS[0], LABELS * 6)
    update_pool(office.config.office.state_dir)

    monkeypatch.delattr(embeddings, "_embed_crops")
    assert run_fleet(office, "adapt")["reviews"] == 12


def test_models_page_refits_and_measures_only_finished_audits(office, naive_bundle):
    add_reviews(office, "north", NIGHTS[0], ["brown", None, "other_insect", "other_insect"], naive_bundle.id)
    add_reviews(office, "north", NIGHTS[1], LABELS * 4)
    add_reviews(office, "north", "2026-07-09", ["brown", ""], naive_bundle.id)
    client = create_client(office)

    assert client.post("/models/adapt").status_code == 303
    wait_until(lambda: 'data-refresh-interval-s="0"' in get_page(client, "/models"))

    page = get_page(client, "/models")
    assert find_text(page, 'data-field="accuracy"').startswith("75%")
    assert find_text(page, 'data-field="recall"') == "0%"
    assert list_attribute_values(page, "data-holdout") == ["nights"]
    assert get_page(client, "/models?lang=zh") != page


def test_suggestions_are_reviewed_atomically_and_then_omitted(office, tmp_path):
    remote = RemoteReview(tmp_path / "station", office)
    remote.record_night(make_grid(4))
    update_pool(office.config.office.state_dir)
    response = remote.client.get("/models/review")
    keys = list_grid_keys(response)
    assert len(keys) == 4
    assert remote.client.get(list_attribute_values(response.text, "src")[-1]).mimetype == "image/jpeg"

    def submit(annotations):
        return remote.client.post("/models/review/corrections", json={"annotations": annotations}).status_code

    assert submit({keys[0]: "brown", "north:unknown:0": "brown"}) == 400
    assert office.database.pool.list_reviews() == []
    assert submit({keys[0]: "small_brown"}) == 200
    assert submit({keys[0]: "brown"}) == 409
    assert list_grid_keys(remote.client.get("/models/review")) == keys[1:]


def test_worker_updates_pool_in_a_process(office, tmp_path, monkeypatch):
    RemoteReview(tmp_path / "station", office).record_night(make_grid(2))
    stop_event = Event()
    run_update = pool_worker._run_update
    monkeypatch.setattr(pool_worker, "CHECK_INTERVAL_S", 0)
    monkeypatch.setattr(pool_worker, "FAILURE_DELAY_S", 0)

    def run_update_once(state_dir, event):
        try:
            run_update(state_dir, event)
        finally:
            event.set()

    monkeypatch.setattr(pool_worker, "_run_update", run_update_once)

    pool_worker.run_pool_worker(office.config.office.state_dir, stop_event)

    assert len(load_suggestions(office.config.office.state_dir)) == 2


def test_store_shares_networks_and_deletes_only_unused_refits(office, naive_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(model_store, "MAX_UNUSED_REFITS", 1)
    store = get_store(office)
    files = read_bundle_files(naive_bundle.directory, tmp_path)
    ids = []
    for index in range(1, 4):
        ids.append(
            store.add_bundle(files | {"manifest.json": files["manifest.json"] + b" " * index}, index).id
        )
        store.save_record(ModelRecord(id=ids[-1], created_s=index, origin="refit"))

    store.delete_unused_refits({ids[0]})

    assert [record.id for record in store.list_records()] == [ids[2], ids[0], naive_bundle.id]
    assert (store.find_bundle(ids[0]).directory / "identifier.onnx").stat().st_nlink == 3
    with pytest.raises(TrapdError):
        store.resolve_bundle(ids[1], 0)
