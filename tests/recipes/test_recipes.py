import pytest

from fastssl import UserError
from fastssl.methods import METHODS
from fastssl.recipes import resolve
from fastssl.recipes.files import BUILT_IN, dump


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_any_method_goes_with_any_recipe_and_the_result_is_a_recipe(recipe, tmp_path):
    for method in METHODS:
        config, _ = resolve(recipe, {"method": method})
        (tmp_path / "config.yaml").write_text(dump(config))
        assert resolve(tmp_path / "config.yaml", {})[0] == config


def test_defaults_then_method_then_recipe_then_command_line():
    def ratio(recipe, **settings):
        return resolve(recipe, settings)[0].unlabeled_ratio

    assert [ratio("cifar10"), ratio("cifar10", method="vat"), ratio("finetune", method="vat")] == [7, 1, 2]
    assert ratio("tiny", method="vat", unlabeled_ratio=2) == 2
    thresholds = [resolve("imagenet-1pct", {"method": name})[0].method["threshold"] for name in ("flexmatch", "usadtm")]
    assert thresholds == [0.7, 0.85]
    assert resolve("cifar10", {"method.source": "templates"})[0].method["threshold"] == 0.85


def test_a_recipe_file_builds_on_another_and_keeps_method_settings_to_its_method(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("\ufeffbase: tiny\r\nlr: 1e-3\r\naugment.count: 1\r\nmethod: {name: fixmatch, threshold: 0.5}\r\n")
    config, _ = resolve(path, {})
    assert (config.lr, config.augment.count, config.augment.flip, config.method["threshold"]) == (0.001, 1, False, 0.5)
    assert resolve(path, {"method": "uda"})[0].method["threshold"] == 0.8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- 1", "key: value"),
        ("base: mine.yaml", "builds on itself"),
        ("base: other.yaml", "No recipe file"),
        ("steps: 0", "steps=0"),
        ("lr.x: 1", "lr"),
        ("mean: [1, 2]", "mean"),
        ("augment: {ops: [rotat]}", "Did you mean 'rotate'"),
        ("threshold: 0.5", "Did you mean 'method.threshold'"),
    ],
)
def test_a_bad_recipe_names_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolve(tmp_path / "mine.yaml", {})
