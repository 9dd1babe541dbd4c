"""What a network needs in order to train well in bf16 on a CPU."""

import torch.nn.functional as F
from torch import Tensor, nn


def suit_to_cpu_bf16(network: nn.Module) -> None:
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]  # its backward pass is several times slower
        if isinstance(module, nn.Conv2d) and min(module.stride) > 1 and module.padding_mode == "zeros":
            keeps_one_pixel = module.padding == tuple((side - 1) / 2 for side in module.kernel_size)
            if keeps_one_pixel and module.kernel_size != (1, 1) and module.dilation == (1, 1):
                module.register_forward_pre_hook(_pad_one_pixel)


def _pad_one_pixel(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """oneDNN's gradient is garbage for a strided convolution of one pixel. With these zeros, the output is the same."""
    (maps,) = inputs
    return F.pad(maps, (0, 1, 0, 1)) if maps.shape[2:] == (1, 1) else maps
