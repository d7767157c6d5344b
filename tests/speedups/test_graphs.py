"""CUDA graphs, with a stand-in that records and replays operators on the CPU."""

import itertools
import random
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from helpers import tiny_cnn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heatproof.speedups import graphs
from heatproof.speedups.graphs import RecordedPass, own_stream
from heatproof.training.fit import fit
from heatproof.training.schedule import Schedule


class Graph(TorchDispatchMode):
    """As on a GPU, recording changes no tensor, and a replay runs no Python and writes to the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.inputs, self.known, self.replays = [], [], set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            if tensor.untyped_storage().data_ptr() not in self.known:
                self.inputs.append((tensor.data, tensor.clone()))
        result = operator(*args, **(kwargs or {}))
        outputs = list(filter(torch.is_tensor, tree_leaves(result)))
        if not operator.is_view:
            self.known |= {tensor.untyped_storage().data_ptr() for tensor in outputs}
        if not operator.is_view and operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, [tensor.data for tensor in outputs]))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, outputs in self.calls:
            for output, new in zip(outputs, filter(torch.is_tensor, tree_leaves(operator(*args, **kwargs)))):
                output.copy_(new)


@pytest.fixture
def recorded(monkeypatch):
    made = []

    @contextmanager
    def capture(graph, stream=None, capture_error_mode="global"):
        assert stream == "current" and capture_error_mode == "thread_local"
        made.append(graph)
        with graph:
            yield
        for tensor, before in reversed(graph.inputs):
            tensor.copy_(before)

    monkeypatch.setattr(graphs, "can_record", lambda device: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "current")
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    return made


class SteadySchedule(Schedule):
    """On the CPU the rate is a Python number, which a recording would freeze."""

    def scheduler(self, optimiser, *_):
        return torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1)


def trained(factor, repeatable):
    torch.manual_seed(0)
    net, data = tiny_cnn().train(), torch.rand(16, 1, 6, 6)

    def losses(rows, _):
        return {"size": (net(data[rows]) - 1).square().mean() * factor()}

    fit(net, 16, losses, SteadySchedule(1, 0.05, batch_size=2, optimiser="sgd"), repeatable=repeatable)
    return net.state_dict()


def test_a_checked_replay_trains_as_plain_steps_do(recorded):
    torch.testing.assert_close(trained(lambda: 1, True), trained(lambda: 1, False))
    assert [graph.replays for graph in recorded] == [7]


def test_a_step_whose_replay_is_stale_runs_plainly(recorded):
    trained(itertools.count(1).__next__, True)
    assert [graph.replays for graph in recorded] == [1]


def test_a_step_that_draws_on_the_cpu_is_not_recorded(recorded):
    torch.testing.assert_close(trained(random.random, True), trained(random.random, False))
    assert not recorded


@pytest.mark.parametrize("stale", [False, True])
def test_a_pass_has_the_networks_values_and_gradient_even_if_replays_do_nothing(recorded, monkeypatch, stale):
    if stale:
        monkeypatch.setattr(Graph, "replay", lambda graph: None)
    net = tiny_cnn(activation=torch.nn.Tanh).requires_grad_(False)
    replayed = RecordedPass(net)
    for count in (3, 4):
        images = torch.rand(count, 1, 96, 96, requires_grad=True)
        found, expected = (
            (output := each(images), torch.autograd.grad(output.sin().sum(), images)[0]) for each in (replayed, net)
        )
        torch.testing.assert_close(found, expected, atol=1e-9, rtol=1e-4)
    assert [graph.replays for graph in recorded] == [0 if stale else 3] * 2


def test_work_on_a_second_gpu_gets_that_device_and_a_stream_of_it(monkeypatch):
    cuda, second = MagicMock(), torch.device("cuda:1")
    monkeypatch.setattr(torch, "cuda", cuda)
    with own_stream(second):
        cuda.device.assert_called_once_with(second)
        cuda.Stream.assert_called_once_with(second)
        cuda.stream.assert_called_once_with(cuda.Stream.return_value)
        cuda.current_stream(second).synchronize.assert_called_once()
    cuda.Stream.return_value.synchronize.assert_called_once()
