"""Both engines against Pillow, on each device."""

import numpy as np
import pytest
import torch
from support import encoded

from fastssl.pipelines import reference
from fastssl.pipelines.engines import EngineChoice, why_no_dali
from fastssl.pipelines.engines.base import split_by_pixels
from fastssl.pipelines.operations import FIRST_WARP, OPS, RANDAUGMENT
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.synthetic import picture
from fastssl.settings import Sides

# The most that a pixel may differ, in levels of 255. Pillow truncates where DALI rounds.
TOLERANCE = {"torch": 1, "dali": 2}
EXACT = {"identity", "posterize", "solarize", "cutout"}
BORDERS = {"sharpness": 1, "smooth": 1, "blur": 2}  # which Pillow leaves alone, and DALI reflects
STRAY_SHARE = 0.002  # of a warp's pixels, whose source lies on the very edge between two


@pytest.fixture(params=["torch", "dali"])
def name(request, device):
    if request.param == "dali" and why_no_dali(device):
        pytest.skip(why_no_dali(device))
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


def policy(size, **augment):
    return Policy(Augment(**augment), size, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))


def differences(name, device, policy, images, views, form="PNG"):
    # nvJPEG repeats subsampled colours where libjpeg interpolates them, which shows in an enlarged view.
    options = {"subsampling": 0} if device.type == "cuda" else {}
    files, random = [encoded(image, form, **options) for image in images], np.random.default_rng(1)
    sizes = np.array([image.size for image in images])
    plans = [policy.plan(view, sizes, random.random((len(images), policy.draws))) for view in views]
    engine = EngineChoice(name, device).make(policy)
    outputs = engine.render(files, plans)
    for output in outputs:
        assert output.device == device and output.dtype == torch.float32
        assert output.is_contiguous(memory_format=torch.channels_last)
    return [np.abs(engine.pixels(o).astype(int) - reference.render(files, p, policy)) for o, p in zip(outputs, plans)]


def small_images(size):
    """Rich, dull, mostly black, flat and grey."""
    random = np.random.default_rng(0)
    rich = [picture(random, Sides.of(size)[::-1]) for _ in range(6)]
    dull = [image.point(lambda v: 90 + v // 4) for image in rich]
    sparse = [image.point(lambda v: v * (v > 170)) for image in rich]
    return [*rich, *dull, *sparse, rich[0].point(lambda v: 77), rich[1].convert("L")]


@pytest.mark.parametrize(
    ("kind", "size", "op"),
    [*(("randaugment", 16, op) for op in RANDAUGMENT), *(("ctaugment", (24, 40), op) for op in OPS)],
)
def test_each_op(name, device, kind, op, size):
    views = policy(size, policy=kind, ops=[op], count=1)
    (gap,) = differences(name, device, views, small_images(size), ["strong"])
    if name == "dali" and (border := BORDERS.get(op)):
        gap = gap[:, border:-border, border:-border]
    if OPS.index(op) >= FIRST_WARP:
        assert (gap > 0).mean() <= STRAY_SHARE
    else:
        assert gap.max() <= (0 if op in EXACT else TOLERANCE[name] + (op == "color" and kind == "ctaugment"))


def test_weak_views_can_stay_where_they_are(name, device):
    views, images = policy(16, shift_weak=False, count=0, cutout=0), small_images(16)[:1] * 40
    sizes, draws = np.array([(16, 16)] * 40), np.random.default_rng(0).random((40, views.draws))
    plans = [views.plan(view, sizes, draws) for view in ("weak", "strong")]
    engine, pixels = EngineChoice(name, device).make(views), np.asarray(images[0])
    weak, strong = map(engine.pixels, engine.render([encoded(image) for image in images], plans))
    assert {view.tobytes() for view in weak} == {pixels.tobytes(), pixels[:, ::-1].tobytes()}
    assert len({view.tobytes() for view in strong}) > 10


@pytest.mark.parametrize("kind", ["randaugment", "ctaugment"])
def test_a_share_of_the_strong_views_is_grey(name, device, kind):
    views, images = policy(16, policy=kind, ops=["posterize"], grey=0.3, cutout=0), small_images(16)[:6] * 50
    sizes, draws = np.array([(16, 16)] * 300), np.random.default_rng(0).random((300, views.draws))
    plans = [views.plan("strong", sizes, draws), views.plan("weak", sizes, draws), views.probe(sizes, draws)[0]]
    engine, files = EngineChoice(name, device).make(views), [encoded(image) for image in images]
    strong, weak, probe = map(engine.pixels, engine.render(files, plans))
    shares = [(np.ptp(view, axis=3).max(axis=(1, 2)) <= TOLERANCE[name]).mean() for view in (strong, weak, probe)]
    assert shares == [pytest.approx(0.3, abs=0.07), 0, 0]
    assert np.abs(strong.astype(int) - reference.render(files, plans[0], views)).max() <= TOLERANCE[name]


def test_all_views_of_small_images(name, device):
    plain, weak, strong = differences(name, device, policy(32), small_images(32) * 3, ["plain", "weak", "strong"])
    assert plain.max() == weak.max() == 0
    assert strong.mean() < 1.5


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
@pytest.mark.parametrize("style", ["crop", "shift"])
@pytest.mark.parametrize(("size", "resampling"), [(64, "bilinear"), ((40, 96), "bilinear"), (64, "bicubic")], ids=str)
def test_resampled_views(name, device, style, form, size, resampling):
    random = np.random.default_rng(0)
    sizes = [(200, 150), (97, 333), (64, 64), (20, 31), (900, 30), (1, 1), (1, 700)]
    images = [picture(random, size, grain=4) for size in sizes]
    views = policy(size, style=style, count=0, interpolation=resampling)
    for gap in differences(name, device, views, images, ["plain", "weak", "strong"], form):
        limit = 2.5 if form == "JPEG" and device.type == "cuda" else 1
        # DALI's filter reads past a region's edge, which shows where the region is one pixel.
        assert (gap.mean(axis=(1, 2, 3)) < [*[limit] * 6, limit + 2]).all()


def test_kept_images_are_read_once_and_render_the_same(packed, device):
    data, views, ids = PackedData(packed), policy(16), np.array([5, 3, 5, 9])
    plans = [views.plan("strong", data.sizes(ids), np.random.default_rng(0).random((4, views.draws)))]
    engine = EngineChoice("torch", device).make(views)
    keeping, forgetting = Renderer(data, engine, device, keep=np.array([3, 5, 7, 9])), Renderer(data, engine, device)
    (first,) = keeping.render(keeping.fetch(ids, plans))
    assert list(keeping.fetch(np.array([3, 5, 7]), []).encoded) == [7]
    for renderer in (keeping, forgetting):
        assert torch.equal(renderer.render(renderer.fetch(ids, plans))[0], first)


def test_a_batch_of_large_images_is_decoded_in_parts(monkeypatch):
    from fastssl.pipelines.engines import dali

    monkeypatch.setattr(dali, "split_by_pixels", lambda pixels: split_by_pixels(pixels, 5000))
    assert [len(rows) for rows in split_by_pixels(np.array([9000, 10, 10, 5000]), 5000)] == [3, 1]
    (weak,) = differences("dali", torch.device("cpu"), policy(32), small_images(32), ["weak"])
    assert weak.max() == 0


def test_views_are_in_torchs_own_memory(name, device):
    views = policy(16)
    plan = views.plan("plain", np.array([[16, 16]]))
    (view,) = EngineChoice(name, device).make(views).render([encoded(small_images(16)[0])], [plan])
    assert view.untyped_storage().resizable()  # which borrowed memory is not
