"""torch_xla's lazy graph: launching it, reading from it, and waiting for it."""
