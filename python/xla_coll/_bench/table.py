"""Measurements as the text table of nccl-tests, with a line for each method."""

from xla_coll._bench.case import STORAGE
from xla_coll._bench.report import Measurement

METHODS = {
    "host": "a call of torch.ops.xla_coll on host tensors",
    "c10d": "the torch.distributed call on host tensors, with this backend",
    "graph": "the added time of one more collective inside a compiled graph",
    "step": "a whole lazy step: tracing, launch and execution",
    "gloo": "the torch.distributed call on host tensors, with Gloo",
    "gloo-packed": "one Gloo call for the whole list, with packing and unpacking",
}

_LINE = "{:>12} {:>11} {:>8} {:>7} {:>11} {:>11} {:>6} {:>7} {:>7} {:>6} {:>8}"


def preamble(machine: dict[str, object], methods: list[str]) -> str:
    legend = [f"# {name:>11}: {meaning}" for name, meaning in METHODS.items() if name in methods]
    return "\n".join(["# " + ", ".join(f"{k} {v}" for k, v in machine.items()), *legend])


def footer(measurements: list[Measurement]) -> str:
    checked = [m.wrong for m in measurements if m.wrong is not None]
    return f"#\n# Wrong elements: {sum(checked) if checked else 'not checked'}"


def header(first: Measurement) -> str:
    names = "size count type redop method time spread algbw busbw #wrong speedup".split()
    units = ["(B)", "(elements)", "", "", "", "(us)", "", "(GB/s)", "(GB/s)", "", "(gloo)"]
    title = f"#\n# {first.collective}, {first.ranks} ranks, {first.tensors} tensor(s) per call"
    return "\n".join([title, *("#" + _LINE.format(*words)[1:] for words in (names, units))])


def lines(same_case: list[Measurement]) -> str:
    gloo = min((m.seconds for m in same_case if m.method.startswith("gloo")), default=None)
    return "\n".join(
        _LINE.format(
            m.size,
            m.size // STORAGE[m.dtype].itemsize,
            m.dtype,
            m.op or "none",
            m.method,
            f"{m.seconds * 1e6:.2f}",
            f"{m.spread:.0%}",
            f"{m.algbw:.3f}",
            f"{m.busbw:.3f}",
            "N/A" if m.wrong is None else m.wrong,
            "N/A" if gloo is None else f"{gloo / m.seconds:.1f}x",
        )
        for m in same_case
    )
