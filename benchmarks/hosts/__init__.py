"""Collectives between hosts, beside MPI and flat Gloo: `python -m benchmarks.hosts`."""
