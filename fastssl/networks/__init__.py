"""Architectures, which importing this registers with timm, and the wrappers through which methods call them."""

from fastssl.networks import convnets, sprint
from fastssl.networks.interface import Network
from fastssl.networks.student import Student, Teacher

__all__ = ["Network", "Student", "Teacher", "convnets", "sprint"]
