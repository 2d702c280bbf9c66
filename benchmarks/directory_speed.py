"""Times the commands that take a directory of images, on 20, 200 and 2,000 images.

python benchmarks/directory_speed.py

The images are distinct synthetic frames, in two classes.
"""

import tempfile
from functools import partial
from pathlib import Path

from processes import run_command
from timing import measure_duration_s
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import write_image

IMAGE_COUNTS = (20, 200, 2000)
FRAME_SIZE_MM = (78, 58)
CLASS_NAMES = ("a", "b")
COMMAND_LINES = (
    "trapd count images --px-per-mm 10",
    "trapd count images --px-per-mm 10 --draw annotated",
    "trapd-train inspect images",
    # With two steps, this measures only the overhead around training.
    "trapd-train fit images --no-pretrained --set steps=2",
    "trapd-train export runs/classifier",
    "trapd-train evaluate runs/classifier/bundle images",
    "trapd classify images --model runs/classifier/bundle",
)


def write_dataset(directory: Path, image_count: int) -> None:
    for index in range(image_count):
        class_name = CLASS_NAMES[index % len(CLASS_NAMES)]
        write_image(directory / class_name / f"{index}.jpg", generate_plate(index, FRAME_SIZE_MM).image)


def main() -> None:
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(Path(directory, "images"), image_count)
            for command_line in COMMAND_LINES:
                duration_s = measure_duration_s(partial(run_command, command_line, Path(directory)))
                print(f"{image_count:<6}{command_line:<58}{duration_s:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
