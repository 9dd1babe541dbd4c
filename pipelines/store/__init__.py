"""Packed data: its format, writing it and opening it."""
