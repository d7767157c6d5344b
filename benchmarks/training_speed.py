"""Adversarial training beside plain loops, in seconds per 50,000 images."""

import torch
import torch.nn.functional as F
import torchattacks
from common import EPS, cifar10, plain, print_row, resnet20, timed
from plain_loop import logits_and_maps, paper_attack

from heatproof.hardening.harden import fine_tune

EPOCH, BATCH = 50_000, 128


def plain_epoch(model, images, labels, loss):
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def loop():
        for batch in zip(images.split(BATCH), labels.split(BATCH)):
            value = loss(*batch)
            optimiser.zero_grad()
            value.backward()
            optimiser.step()

    return timed(loop)[1] * EPOCH / len(images)


def plain_pgd_at(images, labels):
    model = plain(resnet20().to(images.device)).train()
    attack = torchattacks.PGD(model, EPS, 2 / 255, 7)
    return plain_epoch(model, images, labels, lambda x, y: F.cross_entropy(model(attack(x, y)), y))


def plain_x_trades(images, labels):
    model, original = resnet20().to(images.device), resnet20().to(images.device)

    def loss(x, y):
        attacked = paper_attack(model.eval(), x, y, "dual-untargeted", steps=200)
        with torch.no_grad():
            reference = logits_and_maps(original, x)[1]
        (logits, maps), (moved_logits, moved_maps) = (logits_and_maps(model.train(), each) for each in (x, attacked))
        boundary = F.kl_div(moved_logits.log_softmax(1), logits.softmax(1), reduction="batchmean")
        return (
            F.cross_entropy(logits, y) + boundary + 4 * F.mse_loss(maps, reference) + F.mse_loss(maps, moved_maps) / 2
        )

    return plain_epoch(model, images, labels, loss)


def heatproof_epoch(images, labels, defense, **options):
    trained = fine_tune(resnet20().to(images.device), images, labels, defense, eps=EPS, epochs=1, **options)
    spent = trained.record.results.run.time_spent
    return sum(spent.values()) * EPOCH / (len(images) - len(images) // 50)


def epochs(device):
    images, labels = (part.to(device) for part in cifar10((200 if device == "cuda" else 12) * BATCH, "train"))
    plain_pgd_at(images[:BATCH], labels[:BATCH])
    heatproof_epoch(images[:BATCH], labels[:BATCH], "x-trades")
    print_row("Epoch", "Plain, s", "heatproof, s", "Ratio")
    theirs, ours = (
        plain_pgd_at(images[: 20 * BATCH], labels[: 20 * BATCH]),
        heatproof_epoch(images, labels, "pgd-at", attack_steps=7, batch_size=BATCH),
    )
    print_row("PGD-7", theirs, ours, theirs / ours)
    theirs, ours = plain_x_trades(images[:BATCH], labels[:BATCH]), heatproof_epoch(images, labels, "x-trades")
    print_row("x-trades", theirs, ours, theirs / ours)
    for defense in ("pgd-at", "anchor"):
        print_row(f"default {defense}", "", heatproof_epoch(images, labels, defense), "")
