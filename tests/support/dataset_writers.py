"""Writes small datasets in the formats of annotation tools, and loads them."""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import ExifTags, Image

from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec

SIZE_WH = (80, 60)
BOX = (10, 20, 30, 50)
BOXES = [("brown", BOX)]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def save_image(path, image, orientation=None):
    """Save an RGB or grayscale array, with an optional EXIF orientation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif_bytes = b""
    if orientation:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        exif_bytes = exif.tobytes()
    Image.fromarray(np.asarray(image, np.uint8)).save(path, exif=exif_bytes)
    return path


def write_random_image(path, size_wh=SIZE_WH, orientation=None, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return save_image(path, Image.fromarray(noise).resize(size_wh), orientation)


def write_voc(path, boxes=BOXES, size_wh=SIZE_WH, filename="", database="Unknown"):
    objects = "".join(
        f"<object><name>{escape(label)}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, (left, top, right, bottom) in boxes
    )
    return write_text(
        path.with_suffix(".xml"),
        f"<annotation><filename>{filename}</filename><source><database>{database}</database></source>"
        f"<size><width>{size_wh[0]}</width><height>{size_wh[1]}</height></size>{objects}</annotation>",
    )


def write_labelme(path, boxes=BOXES, size_wh=SIZE_WH, shapes=()):
    rectangles = [
        {"label": label, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for label, box in boxes
    ]
    document = {
        "shapes": [*rectangles, *shapes],
        "imagePath": "..\\old\\name.jpg",
        "imageWidth": size_wh[0],
        "imageHeight": size_wh[1],
    }
    return write_text(path.with_suffix(".json"), json.dumps(document))


def write_yolo(path, boxes=BOXES, size_wh=SIZE_WH):
    class_names = sorted({label for label, _ in boxes})
    write_text(path.with_name("classes.txt"), "\n".join(class_names))
    lines = []
    for label, box in boxes:
        top_left, bottom_right = np.reshape(box, (2, 2)) / size_wh
        fields = [class_names.index(label), *(top_left + bottom_right) / 2, *(bottom_right - top_left)]
        lines.append(" ".join(map(str, fields)))
    return write_text(path.with_suffix(".txt"), "\n".join(lines))


def write_coco_file(path, boxes_by_name, size_wh=SIZE_WH, **overrides):
    """Write a COCO file with an unused category 0, as Roboflow does. `overrides` replace top-level keys."""
    category_names = ["insects", *sorted({label for boxes in boxes_by_name.values() for label, _ in boxes})]
    document = {
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(category_names)],
        "images": [
            {"id": image_id, "file_name": name, "width": size_wh[0], "height": size_wh[1]}
            for image_id, name in enumerate(boxes_by_name)
        ],
        "annotations": [
            {
                "image_id": image_id,
                "category_id": category_names.index(label),
                "bbox": [left, top, right - left, bottom - top],
            }
            for image_id, boxes in enumerate(boxes_by_name.values())
            for label, (left, top, right, bottom) in boxes
        ],
    }
    return write_text(path, json.dumps(document | overrides))


def write_coco(path, boxes=BOXES, size_wh=SIZE_WH):
    """Write a `coco.json` that refers to the image at `path` by a path from another computer."""
    return write_coco_file(path.with_name("coco.json"), {f"D:\\图片\\{path.name}": boxes}, size_wh)


def load_paths(*paths, **options):
    return load_dataset(DatasetSpec(paths=paths, **options))


def get_labeled_boxes(record):
    return list(zip(record.labels, map(tuple, record.boxes_px.round(6).tolist()), strict=True))
