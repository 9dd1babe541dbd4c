"""A classifier head that starts from the class templates, so that a pretrained network is useful at step 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastssl.features.means import class_means

ROUNDS = 3
ANCHOR = 0.3  # the labeled mean's share in a template, which keeps a rare class from drifting to a common one


def template_head(labeled: Tensor, labels: Tensor, pool: Tensor, classes: int, scale: float) -> tuple[Tensor, Tensor]:
    """Weight and bias of logits that are about `scale` times the cosine with each template, about their centre.

    A mean of a few labels is noisy, and its class may never get confident. So each template moves towards the clearer
    half of the pool's features that it matches.
    """
    present = labels.bincount(minlength=classes) > 0
    templates = first = class_means(labeled, labels, classes)
    for _ in range(ROUNDS if len(pool) else 0):
        centre = templates[present].mean(dim=0)
        cosines = (F.normalize(pool - centre) @ F.normalize(templates - centre).T).masked_fill(~present, -1)
        best, nearest = cosines.topk(2)
        margin, matched = best[:, 0] - best[:, 1], nearest[:, 0]
        same = matched[:, None] == matched
        clear = (same & (margin[:, None] >= margin)).sum(dim=1) > same.sum(dim=1) / 2
        means = class_means(torch.cat([labeled, pool[clear]]), torch.cat([labels, matched[clear]]), classes)
        templates = means.lerp(first, ANCHOR)
    centre = templates[present].mean(dim=0)
    radius = (labeled - centre).norm(dim=1).mean().clamp(min=1e-6)
    weight = F.normalize(templates - centre) * present[:, None] * (scale / radius)
    return weight, -weight @ centre
