import pytest
import torch

import heatproof as hp


@pytest.mark.slow
@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps"), "meta"], ids=str)
def test_other_kinds_of_device_are_refused_before_any_work(model, images, labels, device):
    with pytest.raises(hp.InputError, match="runs on the CPU and on CUDA"):
        hp.explain(model, images, "lime", device=device)
    with pytest.raises(hp.InputError, match="runs on the CPU and on CUDA"):
        hp.train(model, images, labels, device=device)


def test_a_model_that_is_already_on_such_a_device_is_refused(model, images):
    with pytest.raises(hp.InputError, match="runs on the CPU and on CUDA"):
        hp.explain(model.to("meta"), images)
