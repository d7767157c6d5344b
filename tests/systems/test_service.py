from pathlib import Path

import pytest
import torch

from heatproof.errors import InputError
from heatproof.systems.answers import BARE_LABEL_PROBES, PROBES, Store
from heatproof.systems.service import BudgetSpent, Service


class Client:
    """Its instances all have one name, so only their answers tell them apart."""

    def __init__(self, power=1.0, noise=0.0, bare=False):
        self.power, self.noise, self.bare = power, noise, bare

    def __call__(self, images):
        seen = (images + self.noise * torch.rand_like(images))[:, 0] ** self.power
        scores = seen[:, 0].softmax(1)
        return scores.argmax(1) if self.bare else (scores, seen)


@pytest.fixture
def images():
    return torch.rand(40, 1, 5, 5)


@pytest.fixture
def store():
    return Store(Path("answers.sqlite"))


def asked(client, store, images, **options):
    service = Service(client, store, **options)
    return service(images), service.paid


def test_scores_become_logits_and_the_budget_is_never_passed(images):
    service = Service(Client(), budget=50, batch_size=16)
    found = service(images)
    assert torch.allclose(found.logits.softmax(1), Client()(images)[0])
    assert (found.maps.shape, found.maps.amax((1, 2)).unique().tolist()) == ((40, 5, 5), [1])
    with pytest.raises(BudgetSpent):
        service(images[:11])
    assert (service.spent, service.paid) == (40, 40)


def test_bare_labels_become_one_hot_logits_with_blank_maps(images):
    found = Service(Client(bare=True), classes=7)(images)
    assert torch.equal(found.logits, torch.eye(7)[Client(bare=True)(images)])
    assert not found.maps.any()


def test_nan_is_refused_and_not_stored(images, store):
    with pytest.raises(InputError, match="NaN"):
        Service(Client(torch.nan), store)(images)
    assert store.owners() == []


def test_a_changed_service_is_asked_anew_and_the_old_answers_stay(images, store):
    first, _ = asked(Client(), store, images)
    changed, paid = asked(Client(1.05), store, images)
    assert paid >= len(images)
    assert torch.allclose(changed.logits.softmax(1), Client(1.05)(images)[0])
    again, paid = asked(Client(), store, images)
    assert torch.equal(again.maps, first.maps)
    assert paid <= 2 * PROBES


def test_a_changed_service_that_starts_on_new_images_does_not_mix_with_the_old(images, store):
    asked(Client(), store, images[:20])
    changed = Service(Client(2), store)
    changed(images[20:])
    for client, service in ((Client(2), changed), (Client(), Service(Client(), store))):
        assert torch.allclose(service(images).logits.softmax(1), client(images)[0])


def test_a_noisy_service_is_recognised_and_another_is_not(images, store):
    first, _ = asked(Client(noise=0.03), store, images)
    again, paid = asked(Client(noise=0.03), store, images)
    assert (torch.equal(again.maps, first.maps), paid) == (True, 2 * PROBES)
    assert asked(Client(2, noise=0.03), store, images)[1] >= len(images)


def test_checking_stored_answers_stays_within_the_budget(images, store):
    asked(Client(noise=0.03), store, images)
    assert asked(Client(noise=0.03), store, images, budget=40)[1] <= 40


def test_one_image_asked_about_many_times_vouches_for_no_others(images, store):
    images[0] = 0
    asked(Client(), store, images)
    changed = Service(Client(2), store)
    for _ in range(PROBES):
        changed(images[:1])
    assert torch.allclose(changed(images).logits.softmax(1), Client(2)(images)[0])


def test_bare_labels_are_checked_on_more_images_even_one_call_at_a_time(images, store):
    asked(Client(bare=True), store, images)
    service = Service(Client(bare=True), store)
    for image in images.split(1):
        service(image)
    assert (service.paid, service.spent) == (BARE_LABEL_PROBES, 40)
    assert torch.equal(asked(Client(-1, bare=True), store, images)[0].predictions, Client(-1, bare=True)(images))
