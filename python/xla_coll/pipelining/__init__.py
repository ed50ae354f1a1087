"""Stages that run the schedules of ``torch.distributed.pipelining`` on XLA devices."""

from .. import _requirements

# The stages implement the private interface that torch 2.9's schedules call.
if not _requirements.HAS_XLA:
    raise ImportError(_requirements.WITHOUT_XLA)

from . import _schedules
from ._clip import clip_grad_norm_
from ._coordinator import MetadataCoordinator, PipelineError
from ._metadata import Metadata, TensorSpec
from ._stage import PipelineStage
from ._traced_stage import build_stage
from ._tracing import pipeline

__all__ = [
    "Metadata",
    "MetadataCoordinator",
    "PipelineError",
    "PipelineStage",
    "TensorSpec",
    "build_stage",
    "clip_grad_norm_",
    "pipeline",
]

_schedules.install()
