import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_cnn
from torch import nn

import heatproof as hp
from heatproof.models.borrowing import in_mode


@pytest.mark.parametrize("count", [8, 700])
@pytest.mark.slow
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


@pytest.mark.slow
def test_the_lock_does_not_keep_a_classifier_from_compiling(model, images):
    expected = model(images)  # the first pass learns how to read the output
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(images), expected)


@pytest.mark.parametrize("training", [False, True])
def test_threads_on_different_models_do_not_wait_for_each_other(training):
    first, second, images = tiny_cnn().train(training), tiny_cnn().train(training), torch.rand(2, 1, 28, 28)
    alone, finished = hp.explain(second, images), []

    def explain_the_second():
        return hp.explain(hp.Classifier(second).clone(), images)

    with ThreadPoolExecutor(1) as pool:
        first[-1].register_forward_hook(lambda *_: finished.append(pool.submit(explain_the_second).result(60)))
        hp.explain(first, images)
    assert finished and all(torch.equal(maps, alone) for maps in finished)


def test_a_shared_part_stays_in_evaluation_mode_until_the_last_thread_leaves():
    trunk = tiny_cnn().train()
    entered, leave = threading.Event(), threading.Event()

    def borrow():
        with in_mode(nn.Sequential(trunk), False):
            entered.set()
            leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with in_mode(nn.Sequential(trunk, nn.Identity()), False):
            pool.submit(borrow)
            assert entered.wait(60)
        modes, twin = [part.training for part in trunk.modules()], hp.Classifier(trunk).clone()
        leave.set()
    assert not any(modes)
    assert all(part.training for part in (*trunk.modules(), *twin.module.modules()))


def test_evaluating_guards_batch_norm_from_code_that_calls_the_module_itself():
    model, images = hp.Classifier(tiny_cnn().train()), torch.rand(4, 1, 28, 28)
    before = copy.deepcopy(model.module.state_dict())
    with pytest.raises(KeyError), ThreadPoolExecutor(1) as pool, model.evaluating():
        assert torch.equal(model.module(images), model(images))
        pool.submit(model.layer_pass, images).result(60)
        model.module(images)
        raise KeyError
    torch.testing.assert_close(model.module.state_dict(), before)
    assert all(part.training for part in model.module.modules())
