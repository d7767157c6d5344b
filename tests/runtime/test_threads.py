import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_cnn

import heatproof as hp


@pytest.mark.parametrize("count", [8, 700])
def test_threads_that_share_a_module_get_its_maps_and_leave_it_as_it_was(count):
    module, jobs = tiny_cnn().train(), torch.rand(12, count, 1, 28, 28)
    before, alone = copy.deepcopy(module.state_dict()), [hp.explain(module, images) for images in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda images: hp.explain(module, images), jobs))
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(module.state_dict(), before)
    assert all(part.training and not part._forward_hooks for part in module.modules())


def test_a_thread_that_serves_predictions_does_not_disturb_a_map():
    module, (images, others) = tiny_cnn(), torch.rand(2, 4, 1, 28, 28)
    alone, served = hp.explain(module, images), []

    def serve_meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                served.append(pool.submit(torch.no_grad()(module), others).result())

    module[-1].register_forward_hook(serve_meanwhile)
    assert torch.equal(hp.explain(module, images), alone)
    assert served and not any(logits.requires_grad for logits in served)


def test_the_lock_does_not_keep_a_classifier_from_compiling(model, images):
    expected = model(images)  # the first pass learns how to read the output
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(images), expected)
