from collections import Counter

import upstream_suite

from xla_coll.testing import Workers


def test_the_backend_tests_that_pytorch_ships_pass(tmp_path):
    outcomes = Counter()
    with Workers(upstream_suite.SIZE, timeout=None) as ranks:
        for name in ranks.run(upstream_suite.names)[0]:
            for rank in range(ranks.size):
                ranks.start(upstream_suite.run, name, rank, tmp_path, ranks=[rank])
            (outcome,) = set(ranks.results())
            outcomes[outcome] += 1

    # The counts keep a test from turning into a skip unseen. docs/migrating.md quotes them.
    assert (outcomes.pop("passed"), outcomes.pop("passed with our wording")) == (119, 9)
    assert set(outcomes) == {"needs CUDA", "needs torchvision", "disabled by PyTorch"}
