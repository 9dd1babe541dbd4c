"""One training step: the method's loss, the optimizer and the EMA, with nothing read back to the host."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, cast

import torch
from accelerate import Accelerator
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastssl.batch import Batch, Loss, Stage
from fastssl.distributed import rank, world_size
from fastssl.errors import UserError
from fastssl.methods import Method
from fastssl.methods.ctaugment import CTAugment
from fastssl.networks import Network, Student, Teacher
from fastssl.networks.bf16 import suit_to_cpu_bf16
from fastssl.runs.checkpoints import on_host
from fastssl.runtime.hardware import Machine
from fastssl.runtime.private import tree_map, tree_map_only
from fastssl.runtime.process import seed_generators
from fastssl.training.ema import Average, frozen_copy, trained_parts
from fastssl.training.graphs import Replayed, compiled
from fastssl.training.meter import Meter
from fastssl.training.optim import OptimConfig, ema_decay, learning_rate, make_optimizer


class StepConfig(OptimConfig):
    accumulate: PositiveInt = 1
    sync_batchnorm: bool = False
    freeze_batchnorm: bool = False  # of a network that starts trained


class Path(NamedTuple):
    """The parts of a step that can be compiled."""

    loss: Callable[[Batch, Tensor], Loss]
    measure: Callable[[Loss, Tensor], None]
    average: Callable[[Tensor], None]


class Learner(nn.Module):
    """All that has gradients, as the one module that DDP wraps."""

    def __init__(self, student: Student, method: Method) -> None:
        super().__init__()
        self.student, self.method = student, method

    def forward(self, loss: Callable[[Batch, Tensor], Loss], batch: Batch, progress: Tensor) -> Loss:
        return loss(batch, progress)


class TrainStep:
    def __init__(
        self,
        config: StepConfig,
        machine: Machine,
        accelerator: Accelerator,
        network: Network,
        ends_in_classifier: bool,
        method: Method,
        seed: int,
        ctaugment: CTAugment | None = None,
    ) -> None:
        self.config, self.machine, self.accelerator, self.seed = config, machine, accelerator, seed
        self.method = method.to(machine.device)
        self.ctaugment = ctaugment and ctaugment.to(machine.device)
        self.ema = cast(Network, frozen_copy(network.to(machine.device)))
        self.network = self._prepared(network)
        student = Student(self.network, machine.precision, ends_in_classifier)
        self.teacher = Teacher(self.ema, machine.precision, ends_in_classifier, frozen_copy(trained_parts(method)))
        self.meter = Meter(method.task.classes, machine.device)
        self.learner = Learner(student, method)
        optimizer = make_optimizer(config, self.network, method, machine.precision)
        self.model, self.optimizer = accelerator.prepare(self.learner, optimizer)

        # The schedule lives in device memory, which a replayed graph reads anew.
        self.schedule = torch.zeros(2 + len(self.optimizer.param_groups), device=machine.device)
        self.progress, self.ema_share, *rates = self.schedule
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate

        self.plain_path = self._plain_path()
        self.compiles, self.replays = machine.compile, machine.cuda_graph and world_size() == 1
        self.path = Path(*map(compiled, self.plain_path)) if self.compiles else self.plain_path
        self._update: Callable[[Batch, Tensor], None] = lambda batch, hidden: self.update(self.path, batch, hidden)
        if self.replays:
            self._update = Replayed(self._update)

    def _prepared(self, network: Network) -> Network:
        if self.config.sync_batchnorm and world_size() > 1:
            if self.machine.device.type != "cuda" or not self.method.allows_sync_batchnorm:
                raise UserError("sync_batchnorm needs GPUs, and a method that allows it. Set sync_batchnorm=false.")
            from timm.layers import convert_sync_batchnorm

            network = convert_sync_batchnorm(network)
        if self.machine.device.type == "cpu" and self.machine.precision == "bf16":
            suit_to_cpu_bf16(network)
        return network

    def _plain_path(self) -> Path:
        method, student, teacher, meter = self.method, self.learner.student, self.teacher, self.meter
        ctaugment = self.ctaugment
        averages = [Average(self.ema, self.network), Average(teacher.heads, trained_parts(method))]

        def loss(batch: Batch, progress: Tensor) -> Loss:
            if ctaugment and batch.probe:
                ctaugment(*batch.probe, batch.labels, teacher, progress)
            return method(batch, student, teacher, progress)

        def measure(loss: Loss, hidden: Tensor) -> None:
            meter(loss, hidden)

        def average(share: Tensor) -> None:
            for one in averages:
                one(share)

        return Path(loss, measure, average)

    def stage(self, step: int) -> Stage:
        """The method's, with what CTAugment feeds back."""
        return self.method.stage(step)._replace(bin_weights=self.ctaugment.weights_for if self.ctaugment else None)

    def __call__(self, step: int, batch: Batch, hidden: Tensor, *, plain: bool = False) -> None:
        """`plain` runs this one step without compiling or replaying."""
        # Dropout and the methods' own noise are a function of the step too, so no generator has state to save.
        seed_generators(hash((self.seed, step, rank())) % 2**63, self.machine.device)
        steps = self.method.task.steps
        rate = learning_rate(self.config, step, steps)
        rates = [rate * group.get("lr_scale", 1) for group in self.optimizer.param_groups]
        values = [step / steps, 1 - ema_decay(self.config, step), *rates]
        self.schedule.copy_(torch.tensor(values, pin_memory=self.schedule.is_cuda), non_blocking=self.schedule.is_cuda)
        if plain or not (self.compiles or self.replays):
            self.update(self.plain_path, batch, hidden)
        else:
            self._update(batch, hidden)

    @torch.enable_grad()
    def update(self, path: Path, batch: Batch, hidden: Tensor) -> None:
        parts = self.config.accumulate
        self.optimizer.zero_grad()
        for part in range(parts):
            rows, truth = tree_map(lambda tensor, part=part: tensor.tensor_split(parts)[part], (batch, hidden))
            with self.accelerator.no_sync(self.model) if part < parts - 1 else nullcontext():
                loss = self.model(path.loss, rows, self.progress)
                self.accelerator.backward(loss.total / parts)
            with torch.no_grad():
                path.measure(tree_map_only(Tensor, Tensor.detach, loss), truth)
        if self.config.clip_norm:
            self.accelerator.clip_grad_norm_(self.learner.parameters(), self.config.clip_norm)
        self.optimizer.step()
        path.average(self.ema_share)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Steps taken within the block are undone."""
        before = on_host(self.state())
        try:
            yield
        finally:
            self.load(before)

    def count_flops(self, step: int, batch: Batch, hidden: Tensor) -> int:
        """Of this step's matrix products and convolutions on this rank, the optimizer's included. Changes nothing."""
        with self.rehearsal(), FlopCounterMode(display=False) as counter:
            self(step, batch, hidden, plain=True)
        return counter.get_total_flops()

    def averaged_network(self) -> Network:
        """A copy of the EMA model to score, with rank 0's BatchNorm statistics on every rank."""
        network = copy.deepcopy(self.ema).eval()
        for buffer in network.buffers() if world_size() > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        self.method.finish(network, self.teacher.heads)
        return network

    def outlier_scores(self, network: Network, images: Tensor) -> Tensor:
        """By the method, with what `averaged_network` gave."""
        output = Student(network, ends_in_classifier=self.teacher.ends_in_classifier)(images)
        return self.method.outlier_scores(output, self.teacher.heads)

    def state(self) -> dict[str, Tensor]:
        """Everything that a resumed run needs, as this rank has it."""
        state = self._modules().state_dict() | {f"meter.{name}": sums for name, sums in self.meter.state().items()}
        for name, parameter in self.learner.named_parameters():
            for slot, value in self.optimizer.state.get(parameter, {}).items():
                state[f"optimizer.{name}:{slot}"] = value
        if self.accelerator.scaler:
            state["scaler"] = torch.tensor(self.accelerator.scaler.get_scale())
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        """In place, so that a captured graph stays valid."""
        for name, module in self._modules().items():
            stored = _under(f"{name}.", state)
            module.load_state_dict({key: stored[key] for key in module.state_dict() if key in stored})
        self.meter.load(_under("meter.", state))
        for name, parameter in self.learner.named_parameters():
            slots, stored = self.optimizer.state[parameter], _under(f"optimizer.{name}:", state)
            for slot in slots.keys() - stored.keys():
                slots[slot].zero_()  # as before the first step
            for slot, value in stored.items():
                if slot not in slots:
                    # Fused kernels assume that state is laid out like its parameter.
                    like = parameter if value.shape == parameter.shape else value
                    slots[slot] = torch.empty_like(like, device=self.machine.device)
                slots[slot].copy_(value)
        if (scaler := self.accelerator.scaler) and "scaler" in state:
            scaler.load_state_dict(scaler.state_dict() | {"scale": state["scaler"].item()})

    def _modules(self) -> nn.ModuleDict:
        modules = {"network": self.network, "ema": self.ema, "method": self.method, "ema_heads": self.teacher.heads}
        return nn.ModuleDict(modules | ({"ctaugment": self.ctaugment} if self.ctaugment else {}))


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
