"""Every use of a private name of torch or torch_xla, and every hook into them.

docs/architecture.md lists the hooks. None changes what a Gloo or NCCL group does.
"""


def install_hooks() -> None:
    from . import c10d, functional_collectives, graph

    c10d.install()
    graph.install()
    functional_collectives.install()
