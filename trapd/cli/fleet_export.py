"""`trapd fleet export`"""

from trapd.cli.export_options import FirstNightOption, OutputDirectory
from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.config.loader import load_office_config
from trapd.i18n import format_count
from trapd.office.db import open_database
from trapd.office.fleet.coco_export import export_pool


def export_fleet_dataset(
    output_directory: OutputDirectory,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    first_night: FirstNightOption = None,
) -> None:
    config = load_office_config(config_path)
    with open_database(config.office.state_dir) as database:
        export = export_pool(database, output_directory, first_night)
    crops = format_count(export.crop_count, "crop")
    print(f"Wrote {crops} from {format_count(export.station_count, 'station')} to {output_directory}.")
