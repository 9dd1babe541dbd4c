"""Long-tailed and open-set pools, made from balanced data."""

import numpy as np
import pytest
from support import write_folder

import fastssl
from fastssl.errors import UserError
from fastssl.pipelines.selection import SelectionConfig, select
from fastssl.pipelines.store.shards import PackedData


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    root = tmp_path_factory.mktemp("balanced")
    write_folder(root / "src", {"train": 3 * 45, "test": 12, "unlabeled": 5}, classes=["1", "2", "3"])
    folder = fastssl.pack(root / "src", root / "packed").folder
    return lambda taught=None, **given: (
        data := PackedData(folder),
        select(data, SelectionConfig(**given), False, taught),
    )


@pytest.mark.parametrize(("imbalance", "hidden"), [(4, [36, 18, 9]), (1 / 9, [4, 12, 36]), (1, [36, 36, 36])])
def test_a_long_tail(choose, imbalance, hidden):
    data, chosen = choose(labels_per_class=9, labeled_imbalance=9, imbalance=imbalance)
    assert np.bincount(chosen.labels).tolist() == [9, 3, 1]
    assert np.bincount(chosen.hidden + 1).tolist() == [13 + 5, *hidden]
    assert (data.labels[chosen.pool[chosen.labeled]] == chosen.labels).all() and len(chosen.evaluation) == 12


def test_other_classes_stay_in_the_pool_and_leave_the_scores(choose):
    (whole, _), (data, chosen) = choose(), choose(labels_per_class=2, known_classes=[3, 1])
    assert data.classes == ["1", "3"] and len(chosen.pool) == 140
    assert (whole.labels[chosen.pool[chosen.labeled]] == 2 * chosen.labels).all() and len(chosen.labels) == 4
    assert (whole.labels[chosen.evaluation] == 2 * data.labels[chosen.evaluation]).all()
    assert whole.labels[chosen.outliers].tolist() == [1] * 4
    assert ((chosen.hidden == 2) == (whole.labels[chosen.pool] == 1)).all()
    assert choose(known_classes=2)[0].classes == ["1", "2"]


def test_a_run_that_is_taught_is_scored_on_the_classes_that_it_shares_with_the_data(choose):
    data, chosen = choose(taught=["3", "other"])
    assert data.classes == ["3", "other"] and not len(chosen.labeled)
    assert choose()[0].labels[chosen.evaluation].tolist() == [2] * 4 and not data.labels[chosen.evaluation].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"imbalance": 10}, "labels are hidden"),
        ({"labeled_imbalance": 10}, "needs labels_per_class"),
        ({"known_classes": 4}, "only 3 classes"),
        ({"known_classes": [1, 1]}, "two classes or more"),
        ({"known_classes": [1, "cat"]}, "Unknown class 'cat'"),
        ({"clusters": 500}, "fewer clusters"),
    ],
)
def test_refusals(choose, settings, message):
    with pytest.raises(UserError, match=message):
        choose(**settings)
