import numpy as np
import pytest
from scipy.stats import chisquare, kstest

from fastssl.pipelines.operations import OPS, RANDAUGMENT
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.sampler import Order, WindowedOrder, uniforms

N = 20_000


def plan(view, size, source, **augment):
    policy = Policy(Augment(**augment), size, (0,) * 3, (1,) * 3)
    return policy.plan(view, np.tile(source, (N, 1)), uniforms(0, 0, 0, (N, policy.draws)))


def is_uniform(values, low, high):
    return kstest((values - low) / (high - low), "uniform").pvalue > 1e-3


def is_even(values, kinds):
    return chisquare(np.bincount(values.ravel(), minlength=kinds)).pvalue > 1e-3


def test_the_small_image_policy():
    strong = plan("strong", 32, (32, 32))
    assert is_even(strong.flip.astype(int), 2) and is_even(strong.shift + 4, 9)
    drawn = np.searchsorted([OPS.index(op) for op in RANDAUGMENT], strong.ops)
    assert drawn.shape == (N, 3) and is_even(drawn[:, 0] * 14 + drawn[:, 1], 14 * 14)
    for op, (low, high) in RANDAUGMENT.items():
        assert low == high or is_uniform(strong.magnitudes[strong.ops == OPS.index(op)], low, high)
    inside = strong.cutout[strong.cutout[:, :2].max(1) < 16]
    sides = inside[:, 2:] - inside[:, :2]
    assert (sides[:, 0] == sides[:, 1]).all() and set(sides[:, 0]) == set(range(17))
    weak = plan("weak", 32, (32, 32))
    assert not weak.ops.size and weak.cutout is None


def test_ops_count_probability_ranges_and_flips_are_settings():
    settings = {"ops": ["rotate", "color"], "count": 2, "probability": 0.5, "flip": False, "ranges": {"rotate": (1, 2)}}
    strong = plan("strong", 32, (32, 32), **settings)
    shares = {OPS[op]: round((strong.ops == op).mean(), 2) for op in np.unique(strong.ops)}
    assert shares == {"identity": 0.5, "rotate": 0.25, "color": 0.25} and strong.ops.shape[1] == 2
    assert not strong.flip.any() and is_uniform(strong.magnitudes[strong.ops == OPS.index("rotate")], 1, 2)


def test_the_imagenet_policy():
    plain, weak, strong = (plan(view, 224, (500, 375), style="crop").crop for view in ("plain", "weak", "strong"))
    assert plain.scaled[0].tolist() == [341, 256] and plain.corner[0].tolist() == [58, 16]
    assert (weak.region[:, 2:] - weak.region[:, :2] == 328).all()  # 375 × 224 / 256
    assert weak.region.min(0).tolist() == [0, 0, 328, 328] and weak.region.max(0).tolist() == [172, 47, 500, 375]
    width, height = (strong.region[:, 2:] - strong.region[:, :2]).T
    assert strong.region.min() == 0 and strong.region[:, 2:].max(0).tolist() == [500, 375]
    assert np.percentile(width * height / (500 * 375), [0, 100]) == pytest.approx([0.08, 1], abs=0.02)
    assert is_uniform(np.log(width / height), np.log(3 / 4), np.log(4 / 3))


@pytest.mark.parametrize("size", [1, 2, 3, 40, 257, 10_007])
def test_each_pass_is_a_new_permutation(size):
    passes = Order(size, 3, 0).at(np.arange(3 * size)).reshape(3, size)
    assert (np.sort(passes) == np.arange(size)).all()
    assert size < 40 or ((passes[0] != passes[1]).any() and (Order(size, 4, 0).at(np.arange(size)) != passes[0]).any())


def test_every_id_is_equally_likely_at_every_place():
    ids = Order(10, 0, 0).at(np.arange(100_000))
    assert is_even(ids * 10 + np.arange(100_000) % 10, 100)


def test_the_order_takes_no_memory_for_its_size():
    assert Order(10**15, 0, 0).at(np.array([0, 10**16])).max() < 10**15


@pytest.mark.parametrize("seed", range(5))
def test_the_windowed_order_reads_a_few_shards_at_a_time(seed):
    starts = np.append(0, np.cumsum(np.random.default_rng(seed).integers(1, 30, 11)))
    order = WindowedOrder(starts, 3, seed, 1)
    ids = order.at(np.arange(2 * order.size))
    assert (np.sort(ids.reshape(2, -1)) == np.arange(order.size)).all()
    assert order.at(np.arange(17, 2 * order.size, 5)).tolist() == ids[17::5].tolist()
    shards = np.searchsorted(starts, ids[: order.size], "right") - 1
    for position, shard in enumerate(shards):
        assert len(set(shards[: position + 1]) & set(shards[position:])) <= 3
        assert shard in next(order.windows(position, position)).shards


@pytest.mark.parametrize("seed", range(5))
def test_lanes_share_out_each_pass_and_few_shards(seed):
    starts = np.append(0, np.cumsum(np.random.default_rng(seed).integers(1, 30, 17)))
    lanes = [WindowedOrder(starts, 2, seed, 1, lane, 3) for lane in range(3)]
    for epoch in range(3):
        ids = [lane.at(epoch * lane.size + np.arange(lane.size)) for lane in lanes]
        assert sorted(np.concatenate(ids)) == list(range(starts[-1]))
        assert sum(len(set(np.searchsorted(starts, own, "right"))) for own in ids) <= 17 + 2
