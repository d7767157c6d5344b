import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from helpers import tiny_cnn
from torch import backends

import heatproof as hp
from heatproof.runtime.state import isolated, unfused_attention

NEW = [f"{owner}fp32_precision" for owner in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.")]
NEW += [f"mkldnn.{operator}.fp32_precision" for operator in ("matmul", "conv", "rnn")]
OLD = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
OTHERS = ["cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"]


def read(name):
    try:
        return attrgetter(name)(backends)
    except RuntimeError:
        return "unreadable"


def write(name, value):
    if name == "matmul":
        return torch.set_float32_matmul_precision(value)
    owner, _, switch = name.rpartition(".")
    setattr(attrgetter(owner)(backends) if owner else backends, switch, value)


def switches():
    return {name: read(name) for name in NEW + OLD + OTHERS}


def generators():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@pytest.fixture
def cuda_present(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    before = switches()
    yield
    write("matmul", "highest")
    for name in ["cudnn.allow_tf32", *OTHERS, *NEW]:
        write(name, before[name])


def overlap(first, second):
    """Each calls the function it is given midway. The first to start is the first to end."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def meet(arrived, awaited):
        arrived.set()
        assert awaited.wait(60)

    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(first, partial(meet, first_in, second_in))
        assert first_in.wait(60)
        late = pool.submit(second, partial(meet, second_in, first_out))
        early.result()
        first_out.set()
        return late.result()


def test_overlapping_explanations_leave_the_global_generators_as_they_were():
    def explain(module, images, midway):
        return hp.explain(module, images, lambda _, x, __: midway() or x[:, 0] + random.random() + np.random.rand())

    calls = [partial(explain, tiny_cnn(), torch.rand(1, 1, 8, 8)) for _ in range(2)]
    before = generators()
    overlap(*calls)
    assert generators() == before


def test_a_call_keeps_its_switches_when_an_earlier_one_ends(cuda_present):
    def call(midway):
        with isolated(), unfused_attention():
            midway()
            return read("cuda.matmul.fp32_precision"), backends.cuda.flash_sdp_enabled()

    write("matmul", "high")
    before = switches()
    assert overlap(call, call) == ("ieee", False)
    assert switches() == before and backends.cuda.flash_sdp_enabled()


def test_an_inner_call_does_not_change_the_draws_of_the_outer_one():
    with isolated(3):
        expected = random.random(), np.random.rand(), torch.rand(())
    with isolated(3):
        with pytest.raises(KeyError), isolated(4):
            raise KeyError
        assert (random.random(), np.random.rand(), torch.rand(())) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"matmul": "high"},
        {"matmul": "medium"},
        {"cuda.matmul.allow_tf32": True, "cudnn.benchmark": True},
        {"cudnn.allow_tf32": False},
        {"matmul": "high", "cudnn.conv.fp32_precision": "ieee"},
        {"mkldnn.conv.fp32_precision": "bf16"},
        *({name: value} for name in NEW[:5] for value in ("tf32", "ieee")),
    ],
    ids=str,
)
def test_work_is_in_true_float32_and_the_hosts_switches_come_back(cuda_present, settings):
    for name, value in settings.items():
        write(name, value)
    before = switches()
    with isolated():
        assert {read(name) for name in NEW} <= {"ieee", "none"}
        assert [read(name) for name in OLD + OTHERS] == [False, False, True, False, True]
        with backends.cudnn.flags(enabled=False):  # as a model with recurrent layers may do
            pass
    assert switches() == before
    assert "matmul" not in settings or torch.get_float32_matmul_precision() == settings["matmul"]


def test_a_switch_that_inherited_its_precision_still_does(cuda_present):
    write("fp32_precision", "tf32")
    with isolated():
        pass
    write("fp32_precision", "ieee")
    assert read("cuda.matmul.fp32_precision") == read("mkldnn.conv.fp32_precision") == "ieee"


def test_cudnn_is_not_forced_on(cuda_present):
    write("cudnn.enabled", False)
    with isolated():
        assert not backends.cudnn.enabled
