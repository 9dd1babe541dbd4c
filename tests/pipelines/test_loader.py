import numpy as np
import pytest
import torch
from PIL import Image
from support import QUICK
from torch.utils._pytree import tree_leaves

import fastssl
from fastssl.batch import Stage, Views
from fastssl.pipelines.loader import Loader, Share
from fastssl.pipelines.selection import SelectionConfig, select
from fastssl.pipelines.store.shards import PackedData
from fastssl.tools.assembly.build import build_engine
from fastssl.tools.assembly.setup import set_up

STAGE = Stage(12, Views(unlabeled=("weak", "strong")))


def batches(packed, start=0, stage=STAGE, rank=0, ranks=1, **settings):
    s = set_up("tiny", packed, QUICK | settings)
    engine, share = build_engine(s), Share(rank, ranks)
    loader = Loader(s.data, s.selection, s.settings, s.settings.policy(), engine, s.machine.device, 12, share)
    return list(loader(start, stage))


@pytest.mark.parametrize("settings", [{"engine": "torch"}, {"engine": "dali"}, {"shuffle_window": 1}], ids=str)
def test_a_batch_depends_on_seed_and_step_alone(packed, settings):
    whole = tree_leaves(batches(packed, **settings)[7])
    slices = [tree_leaves(batches(packed, start=7, rank=rank, ranks=3, **settings)[0]) for rank in range(3)]
    assert all(torch.equal(tensor, torch.cat(parts)) for tensor, *parts in zip(whole, *slices))
    assert not torch.equal(whole[0], tree_leaves(batches(packed, seed=1, **settings)[7])[0])


def test_views_go_with_their_ids_and_labels(packed):
    data = PackedData(packed)
    chosen = select(data, SelectionConfig(labels_per_class=2))
    steps = batches(packed, stage=Stage(12, Views(("plain",), ("plain",))))
    pictures = {int(i): image for batch, _ in steps for i, image in zip(batch.ids, batch.unlabeled[0])}
    assert sorted(pictures) == list(range(80))
    for batch, hidden in steps:
        for image, label in zip(batch.labeled[0], batch.labels):
            assert any(torch.equal(image, pictures[i]) for i in chosen.labeled[chosen.labels == int(label)])
        truth = np.where(np.isin(batch.ids, chosen.labeled), -1, data.labels[chosen.pool[batch.ids]])
        assert hidden.tolist() == truth.tolist()


def test_recruits_join_the_labeled_stream(packed):
    steps = batches(packed, stage=STAGE._replace(recruits=torch.tensor([[70 + i, 1] for i in range(6)])))
    assert torch.cat([batch.labels for batch, _ in steps]).bincount().tolist() == [12, 48, 12]


def test_the_fast_recipes_grow_the_batch_and_the_images(packed):
    steps = batches(packed, unlabeled_ratio=4, unlabeled_start=0.25, image_size=48, image_start=0.5)
    assert [batch.unlabeled[1].shape[::3] for batch, _ in steps[::3]] == [(6, 24), (12, 32), (18, 40), (24, 48)]


def test_label_subsets_are_balanced_nested_and_seeded(packed):
    data = PackedData(packed)
    few, more, other = (select(data, SelectionConfig(labels_per_class=n, seed=s)) for n, s in ((2, 0), (5, 0), (2, 1)))
    assert np.bincount(more.labels).tolist() == [5, 5, 5] and len(few.pool) == 80
    assert set(few.labeled) < set(more.labeled) and set(few.labeled) != set(other.labeled)


def test_a_file_can_list_the_labeled_images(packed, tmp_path):
    data, listing = PackedData(packed), tmp_path / "list.txt"
    listing.write_bytes(b"\xef\xbb\xbftrain0.png\r\n down\\train1.png \r\n\r\ntrain/plain/train2\r\n")
    chosen = select(data, SelectionConfig(labeled_list=str(listing)))
    names = np.array(list(data.paths()))[chosen.pool[chosen.labeled]]
    assert sorted(names) == ["train/across/train0.png", "train/down/train1.png", "train/plain/train2.png"]
    listing.write_text("train0.png\ntest0.png\n")
    with pytest.raises(fastssl.UserError, match="test0.png"):
        select(data, SelectionConfig(labeled_list=str(listing)))


@pytest.mark.parametrize("engine", ["torch", "dali"])
@pytest.mark.parametrize("recipe", ["tiny", "finetune", "cifar10"])
def test_only_the_papers_recipes_cut_off_the_ends_of_a_strip(recipe, engine):
    strip = Image.new("RGB", (256, 32), "white")
    strip.paste("black", (64, 0, 192, 32))
    settings = {"engine": engine, "image_size": 32, "mean": [0, 0, 0], "std": [1, 1, 1], "device": "cpu"}
    views = Views(("plain", "weak"), ())
    plain, weak = next(fastssl.loader(recipe, [(strip, "a"), (strip, "b")], views=views, **settings)).labeled
    white = 0 if recipe == "cifar10" else 0.5
    assert plain.mean() == pytest.approx(white, abs=0.01) and weak.mean() == pytest.approx(white, abs=0.1)
