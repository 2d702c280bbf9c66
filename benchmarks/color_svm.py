"""The DVGG-16 paper's baseline: local mean colors and an SVM, on the folds of `trapd-train fit --folds 5`.

python benchmarks/color_svm.py DATA/rice-pests
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from trapd.vision.image_io import read_image
from trapd.vision.transforms import resize_image
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import DatasetSpec
from trapd_training.datasets.splits import assign_folds
from trapd_training.evaluation.metrics import format_wilson_interval

GRID_SIZE = (8, 8)
FOLD_COUNT = 5


def main() -> None:
    spec = DatasetSpec(paths=(Path(sys.argv[1]),))
    records = load_dataset(spec).records
    features = [resize_image(read_image(record.path), GRID_SIZE).ravel() for record in records]
    true_labels = np.array([record.labels[0] for record in records])
    folds = PredefinedSplit(assign_folds(records, FOLD_COUNT, spec))
    svm = make_pipeline(StandardScaler(), SVC(C=10))
    predicted_labels = cross_val_predict(svm, features, true_labels, cv=folds)
    correct_count = int((predicted_labels == true_labels).sum())
    interval = format_wilson_interval(correct_count, len(records))
    print(f"Accuracy {correct_count / len(records):.3f} ({interval}) on {len(records)} images")


if __name__ == "__main__":
    main()
