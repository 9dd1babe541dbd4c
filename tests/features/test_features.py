"""The maths on frozen features, against scikit-learn and dense NumPy."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestNeighbors

from fastssl.features import graph, head, propagation
from fastssl.features.calibration import fit_temperature, sure_from
from fastssl.features.coverage import herd
from fastssl.features.graph import Graph, directions, evened, exact_neighbours, indexed_neighbours
from fastssl.features.propagation import Labels, spread
from fastssl.features.quick import best_of_each, fit_quick

NONE = torch.empty(0, dtype=torch.int64)


def blobs(counts, seed=0, noise=1.0, width=24):
    """The centres are the same for every seed."""
    centres = torch.randn(len(counts), width, generator=torch.Generator().manual_seed(99))
    truth = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return centres[truth] + noise * torch.randn(len(truth), width, generator=torch.Generator().manual_seed(seed)), truth


def first_of_each(truth, count, classes):
    places = torch.cat([(truth == label).nonzero()[:count, 0] for label in range(classes)])
    return Labels(places, truth[places], classes)


def test_neighbours_are_scikit_learns_in_any_chunks_and_nearly_so_by_the_index(monkeypatch):
    monkeypatch.setattr(graph, "CHUNK_VALUES", 2**18)
    points = directions(blobs([1600] * 4, width=8)[0])
    distances, places = NearestNeighbors(n_neighbors=10, metric="cosine").fit(points).kneighbors()
    cosines, exact = exact_neighbours(points, 10)
    assert (exact.numpy() == places).mean() > 0.995 and np.allclose(1 - cosines, distances, atol=1e-5)
    indexed = indexed_neighbours(points, 10)[1]
    assert (indexed[:, :, None] == exact[:, None]).any(dim=2).float().mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_directions_that_vary_within_every_class_count_for_less_in_the_graph(seed):
    features, truth = blobs([300] * 4, seed, noise=0.3, width=40)
    features[:, :20] += 6 * torch.randn(1200, 20, generator=torch.Generator().manual_seed(seed + 10))
    plain, even = (
        (truth[exact_neighbours(points, 10)[1]] == truth[:, None]).float().mean()
        for points in (directions(features), evened(directions(features)))
    )
    assert even > plain + 0.05


@pytest.mark.parametrize("seed", range(3))
def test_spreading_solves_the_dense_system_a_few_classes_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(propagation, "CHUNK_VALUES", 400)
    features, truth = blobs([80, 40, 20, 30, 30], seed, noise=1.5)
    labels = first_of_each(truth, 2, 5)
    distances, places = NearestNeighbors(n_neighbors=10).fit(evened(directions(features))).kneighbors()
    weights = np.zeros((200, 200))
    np.put_along_axis(weights, places, np.exp(-4 * distances**2 / distances[:, -1:] ** 2), axis=1)
    weights += weights.T
    roots = np.sqrt(weights.sum(axis=1))
    sources = np.zeros((200, 5))
    sources[labels.places, labels.values] = 1
    settled = np.linalg.solve(np.eye(200) - 0.95 * weights / np.outer(roots, roots), sources)
    settled /= settled.sum(axis=0)
    found, (second, first) = spread(Graph(features), labels), np.sort(settled)[:, -2:].T
    assert (found.guesses.numpy() == settled.argmax(axis=1)).mean() >= 0.99
    assert np.allclose(found.reach, first / roots, rtol=0.01) and np.allclose(
        found.margin, 1 - second / first, atol=0.01
    )


def test_the_head_is_scikit_learns_shrunk_discriminant(monkeypatch):
    monkeypatch.setattr(head, "ROWS", 32)
    features, truth = blobs([50] * 3, noise=3)
    theirs = LinearDiscriminantAnalysis("lsqr", head.SHRINKAGE).fit(features, truth).predict_proba(features)
    ours = head.discriminant(features, truth, torch.ones(150), 4)(features).softmax(dim=1)
    assert np.allclose(ours[:, :3], theirs, atol=0.002) and ours[:, 3].max() == 0


@pytest.mark.parametrize("seed", range(3))
def test_an_imbalanced_pool_helps_and_keeps_its_shares(seed):
    (features, truth), (new, answers) = blobs([600, 200, 60, 30], seed, 1.3), blobs([200] * 4, seed + 10, 1.3)
    fits = [fit_quick(features, first_of_each(truth, 2, 4), NONE, labels_only) for labels_only in (True, False)]
    alone, helped = ((fit.head(new).argmax(dim=1) == answers).float().mean() for fit in fits)
    assert helped > alone + 0.03 and (fits[1].guesses == 0).sum() > 500


def test_strays_in_the_pool_are_unknown_and_so_are_the_likes_of_a_declined_image():
    (features, truth), (new, answers) = (blobs([300, 300, 300, 45], seed, 0.5, 64) for seed in (0, 1))
    fit = fit_quick(features, first_of_each(truth, 3, 3), NONE)
    for known, labels in ((fit.known, truth), (fit.triage.knows(new), answers)):
        assert not known[labels == 3].any() and known[labels < 3].float().mean() > 0.97
    assert fit.triage.statuses(torch.tensor([0.99, 0.5, 0.99]), new[[0, 0, -1]]) == ["sure", "review", "unknown"]
    assert fit_quick(features, first_of_each(truth, 3, 3), torch.tensor([7])).known[[7, 8]].tolist() == [False, True]


def test_a_wrong_label_is_found_out_of_fold_and_a_lone_label_is_not_tested():
    features, truth = blobs([100] * 3, noise=0.7)
    labels = first_of_each(truth, 6, 3).rows(torch.arange(13))
    labels.values[0] = 1
    fit = fit_quick(features, labels, NONE)
    assert fit.tested.tolist() == [True] * 12 + [False]
    assert (fit.held_out.argmax(dim=1) != labels.values[:12]).nonzero().tolist() == [[0]]


@pytest.mark.parametrize("features", [torch.eye(2), torch.ones(30, 4)], ids=["two images", "all alike"])
def test_the_smallest_pools_give_numbers(features):
    fit = fit_quick(features, Labels(torch.arange(2), torch.arange(2), 2), NONE)
    assert fit.head(features).isfinite().all() and fit.triage.boundary(features).isfinite().all()


def test_the_temperature_that_drew_the_labels_is_found():
    generator = torch.Generator().manual_seed(0)
    logits = 20 * torch.randn(4000, 5, generator=generator)
    drawn = torch.multinomial((logits / 7).softmax(dim=1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits, (logits.argmax(dim=1) == drawn).float()) == pytest.approx(7, rel=0.15)
    # All four expect an error of 0.35, the first two 0.05, and the first three 0.2.
    assert sure_from(torch.tensor([0.5, 1, 0.9, 0.2])) == pytest.approx(0.9)


@pytest.mark.parametrize("seed", range(3))
def test_herding_is_the_plain_greedy_choice(seed):
    features, _ = blobs([100, 60, 40], seed)
    weights, taken = torch.rand(200, generator=torch.Generator().manual_seed(seed)), torch.arange(200) < 3
    points = directions(features).numpy()
    kernel, chosen = np.exp(-((points[:, None] - points) ** 2).sum(axis=2)), [0, 1, 2]
    for _ in range(12):
        chosen.append(int((np.maximum(kernel - kernel[chosen].max(axis=0), 0) @ weights.numpy()).argmax()))
    assert herd(features, 12, taken, ~taken, weights) == chosen[3:]
    assert sorted(herd(features, 500, taken, ~taken)) == list(range(3, 200))


def test_the_best_of_each_class():
    chosen = best_of_each(torch.tensor([1.0, 9, 5, 3, 7, 2]), torch.tensor([0, 2, 0, 2, 2, 3]), 0.5)
    assert chosen.tolist() == [False, True, True, False, True, True]
