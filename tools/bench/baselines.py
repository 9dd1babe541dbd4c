"""What fastssl is measured against: USB itself, and a PyTorch loop with the usual tricks."""

import inspect
import io
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from fastssl.networks import Network
from fastssl.pipelines.operations import CUTOUT_FILL, RANDAUGMENT
from fastssl.pipelines.policy import Policy
from fastssl.pipelines.reference import PILLOW_OPS
from fastssl.runtime.hardware import AUTOCAST
from fastssl.tools.assembly.build import build_network
from fastssl.tools.assembly.setup import Setup

Loop = tuple[Callable[[Any], object], Iterator[Any]]  # a step, and what it takes
USB_NETWORKS = {"wrn_28_2": "wrn_28_2", "wrn_28_8": "wrn_28_8", "wrn_37_2": "wrn_var_37_2", "resnet50": "resnet50"}
IN_MEMORY = 200_000  # small images are decoded beforehand, as USB holds CIFAR


class Images:
    """The pool as Pillow images."""

    def __init__(self, setup: Setup) -> None:
        self.data, self.ids = setup.data, setup.selection.pool
        small = setup.settings.policy().fixed_crop and len(self.ids) <= IN_MEMORY
        self.arrays = [np.asarray(self._decode(place)) for place in range(len(self))] if small else None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, place: int) -> Image.Image:
        return Image.fromarray(self.arrays[place]) if self.arrays else self._decode(place)

    def _decode(self, place: int) -> Image.Image:
        (encoded,) = self.data.read(self.ids[[place]]).values()
        return Image.open(io.BytesIO(encoded)).convert("RGB")


def _side(policy: Policy) -> int:
    if policy.sides.height != policy.sides.width:
        raise ValueError("the baselines take square images only")
    return policy.sides.width


def _transforms(policy: Policy, strong: list[Any], resize: Any, random_crop: list[Any]) -> tuple[Any, Any]:
    size, augment = _side(policy), policy.augment
    if policy.fixed_crop:
        crop = transforms.RandomCrop(size, padding=int(size * augment.shift), padding_mode="reflect")
        weak_crop = random_crop = [transforms.Resize(size), crop]
    else:
        weak_crop = [resize, transforms.RandomCrop(size)]
    flip = [transforms.RandomHorizontalFlip()] if augment.flip else []
    finish = [transforms.ToTensor(), transforms.Normalize(policy.mean, policy.std)]
    return transforms.Compose(weak_crop + flip + finish), transforms.Compose(random_crop + flip + strong + finish)


def _batches(setup: Setup, labeled: Dataset, unlabeled: Dataset, workers: int) -> Iterator[Any]:
    def loader(data: Any, batch: int, workers: int) -> DataLoader:
        sampler = RandomSampler(data, num_samples=2**40)
        return DataLoader(
            data, batch, sampler=sampler, num_workers=workers, pin_memory=setup.machine.device.type == "cuda"
        )

    size = setup.settings.batch_size
    return zip(loader(labeled, size, workers // 2), loader(unlabeled, size * setup.settings.unlabeled_ratio, workers))


class PillowViews(Dataset):
    def __init__(self, images: Images, labels: np.ndarray, policy: Policy, with_strong: bool) -> None:
        self.images, self.labels, self.policy = images, labels, policy
        resize, crop = (
            transforms.Resize(int(_side(policy) / policy.crop_share)),
            transforms.RandomResizedCrop(_side(policy)),
        )
        self.views = _transforms(policy, [self._strong], resize, [crop])[: 1 + with_strong]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, place: int) -> tuple[Any, ...]:
        image = self.images[place]
        return place, self.labels[place], *(view(image) for view in self.views)

    def _strong(self, image: Image.Image) -> Image.Image:
        for op in random.choices(list(RANDAUGMENT), k=self.policy.augment.count):
            image = PILLOW_OPS[op](image, random.uniform(*RANDAUGMENT[op]))
        side, x, y = (int(random.random() * image.width * share) for share in (self.policy.augment.cutout, 1, 1))
        image.paste(CUTOUT_FILL, (x - side // 2, y - side // 2, x + side // 2, y + side // 2))
        return image


def tuned_loop(setup: Setup, workers: int) -> Loop:
    """DataLoader, a no-gradient weak pass, mixed precision, channels-last, a fused optimizer; compiled on a GPU."""
    config, device, classes = setup.settings, setup.machine.device, len(setup.data.classes)
    if config.method["name"] not in ("fixmatch", "flexmatch"):
        raise ValueError("the tuned loop runs fixmatch and flexmatch only")
    model = build_network(setup).to(device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(config.ema_decay))
    forward = torch.compile(model, mode="reduce-overhead") if setup.machine.compile else model
    if config.optimizer == "sgd":
        optimizer: Any = torch.optim.SGD(model.parameters(), config.lr, config.momentum, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), config.lr, fused=True)
    dtype = AUTOCAST.get(setup.machine.precision)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    latest, tau = torch.full((len(setup.selection.pool),), classes, device=device), config.method["threshold"]

    def logits(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            return forward(images.contiguous(memory_format=torch.channels_last)).float()

    def step(batch: Any) -> None:
        (_, labels, labeled), (ids, _, weak, strong) = (
            [t.to(device, non_blocking=True) for t in part] for part in batch
        )
        if device.type == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            confidence, guess = logits(weak).softmax(dim=1).max(dim=1)
        on_labeled, on_strong = logits(torch.cat([labeled, strong])).split([len(labeled), len(strong)])
        threshold = tau
        if config.method["curriculum"]:
            counts = latest.bincount(minlength=classes + 1)
            beta = (counts / counts.max())[guess]
            threshold = tau * beta / (2 - beta)
            latest[ids] = torch.where(confidence >= tau, guess, latest[ids])
        unlabeled = F.cross_entropy(on_strong, guess, reduction="none") * (confidence >= threshold)
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(on_labeled, labels) + unlabeled.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        ema.update_parameters(model)

    images, policy = Images(setup), config.policy()
    labeled, unlabeled = (PillowViews(images, _any_labels(setup), policy, strong) for strong in (False, True))
    return step, _batches(setup, labeled, unlabeled, workers)


def _any_labels(setup: Setup) -> np.ndarray:
    """Which label an image has makes no difference to the time."""
    return setup.data.labels[setup.selection.pool].clip(0).astype(np.int64)


def _usb_data(setup: Setup, algorithm: str) -> tuple[Dataset, Dataset]:
    from semilearn import BasicDataset
    from semilearn.datasets.augmentation import RandAugment, RandomResizedCropAndInterpolation

    policy, images = setup.settings.policy(), Images(setup)
    resize = transforms.Resize([int(_side(policy) / policy.crop_share)] * 2)
    crop = RandomResizedCropAndInterpolation((_side(policy), _side(policy)))
    weak, strong = _transforms(policy, [RandAugment(policy.augment.count, 10)], resize, [resize, crop])
    shared = (algorithm, images, _any_labels(setup), len(setup.data.classes), weak)
    return BasicDataset(*shared, False, strong), BasicDataset(*shared, True, strong)


class AsUSBNetwork(torch.nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.network(images)
        return {"logits": logits, "feat": logits}


def usb(setup: Setup, workers: int) -> Loop:
    """USB's own data set, network, train step and update hooks. Its Trainer, which only calls these, needs CUDA."""
    import semilearn

    config, device = setup.settings, setup.machine.device
    torch.backends.cudnn.benchmark = True
    name = config.method["name"].replace("-", "")
    options = {
        "algorithm": name,
        "dataset": "none",
        "num_classes": len(setup.data.classes),
        "ulb_dest_len": len(setup.selection.pool),
        "distributed": False,
        "gpu": device.index,
        "amp": device.type == "cuda",
        "use_pretrain": False,
        "use_cat": True,
        "optim": {"sgd": "SGD", "adamw": "AdamW"}[config.optimizer],
        "lr": config.lr,
        "layer_decay": 1.0,
        "num_train_iter": 2**20,
    }
    if config.model in USB_NETWORKS:
        builder = semilearn.get_net_builder(USB_NETWORKS[config.model], from_name=False)
    else:
        builder = lambda **_: AsUSBNetwork(build_network(setup))  # noqa: E731
    algorithm = semilearn.get_algorithm(semilearn.get_config(options), builder, None, None)
    algorithm.model.to(device).train()
    algorithm.ema_model.to(device)
    algorithm.hooks_dict["EMAHook"].before_run(algorithm)
    wanted = inspect.signature(algorithm.train_step).parameters

    def step(batch: Any) -> None:
        inputs = {key: value.to(device) for part in batch for key, value in part.items() if key in wanted}
        algorithm.out_dict, algorithm.log_dict = algorithm.train_step(**inputs)
        for hook in ("ParamUpdateHook", "EMAHook"):
            algorithm.hooks_dict[hook].after_train_step(algorithm)
        algorithm.it += 1

    return step, _batches(setup, *_usb_data(setup, name), workers)


def usb_pairs(setup: Setup, workers: int) -> Loop:
    _, data = _usb_data(setup, "flexmatch")
    batches = DataLoader(data, setup.settings.batch_size * setup.settings.unlabeled_ratio, shuffle=True, drop_last=True)
    return lambda _: None, itertools.chain.from_iterable(itertools.repeat(batches))
