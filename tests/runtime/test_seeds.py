import numpy as np
import pytest
import torch
from helpers import tiny_cnn

import heatproof as hp
from heatproof.runtime.randomness import seeded


@pytest.mark.parametrize("one", [np.int64(1), np.uint8(1), torch.tensor(1)])
def test_a_seed_counts_by_its_value(one):
    assert seeded(np.str_("split"), one).initial_seed() == seeded("split", 1).initial_seed()
    assert seeded("split", one).initial_seed() != seeded("split", 2).initial_seed()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda net, x, y, seed: hp.explain(net, x, "smoothgrad", samples=2, seed=seed),
        lambda net, x, y, seed: hp.explain(net, x, "rise", samples=8, seed=seed),
        lambda net, x, y, seed: hp.attack(net, x, y, "eo-untargeted", steps=2, seed=seed).images,
        lambda net, x, y, seed: hp.train(net, x, y, epochs=1, seed=seed)(x),
    ],
    ids=["smoothgrad", "rise", "attack", "train"],
)
def test_a_numpy_seed_gives_the_result_of_the_same_int(call):
    given = tiny_cnn(), torch.rand(12, 1, 12, 12), torch.arange(12) % 3
    plain, numpys, other = (call(*given, seed) for seed in (1, np.int64(1), 2))
    assert torch.equal(plain, numpys) and not torch.equal(plain, other)
