"""`trapd export`"""

from trapd.cli.export_options import FirstNightOption, OutputDirectory
from trapd.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from trapd.config.loader import load_config
from trapd.i18n import format_count
from trapd.reports.coco_dataset import StationInfo
from trapd.station.db.database import open_database
from trapd.station.model_manager import create_registry
from trapd.station.review.coco_export import export_coco
from trapd.station.review.crops import CropProvider
from trapd.station.review.queries import ReviewQueries


def export_dataset(
    output_directory: OutputDirectory,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    first_night: FirstNightOption = None,
) -> None:
    config = load_config(config_path)
    model = create_registry(config).open_active_bundle().metadata
    database = open_database(config.station.state_dir)
    station = StationInfo(config.station.id, config.station.name or None)
    if config.schedule.latitude or config.schedule.longitude:
        station = station._replace(latitude=config.schedule.latitude, longitude=config.schedule.longitude)
    counts = export_coco(
        station,
        database,
        ReviewQueries(database, config.plate.kind, lambda: model),
        CropProvider(database, config.camera.geometry),
        output_directory,
        first_night,
    )
    images = format_count(counts.image_count, "image")
    boxes = format_count(counts.box_count, "box", "boxes")
    crops = format_count(counts.crop_count, "crop")
    reviewed_count = counts.reviewed_box_count
    print(f"Wrote {images} with {boxes} ({reviewed_count} reviewed) and {crops} to {output_directory}.")
