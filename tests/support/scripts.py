"""Runs one training script on PyTorch's module and on ours."""

import torch
from torch import nn

import ssdcache.torch
from tests.support.twins import DIM, HEIGHT, batches, table

DATA = list(batches(24))


def build(package, **options):
    bag = package.EmbeddingBag.from_pretrained(0.3 * table(), False, mode="sum", **options)
    torch.manual_seed(0)
    return nn.ModuleList([bag, nn.Linear(DIM, 1)])


def loss(model, batch):
    return (model[1](model[0](*batch)) - 1).square().mean()


def train(model, optimizer, data=DATA, before_step=lambda: None):
    for batch in data:
        optimizer.zero_grad()
        loss(model, batch).backward()
        before_step()
        optimizer.step()


def rows(model):
    return model[0](torch.arange(HEIGHT)[:, None]).detach()


def assert_same_result(script, ours=None, atol=1e-5, **options):
    """`script` takes a model, and may return another."""
    results = []
    for package, own in ((nn, {}), (ssdcache.torch, {"cache_rows": 32} | (ours or {}))):
        model = build(package, **options, **own)
        model = script(model) or model
        results.append((rows(model), model[1].weight))
    torch.testing.assert_close(*results, rtol=1e-4, atol=atol)
    return results[1][0]
