"""Carries the caller's warning filters, such as pytest's ``-W error``, to the ranks."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

# As in `warnings.filters`, but with the names of the category and its module, since to unpickle a
# class would import whatever the caller has imported.
Filter = tuple[str, Any, tuple[str, str], Any, int]


def current() -> list[Filter]:
    return [
        (action, message, (category.__module__, category.__name__), module, line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]


@contextlib.contextmanager
def applied(filters: list[Filter]) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filters[:0] = [  # type: ignore[index]
            (action, message, category, module, line)
            for action, message, (home, name), module, line in filters
            if (category := getattr(sys.modules.get(home), name, None))
        ]
        yield
