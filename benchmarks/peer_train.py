"""Trains YOLO26n from random weights on the output of peer_data.py, and exports it to the working directory.

python benchmarks/peer_train.py MINUTES

Ultralytics is AGPL and contacts external hosts, so `make bench` keeps it out of .venv and runs it offline.
"""

import sys
import time
from pathlib import Path

import torch
from ultralytics import YOLO

WEIGHTS_PATH = Path("train/weights/last.pt")
INPUT_SHAPES_HW = ((480, 640), (576, 800))


def train_model(duration_minutes: float) -> None:
    model = YOLO("yolo26n.yaml")
    # One thread is the most efficient per core-minute, and is what each of trapd's training processes uses.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(1))
    model.train(
        data="data/data.yaml",
        time=duration_minutes / 60,
        imgsz=256,
        batch=16,
        nbs=16,
        optimizer="AdamW",
        lr0=0.002,
        warmup_epochs=0.2,
        warmup_bias_lr=0.0,
        # The patches are already augmented, and size distinguishes the species. This scale range covers a
        # frame that is reduced to 640 px.
        mosaic=0.0,
        scale=0.2,
        flipud=0.5,
        hsv_s=0.2,
        hsv_v=0.1,
        pretrained=False,
        amp=False,
        val=False,
        plots=False,
        project=str(Path.cwd()),
        name="train",
        exist_ok=True,
    )
    print(f"Trained for {time.process_time() / 60:.0f} core-minutes")


def export_graphs() -> None:
    for height_px, width_px in INPUT_SHAPES_HW:
        model = YOLO(WEIGHTS_PATH)
        graph_path = model.export(format="onnx", imgsz=(height_px, width_px), simplify=False, nms=False)
        Path(graph_path).rename(f"yolo26n-{width_px}.onnx")


def main() -> None:
    if not WEIGHTS_PATH.exists():
        train_model(float(sys.argv[1]))
    export_graphs()


if __name__ == "__main__":
    main()
