"""The methods by name, and what a method of your own needs."""

from fastssl.batch import Batch, Loss, Stage, Views
from fastssl.methods.adamatch import AdaMatch
from fastssl.methods.base import Method, Supervised, Task
from fastssl.methods.consistency import VAT, MeanTeacher, PiModel
from fastssl.methods.gates import Gate
from fastssl.methods.information import IIC, TMI
from fastssl.methods.iomatch import IOMatch
from fastssl.methods.mixing import MixMatch, ReMixMatch
from fastssl.methods.simmatch import SimMatch
from fastssl.methods.simpro import SimPro
from fastssl.methods.sprint import SprintMatch
from fastssl.methods.thresholded import UDA, FixMatch, FlexMatch, FlexPL, FlexUDA, FreeMatch, PseudoLabel, SoftMatch
from fastssl.methods.usadtm import USADTM

__all__ = ["METHODS", "Batch", "Gate", "Loss", "Method", "Stage", "Task", "Views"]

METHODS: dict[str, type[Method]] = {
    "supervised": Supervised,
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "usadtm": USADTM,
    "uda": UDA,
    "flex-uda": FlexUDA,
    "pseudo-label": PseudoLabel,
    "flex-pl": FlexPL,
    "pi-model": PiModel,
    "mean-teacher": MeanTeacher,
    "vat": VAT,
    "mixmatch": MixMatch,
    "remixmatch": ReMixMatch,
    "freematch": FreeMatch,
    "softmatch": SoftMatch,
    "adamatch": AdaMatch,
    "simmatch": SimMatch,
    "simpro": SimPro,
    "iomatch": IOMatch,
    "sprintmatch": SprintMatch,
    "tmi": TMI,
    "iic": IIC,
}
