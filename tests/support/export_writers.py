"""Writes the boxes of many images as annotation tools export them.

Each writer takes a directory, the (label, corners) pairs by image name, and the images' size. It returns the
path of the file that it wrote.
"""

import csv
import io
import json
from functools import partial
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from openpyxl import Workbook

from support.dataset_writers import SIZE_WH, write_text


def write_json(path, document):
    return write_text(path, json.dumps(document, ensure_ascii=False))


def write_rows(path, rows, delimiter=","):
    if path.suffix == ".xlsx":
        workbook = Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
        return path
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return write_text(path, buffer.getvalue())


def write_cvat(directory, boxes_by_name, size_wh=SIZE_WH):
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations><version>1.1</version>"]
    for name, boxes in boxes_by_name.items():
        lines.append(f'<image name={quoteattr(name)} width="{size_wh[0]}" height="{size_wh[1]}">')
        lines += [
            f'<box label={quoteattr(label)} xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
            for label, (left, top, right, bottom) in boxes
        ]
        lines.append("</image>")
    return write_text(directory / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def write_createml(directory, boxes_by_name, size_wh=SIZE_WH):
    entries = []
    for name, boxes in boxes_by_name.items():
        annotations = []
        for label, box in boxes:
            fields = compute_fields(box, size_wh)
            coordinates = {"x": fields["cx"], "y": fields["cy"], "width": fields["w"], "height": fields["h"]}
            annotations.append({"label": label, "coordinates": coordinates})
        entries.append({"image": name, "annotations": annotations})
    return write_json(directory / "_annotations.createml.json", entries)


def create_region(label, box, size_wh=SIZE_WH):
    """Return a Label Studio rectangle, as JSON-MIN has it."""
    left, top, right, bottom = box
    width, height = size_wh
    return {
        "x": 100 * left / width,
        "y": 100 * top / height,
        "width": 100 * (right - left) / width,
        "height": 100 * (bottom - top) / height,
        "rectanglelabels": [label],
        "original_width": width,
        "original_height": height,
    }


def create_annotation(regions, **fields):
    """Return a Label Studio annotation, whose results have the image's size beside their value."""
    results = []
    for region in regions:
        size = {key: value for key, value in region.items() if key.startswith("original_")}
        results.append({**size, "value": {key: region[key] for key in region if key not in size}})
    return {"result": results, **fields}


def write_label_studio(directory, boxes_by_name, size_wh=SIZE_WH):
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d=traps/{quote(name)}"},
            "annotations": [create_annotation([create_region(*box, size_wh) for box in boxes])],
        }
        for name, boxes in boxes_by_name.items()
    ]
    return write_json(directory / "project-1.json", tasks)


def list_flat_records(boxes_by_name, size_wh):
    return [
        {
            "annotation_id": index,
            "image": f"/data/upload/3/8f2c1a3b-{quote(name.replace(' ', '_'))}",
            "label": [create_region(*box, size_wh) for box in boxes],
            "lead_time": 4.5,
        }
        for index, (name, boxes) in enumerate(boxes_by_name.items(), 1)
    ]


def write_label_studio_min(directory, boxes_by_name, size_wh=SIZE_WH):
    return write_json(directory / "project-1.json", list_flat_records(boxes_by_name, size_wh))


def write_label_studio_csv(directory, boxes_by_name, size_wh=SIZE_WH):
    records = list_flat_records(boxes_by_name, size_wh)
    for record in records:
        record["label"] = json.dumps(record["label"], ensure_ascii=False) if record["label"] else ""
    return write_rows(directory / "project-1.csv", [records[0].keys(), *(item.values() for item in records)])


def create_via_region(label, box):
    left, top, right, bottom = box
    shape = {"name": "rect", "x": left, "y": top, "width": right - left, "height": bottom - top}
    return {"shape_attributes": shape, "region_attributes": {"insect": label}}


def write_via(directory, boxes_by_name, size_wh=SIZE_WH):
    document = {
        f"{name}512": {"filename": name, "regions": [create_via_region(*box) for box in boxes]}
        for name, boxes in boxes_by_name.items()
    }
    return write_json(directory / "via_export.json", document)


def write_via_csv(directory, boxes_by_name, size_wh=SIZE_WH):
    rows = [["filename", "file_attributes", "region_shape_attributes", "region_attributes"]]
    for name, boxes in boxes_by_name.items():
        regions = [create_via_region(*box).values() for box in boxes] or [({}, {})]
        rows += [
            [name, "{}", *(json.dumps(item, ensure_ascii=False) for item in region)] for region in regions
        ]
    return write_rows(directory / "via_export.csv", rows)


def compute_fields(box, size_wh):
    """Return the cells that a table may have for `box`. An upper-case key is normalized."""
    left, top, right, bottom = box
    x_fields = {"left": left, "right": right, "cx": (left + right) / 2, "w": right - left}
    y_fields = {"top": top, "bottom": bottom, "cy": (top + bottom) / 2, "h": bottom - top}
    return {
        **x_fields,
        **y_fields,
        **{key.upper(): value / size_wh[0] for key, value in x_fields.items()},
        **{key.upper(): value / size_wh[1] for key, value in y_fields.items()},
        "top_left": f"{left},{top}",
        "bottom_right": f"({right}, {bottom})",
        "xywh": f"[{left}, {top}, {right - left}, {bottom - top}]",
    }


def write_table(directory, boxes_by_name, size_wh=SIZE_WH, *, header, keys, file_name="boxes.csv"):
    """Write the fields `keys` of each box, and a row without coordinates for an image with no box."""
    rows = [header.split(",")] if header else []
    for name, boxes in boxes_by_name.items():
        image_fields = {"name": name, "width": size_wh[0], "height": size_wh[1]}
        for fields in [{"label": label, **compute_fields(box, size_wh)} for label, box in boxes] or [{}]:
            rows.append([(image_fields | fields).get(key) for key in keys.split()])
    return write_rows(directory / file_name, rows)


TABLE_LAYOUTS = {
    "tensorflow": (
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        "name width height label left top right bottom",
    ),
    "retinanet": ("", "name left top right bottom label"),
    "makesense": (
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        "label left top w h name width height",
    ),
    "open_images": ("ImageID,LabelName,XMin,XMax,YMin,YMax", "name label LEFT RIGHT TOP BOTTOM"),
    "center": ("Photo,Species,Center X (px),Center Y (px),Width,Height", "name label cx cy w h"),
    "normalized_center": ("image,class,x_center,y_center,w,h", "name label CX CY W H"),
    "numbered": ("file,x0,y0,x1,y1,width,height,category", "name left top right bottom w h label"),
    "packed": ("file,width,height,bbox_xywh,label", "name width height xywh label"),
    "chinese": (
        "文件名,虫子名称,中心点x坐标,中心点y坐标,左上角x坐标,左上角y坐标,右下角x坐标,右下角y坐标",
        "name label cx cy left top right bottom",
    ),
    "chinese_points": ("图片,类别,左上角坐标,右下角坐标", "name label top_left bottom_right"),
    "chinese_size": ("图片名称,标签,左上角（X）,左上角（Y）,宽度,高度", "name label left top w h"),
}
EXPORT_WRITERS = {
    "cvat": write_cvat,
    "createml": write_createml,
    "label_studio": write_label_studio,
    "label_studio_min": write_label_studio_min,
    "label_studio_csv": write_label_studio_csv,
    "via": write_via,
    "via_csv": write_via_csv,
    **{
        name: partial(write_table, header=header, keys=keys) for name, (header, keys) in TABLE_LAYOUTS.items()
    },
}
EXPORT_WRITERS["workbook"] = partial(EXPORT_WRITERS["chinese"], file_name="位置.xlsx")
