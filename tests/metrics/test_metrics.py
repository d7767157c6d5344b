import numpy as np
import pytest
import torch
from scipy import stats
from skimage.metrics import structural_similarity

from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.intervals import student, wilson
from heatproof.metrics.maps import Spread, centre_shift, mse, pcc, ssim, top_k_overlap


def test_pcc_and_ssim_equal_scipys_and_scikit_images():
    a = torch.rand(1, 32, 24)
    b = (a + torch.rand_like(a)) / 2
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    assert ssim(a, b).item() == pytest.approx(structural_similarity(a[0].numpy(), b[0].numpy(), **options), abs=1e-4)
    assert pcc(a, b).item() == pytest.approx(stats.pearsonr(a.flatten(), b.flatten())[0], abs=1e-5)


def test_overlap_and_centre_of_a_moved_stripe():
    a, b = torch.zeros(2, 1, 10, 20)
    a[..., 0:2], b[..., 1:3] = 1, 1
    assert top_k_overlap(a, b).item() == 0.5
    assert centre_shift(a, b).item() == pytest.approx(0.05, abs=1e-6)


def test_spread_is_the_mse_to_the_mean_map():
    maps, spread = torch.rand(9, 4, 4), Spread()
    for part in maps.split(4):
        spread.add(part)
    assert spread.value == pytest.approx(mse(maps, maps.mean(0)).mean().item())


def test_intervals_equal_scipys():
    assert wilson(0.1, 50) == pytest.approx(list(stats.binomtest(5, 50).proportion_ci(method="wilson")))
    values = np.array([0.1, 0.5, 0.2])
    assert student(values) == pytest.approx(list(stats.ttest_1samp(values, 0).confidence_interval()))


def test_faithfulness_prefers_the_map_that_shows_what_the_model_uses():
    def model(x):
        return torch.stack([20 * x[:, 0, 0].mean(1), torch.full((len(x),), 10.0)], dim=1)

    images = torch.zeros(1, 1, 10, 10)
    images[..., 0, :] = 1
    classes = torch.tensor([0])
    assert deletion_faithfulness(model, images, images[:, 0], classes) > 0.99
    assert deletion_faithfulness(model, images, 1 - images[:, 0], classes) < -0.99
