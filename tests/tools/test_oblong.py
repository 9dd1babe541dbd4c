import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import QUICK, write_folder

import fastssl


@pytest.mark.parametrize("whole", [True, False])
def test_an_export_sees_an_oblong_view_as_the_run_does(tmp_path, whole):
    photos = write_folder(tmp_path / "photos", {"train": 12, "val": 3}, size=(131, 47))
    settings = QUICK | {"image_size": [16, 40], "model": "test_vit", "model_args.patch_size": 8, "augment.whole": whole}
    (view,) = next(fastssl.loader("tiny", photos, **settings)).labeled
    assert view.shape[2:] == (16, 40)
    fastssl.train("tiny", photos, tmp_path / "run", **settings | {"augment.style": "crop"})
    model = timm.create_model(f"local-dir:{fastssl.export(tmp_path / 'run', tmp_path / 'out')}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(photos.glob("val/*/*"))
    with torch.no_grad():
        theirs = model(torch.stack([transform(Image.open(file)) for file in files])).softmax(dim=1).amax(dim=1)
    ours = [row["confidence"] for row in fastssl.predict(tmp_path / "run", files)]
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize("method", ["sprintmatch", "remixmatch"])
def test_methods_that_turn_images_take_oblong_ones(packed, tmp_path, method):
    settings = QUICK | {"image_size": [32, 48], "method": method, "steps": 4}
    assert fastssl.train("sprint", packed, tmp_path, **settings)["samples"] == 31
