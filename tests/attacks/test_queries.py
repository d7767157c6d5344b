"""Attacks on a function that only answers, and the fallbacks for masked gradients."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import weak
from helpers import Wrapped, failed_checks, results, without_run

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse

pytestmark = pytest.mark.slow


class Counting:
    def __init__(self, scores=True, fails_after=None):
        self.model, self.scores, self.fails_after, self.asked = hp.load(), scores, fails_after, 0

    def __call__(self, images):
        if self.fails_after is not None and self.asked > self.fails_after:
            raise KeyboardInterrupt
        self.asked += len(images)
        found = EXPLAINERS["gradcam"](self.model, images)
        return found.logits.softmax(1) if self.scores else found.logits.argmax(1), found.maps


@pytest.mark.parametrize("scores", [True, False])
@pytest.mark.parametrize("goal", GOALS)
def test_every_goal_gains_by_queries_within_the_budget(model, images, goal, scores):
    service, images = Counting(scores), images[:4]
    found = hp.attack(service, images, goal=goal, queries=100, eps=0.2)
    assert service.asked <= 4 * 100
    assert (found.images - images).abs().max() <= 0.2 + 1e-6
    assert torch.equal(found.predictions, model(found.images).argmax(1))
    assert torch.allclose(found.maps, hp.explain(model, found.images), atol=1e-4)
    assert found.prediction_as_wanted.sum() >= (4 if GOALS[goal].prediction != "change" else 2)
    assert mse(found.maps, found.clean_maps).max() > 0


def test_a_service_is_never_called_robust(images, labels):
    found = hp.audit(Counting(), images, labels, queries=20, eps=1 / 255).to_dict()
    assert found["verdict"]["level"] == "inconclusive"
    assert "attacker who has the weights" in found["verdict"]["tried"]
    assert found["run"]["queries"] <= 20 * 6 * 8


def test_an_interrupted_audit_keeps_what_it_paid_for(images):
    options = {"goals": "pp-targeted", "queries": 60}
    whole, resumed = Counting(), Counting(fails_after=200)
    expected = hp.audit(whole, images, workdir="whole", **options).to_dict()
    with pytest.raises(KeyboardInterrupt):
        hp.audit(resumed, images, workdir="kept", **options)
    resumed.fails_after = None
    assert without_run(hp.audit(resumed, images, workdir="kept", **options).to_dict()) == without_run(expected)
    assert resumed.asked <= whole.asked + 16


class Served(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.net, self.mean, self.std = model.module, float(model.mean), float(model.std)

    def forward(self, images):
        features = self.net.features((images - self.mean) / self.std)
        logits = self.net.linear(features.mean((2, 3)))
        return logits, (features * self.net.linear.weight[logits.argmax(1), :, None, None]).sum(1).relu()


CLIENT = """
import io, urllib.request
import numpy as np

def ask(images):
    body = io.BytesIO()
    np.save(body, images.numpy())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
    reply = np.load(io.BytesIO(opener.open("http://127.0.0.1:{port}", body.getvalue(), timeout=60).read()))
    return reply["logits"], reply["maps"]
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_model_behind_a_flaky_http_service(cli, model, images):
    import onnxruntime

    batch = {"images": {0: "n"}}
    torch.onnx.export(
        Served(model).eval(), (images,), "m.onnx", input_names=["images"], dynamic_axes=batch, dynamo=False
    )
    session, sizes = onnxruntime.InferenceSession("m.onnx"), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = np.load(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))))
            sizes.append(len(asked))
            if len(sizes) % 23 == 0:
                return self.send_error(503)
            reply = io.BytesIO()
            np.savez(reply, **dict(zip(("logits", "maps"), session.run(None, {"images": asked}))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply.getvalue())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("client.py").write_text(CLIENT.format(port=server.server_port))
        attack = "--goals", "pp-untargeted,pp-targeted", "--eps", "24/255", "--queries", 120
        status, printed = cli(
            "audit", "--service", "client.py:ask", "--data", "example", "--limit", 6, *attack, "--out", "a"
        )
        server.shutdown()
    found = results("a")
    assert (status, found["verdict"]["level"]) == (0, "forgeable")
    assert "0% at most 1,440 queries" in printed
    assert sum(sizes) == found["run"]["new_queries"] <= found["run"]["queries"] <= 1440
    assert found["run"]["failed_calls"] == len(sizes) // 23 > 0
    assert 'id="queries"' in Path("a/report.html").read_text()


@pytest.fixture(scope="module")
def plain_figures(example):
    return hp.audit(Wrapped(), example[0][:12], example[1][:12], ["po", "pp-untargeted"], steps=24).results.worst_case


@pytest.mark.parametrize(
    "build",
    [
        weak.blurred_gradient,
        lambda: Wrapped(lambda x: (x * 255).round() / 255),
        lambda: Wrapped(lambda x: x + 0.01 * torch.randn_like(x)),
    ],
    ids=["blurred", "rounded", "noisy"],
)
def test_masked_gradients_and_noise_do_not_protect_a_model(example, plain_figures, build):
    found = hp.audit(build(), example[0][:12], example[1][:12], ["po", "pp-untargeted"], steps=24, queries=20).to_dict()
    assert failed_checks(found).keys() & {"gradients", "determinism"}
    for figure in ("robust_accuracy", "moved_rate"):
        assert found["worst_case"][figure] == pytest.approx(plain_figures[figure], abs=0.15)


def test_queries_take_over_where_no_gradient_gets_through(example):
    class Opaque(Wrapped):
        def forward(self, x):
            return super().forward(x).detach()

    found = hp.attack(Opaque(), example[0][:6], goal="po", eps=24 / 255, explainer="gradient", steps=2, queries=150)
    assert found.success.sum() >= 4
