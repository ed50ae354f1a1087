"""What one stage tells another about the values of a microbatch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

Constant = bool | int | float | str | None


@dataclass(frozen=True)
class TensorSpec:
    """All that a stage must know to receive a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        """Describes `tensor`. A lazy tensor is neither compiled nor computed."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device.type, tensor.requires_grad)


@dataclass(frozen=True)
class Metadata:
    """Announces what stage `source` passes to stage `target` for one microbatch.

    These are activations if `source` is the earlier stage, and gradients otherwise. Constants
    travel in `values` itself. The remaining fields say where the sender is in its schedule.
    """

    source: int
    target: int
    values: tuple[TensorSpec | Constant, ...]
    step: int = 0
    microbatch: int = 0
    microbatches: int = 1
    training: bool = True

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON types."""
        values = [
            {**vars(value), "dtype": _dtype_name(value.dtype)}
            if isinstance(value, TensorSpec)
            else value
            for value in self.values
        ]
        return {**vars(self), "values": values}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Metadata:
        """The inverse of `to_json`."""
        values = tuple(
            TensorSpec(
                tuple(value["shape"]),
                getattr(torch, value["dtype"]),
                value["device_type"],
                value["requires_grad"],
            )
            if isinstance(value, dict)
            else value
            for value in fields["values"]
        )
        return cls(**{**fields, "values": values})


def describe(values: Iterable[Any]) -> str:
    """Formats values for an error, as in ``(float32[2, 8], None)``."""
    parts = (
        f"{_dtype_name(value.dtype)}{list(value.shape)}"
        if isinstance(value, torch.Tensor | TensorSpec)
        else repr(value)
        for value in values
    )
    return f"({', '.join(parts)})"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
