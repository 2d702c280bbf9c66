"""A scripted station whose model counts moths beside the planthoppers."""

from dataclasses import replace

from support.review_harness import ReviewHarness
from support.station_harness import MODEL, STOP_COUNT, make_insects, make_run, make_sweep
from trapd.core.labels import SubjectInfo
from trapd.core.records import ModelMetadata

MOTH_NAMES = {
    "moth": SubjectInfo("moth", "螟蛾类"),
    "leaf_roller": SubjectInfo("moth", "稻纵卷叶螟", "Cnaphalocrocis medinalis"),
    "stem_borer": SubjectInfo("moth", "=<b>二化螟</b>{0}", "Chilo <i>suppressalis"),
}
# The moths come first, as they may in a manifest that was written by hand.
MOTH_MODEL = ModelMetadata(
    "two-groups", {"leaf_roller": "moth", "stem_borer": "moth"} | MODEL.groups, None, MOTH_NAMES
)


def make_catch(brown=0, leaf_roller=0, stem_borer=0):
    return [
        *make_insects(brown),
        *make_insects(leaf_roller, "leaf_roller", z_mm=60),
        *make_insects(stem_borer, "stem_borer", z_mm=110),
    ]


class MothStation(ReviewHarness):
    """Its plate is emptied after each sweep, and its sweeps are counted by `model`."""

    def __init__(self, state_dir, thresholds=None, station_id="test"):
        super().__init__(state_dir, "emptied", station={"id": station_id})
        self.model = MOTH_MODEL
        alerts = self.config.alerts.model_copy(update={"thresholds": thresholds or {}})
        self.config = self.config.model_copy(update={"alerts": alerts})
        self.restart()

    def record_sweep(self, night_index, hour, insects):
        self.record_tick(night_index, hour)
        sweep = replace(make_sweep(make_run(night_index, hour), insects, STOP_COUNT), model=self.model)
        self.writer.write_event(sweep)
        return sweep

    def record_catch(self, night_index, **counts):
        """Record a complete night with `counts` in its third sweep, and return its message."""
        return self.record_night(night_index, [], [], make_catch(**counts), [])
