"""DINOv2 at small sizes."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed

from fastssl.settings import Sides

SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
PATCH, TRAINED_GRID = 14, 16


def is_small_dinov2(name: str, sides: Sides) -> bool:
    return name in (SMALL, BASE) and max(sides) <= PATCH * TRAINED_GRID


@torch.no_grad()
def shrink_input(network: Any, sides: Sides) -> None:
    """Its table of positions was trained through one resampling, and is noise to others. So we start from that one."""
    token, table = network.pos_embed[:, :1], network.pos_embed[0, 1:].T.unflatten(1, network.patch_embed.grid_size)
    trained = F.interpolate(table[None], scale_factor=(TRAINED_GRID + 0.1) / table.shape[1], mode="bicubic")
    network.set_input_size(img_size=tuple(sides))
    positions = torch.cat([token, trained.flatten(2).mT], dim=1)
    network.pos_embed.copy_(resample_abs_pos_embed(positions, list(network.patch_embed.grid_size)))
