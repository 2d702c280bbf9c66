import pytest

from support.training import run_trapd_train
from trapd.errors import TrapdError
from trapd_training.recipes import (
    ClassifierRecipe,
    CounterRecipe,
    DetectorRecipe,
    FineTuneRecipe,
    SegmenterRecipe,
    SetSettings,
    list_recipes,
    load_recipe,
)


def test_every_recipe_is_valid_and_each_paper_recipe_has_reduced_version():
    recipes = {name: load_recipe(name) for name in list_recipes()}
    papers = [name.removesuffix("-paper") for name in recipes if name.endswith("-paper")]
    assert len(papers) == 6
    assert all(name in recipes or f"{name}-6" in recipes for name in papers)


@pytest.mark.parametrize(
    "model", [CounterRecipe, FineTuneRecipe, DetectorRecipe, ClassifierRecipe, SegmenterRecipe, SetSettings]
)
def test_every_setting_has_description(model):
    assert [name for name, field in model.model_fields.items() if not field.description] == []


def test_recipe_inherits_settings_through_like():
    recipe = load_recipe("ssd-plain")
    assert recipe.paste_probability == 0
    assert recipe.patch_px == 128
    assert recipe.anchor_sizes_px == (28, 40)


@pytest.mark.parametrize(
    ("name", "override", "field", "expected"),
    [
        ("classifier", "passes=3", "epochs", 3),
        ("classifier", "head_boost=2", "head_lr_multiplier", 2),
        ("classifier", "initial-spread = 0.5", "init_std", 0.5),
        ("classifier", "smoothing=0.3", "label_smoothing", 0.3),
        ("classifier", "augment=[flips, turns]", "augmentations", ("flips", "turns")),
        ("classifier", "network=resnet34", "network", "resnet34"),
        ("res2net-paper", "steps=5", "epochs", None),
        ("counter", "zooms=[1, 2]", "scales", (1, 2)),
        ("counter", "lay_odds=0.1", "paste_probability", 0.1),
        ("counter", "piece_odds=0.2", "truncation_probability", 0.2),
        ("counter", "cutouts=otsu", "cutout_method", "otsu"),
        ("faster-rcnn", "max_overlap=0.6", "nms_iou_threshold", 0.6),
        ("faster-rcnn", "proposals=9", "max_proposals", 9),
        ("linknet", "longest_px=96", "max_side_px", 96),
    ],
)
def test_override_sets_field_by_public_key(name, override, field, expected):
    assert getattr(load_recipe(name, [override]), field) == expected


@pytest.mark.parametrize(
    ("name", "overrides", "pattern"),
    [
        ("sdd", [], r"sdd.* ssd\?"),
        ("classifier", ["step=3"], r"step\b.* steps\?"),
        ("classifier", ["method=counter"], "method"),
        ("classifier", ["steps"], "key=value"),
        ("classifier", ["steps=many"], "--set steps: .*many"),
        ("counter", ["lay_odds=2"], "--set lay_odds: .*2"),
    ],
)
def test_invalid_recipe_error_names_value(name, overrides, pattern):
    with pytest.raises(TrapdError, match=pattern):
        load_recipe(name, overrides)


def test_recipes_command_prints_public_keys():
    settings = dict(line.split(maxsplit=1) for line in run_trapd_train("recipes", "counter").splitlines())
    assert settings["method"] == "counter"
    assert settings["lay_odds"] == "0.6"
