"""Stages that run the schedules of ``torch.distributed.pipelining`` on XLA devices."""

from xla_coll.pipelining._clip import clip_grad_norm_
from xla_coll.pipelining._coordinator import MetadataCoordinator, PipelineError
from xla_coll.pipelining._metadata import Metadata, TensorSpec
from xla_coll.pipelining._stage import PipelineStage
from xla_coll.pipelining._traced_stage import build_stage
from xla_coll.pipelining._tracing import pipeline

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
