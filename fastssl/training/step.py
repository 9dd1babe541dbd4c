"""One training step: the method's loss, the optimizer and the EMA, with nothing read back to the host."""

import copy
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from fastssl.batch import Batch, Loss
from fastssl.distributed import all_mean, rank, world_size
from fastssl.errors import UserError
from fastssl.methods import VAT, Method
from fastssl.networks import Network, Student
from fastssl.runs.metrics import Meter
from fastssl.runtime.hardware import DeviceName, Precision, choose_device, choose_precision, keep_compiled_code, tune
from fastssl.training.graphs import Replayed
from fastssl.training.optim import OptimConfig, ema_decay, learning_rate, make_optimizer


class StepConfig(OptimConfig):
    device: DeviceName = "auto"
    precision: Precision = "auto"
    compile: Literal["auto"] | bool = "auto"
    cuda_graph: bool = True
    accumulate: PositiveInt = 1
    sync_batchnorm: bool = False


def make_accelerator(config: StepConfig, trackers: tuple[str, ...] = (), logs: str | None = None) -> Accelerator:
    """Also joins the other ranks, where a launcher started several."""
    device = choose_device(config.device)
    tune(device)
    precision = choose_precision(config.precision, device)
    AcceleratorState._reset_state(reset_partial_state=True)  # or a process keeps the precision of its first run
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        log_with=list(trackers) or None,
        project_dir=logs,
        kwargs_handlers=[
            AutocastKwargs(enabled=False),  # Student casts the network alone; a method's maths stays in float32
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
    )


class Learner(nn.Module):
    """All that has gradients, as the one module that DDP wraps."""

    def __init__(self, student: Student, method: Method, teacher: Student) -> None:
        super().__init__()
        self.student, self.method = student, method
        self.loss: Callable[[Batch, Tensor], Loss] = lambda batch, progress: method(batch, student, teacher, progress)

    def forward(self, batch: Batch, progress: Tensor) -> Loss:
        return self.loss(batch, progress)


class TrainStep:
    def __init__(
        self, config: StepConfig, accelerator: Accelerator, network: Network, method: Method, seed: int
    ) -> None:
        self.config, self.accelerator, self.method, self.seed = config, accelerator, method, seed
        self.device = device = choose_device(config.device)
        self.precision = choose_precision(config.precision, device)
        self.ema = copy.deepcopy(network).to(device).requires_grad_(False)
        if config.sync_batchnorm and world_size() > 1:
            if device.type != "cuda" or isinstance(method, VAT):
                raise UserError("sync_batchnorm needs GPUs, and a method other than vat. Set sync_batchnorm=false.")
            from timm.layers import convert_sync_batchnorm

            network = convert_sync_batchnorm(network)
        if device.type == "cpu" and self.precision == "bf16":
            for module in network.modules():
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # the fused kernel's backward pass is several times slower here
        self.network = network.to(device)
        self.meter = Meter(method.task.classes).to(device)
        self.learner = Learner(Student(network, self.precision), method.to(device), Student(self.ema, self.precision))
        self.model, self.optimizer = accelerator.prepare(self.learner, make_optimizer(config, network, method))

        # The schedule lives in device memory, which a replayed graph reads anew.
        self.schedule = torch.zeros(2 + len(self.optimizer.param_groups), device=device)
        self.progress, self.ema_weight, *rates = self.schedule
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate
        # By name, since making BatchNorm synchronous may reorder modules.
        live = dict(itertools.chain(network.named_parameters(), network.named_buffers()))
        averaged = {
            name: tensor
            for name, tensor in self.ema.state_dict().items()
            if tensor.is_floating_point() and name in live
        }
        self._averaged, self._live = list(averaged.values()), [live[name].detach() for name in averaged]

        self.compiled = device.type == "cuda" if config.compile == "auto" else config.compile
        self.graphed = config.cuda_graph and device.type == "cuda" and world_size() == 1 and self.precision != "fp16"
        self._bookkeeping: list[Callable[..., None]] = [self.meter, self._average]
        if self.compiled:
            keep_compiled_code()
            torch.compiler.reset()  # or several runs in one process use up the limit on recompiling
            self.learner.loss = torch.compile(self.learner.loss, dynamic=False)
            self._bookkeeping = [torch.compile(part, dynamic=False) for part in self._bookkeeping]
        self._run = Replayed(self.update) if self.graphed else self.update

    def __call__(self, step: int, batch: Batch, hidden: Tensor) -> None:
        # Dropout and the methods' own noise are a function of the step too, so no generator has state to save.
        seed = hash((self.seed, step, rank())) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        steps = self.method.task.steps
        rate = learning_rate(self.config, step, steps)
        rates = [rate * group.get("lr_scale", 1) for group in self.optimizer.param_groups]
        schedule = torch.tensor(
            [step / steps, 1 - ema_decay(self.config, step), *rates], pin_memory=self.schedule.is_cuda
        )
        self.schedule.copy_(schedule, non_blocking=self.schedule.is_cuda)
        self._run(batch, hidden)

    def update(self, batch: Batch, hidden: Tensor) -> None:
        measure, average = self._bookkeeping
        parts = self.config.accumulate
        self.optimizer.zero_grad()
        for part in range(parts):
            rows, truth = tree_map(lambda tensor, part=part: tensor.tensor_split(parts)[part], (batch, hidden))
            with self.accelerator.no_sync(self.model) if part < parts - 1 else nullcontext():
                loss = self.model(rows, self.progress)
                self.accelerator.backward(loss.total / parts)
            with torch.no_grad():
                measure(tree_map_only(Tensor, Tensor.detach, loss), truth)
        if self.config.clip_norm:
            self.accelerator.clip_grad_norm_(self.learner.parameters(), self.config.clip_norm)
        self.optimizer.step()
        average()

    def _average(self) -> None:
        torch._foreach_lerp_(self._averaged, self._live, [self.ema_weight] * len(self._live))

    def averaged_network(self) -> Network:
        """A copy of the EMA model to score, with rank 0's BatchNorm statistics on every rank."""
        network = copy.deepcopy(self.ema).eval()
        for buffer in network.buffers() if world_size() > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        return network

    def state(self) -> dict[str, Tensor]:
        """Everything that a resumed run needs. All ranks must call this."""
        self.meter.sums.copy_(all_mean(self.meter.sums))
        state = self._modules().state_dict()
        for name, parameter in self.learner.named_parameters():
            state |= {
                f"optimizer.{name}:{key}": value for key, value in self.optimizer.state.get(parameter, {}).items()
            }
        if self.accelerator.scaler:
            state["scaler"] = torch.tensor(self.accelerator.scaler.get_scale())
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        modules, parameters = self._modules(), dict(self.learner.named_parameters())
        modules.load_state_dict({key: value for key, value in state.items() if key.partition(".")[0] in modules})
        for key, value in state.items():
            if key.startswith("optimizer."):
                name, _, slot = key.removeprefix("optimizer.").partition(":")
                # Fused kernels assume that state is laid out like its parameter.
                like = parameters[name] if value.shape == parameters[name].shape else value
                self.optimizer.state[parameters[name]][slot] = torch.empty_like(like, device=self.device).copy_(value)
        if (scaler := self.accelerator.scaler) and "scaler" in state:
            scaler.load_state_dict(scaler.state_dict() | {"scale": state["scaler"].item()})

    def _modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": self.network, "ema": self.ema, "method": self.method, "meter": self.meter})
