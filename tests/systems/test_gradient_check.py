import pytest
import weak
from helpers import Wrapped

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS, get_explainer
from heatproof.systems.gradient_check import TOLERATED_ERROR, GradientCheck, is_differentiable
from heatproof.systems.module import ModuleSystem


def errors(model, images, explainer="gradcam"):
    system = ModuleSystem.build(model, get_explainer(explainer), images[:2])
    check = GradientCheck(model, system.explainer, system.surrogate, images, system.batch_size)
    return check.prediction_error(), check.map_error()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        weak.blurred_gradient,
        weak.half_of_the_gradient,
        weak.rough_gradient,
        weak.staircase,
        weak.saturated,
        weak.other_path_under_attack,
    ],
)
def test_a_wrong_partial_or_useless_gradient_fails(example, build):
    assert errors(hp.Classifier(build()), example[0][:16])[0] > TOLERATED_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, explainer in EXPLAINERS.items() if explainer.gradient])
def test_every_differentiable_explainer_passes(model, example, name):
    assert max(errors(model, example[0][:16], name)) < TOLERATED_ERROR


def test_rounding_with_a_straight_through_gradient_passes(example):
    rounded = hp.Classifier(Wrapped(lambda x: x + ((x * 255).round() / 255 - x).detach()))
    assert max(errors(rounded, example[0][:16])) < TOLERATED_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (weak.own_cam, True),
        (weak.squared_gradient, True),
        (weak.detached_activations, False),
        (weak.cam_with_a_borrowed_gradient, False),
        (weak.captums_input_x_gradient, False),
    ],
)
def test_a_users_explainer_is_differentiable_only_if_its_gradient_is_right(model, images, function, expected, frozen):
    assert is_differentiable(get_explainer(function), model.requires_grad_(not frozen), images[:2]) == expected
