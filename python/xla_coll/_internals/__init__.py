"""Every use of a private name of torch or torch_xla, and every hook into them.

docs/architecture.md lists the hooks. None changes what a Gloo or NCCL group does.
"""


def install_hooks() -> None:
    from . import (
        c10d,
        clipping,
        device_mesh,
        device_module,
        dtensor,
        dynamo,
        effects,
        fully_shard,
        functional_collectives,
        graph,
        openxla,
        xla_backend,
        xla_model,
    )

    c10d.install()
    graph.install()
    functional_collectives.install()
    effects.install()
    dynamo.install()
    openxla.install()
    clipping.install()
    device_mesh.install()
    device_module.install()
    dtensor.install()
    fully_shard.install()
    xla_backend.install()
    xla_model.install()
