"""A small regression task, and the same training as a plain float64 loop."""

import copy
import math

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.versions import whole


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def make_net():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def make_batches(count=6, weights=None, size=8):
    """(x, y, weight) triples. ``weights`` gives some batches a factor on their loss."""
    generator = torch.Generator().manual_seed(2)
    inputs = torch.randn(count, size, 6, generator=generator)
    noise = 0.3 * torch.randn(count, size, 3, generator=generator)
    targets = 2 * inputs[..., :3] - inputs[..., 3:] + noise
    return [(inputs[i], targets[i], torch.tensor((weights or {}).get(i, 1.0))) for i in range(count)]


def as_loader(batches):
    return DataLoader(batches, batch_size=None)


def batch_loss(net, batch):
    x, y, weight = batch
    prediction = net(x)
    return (prediction.to(torch.promote_types(prediction.dtype, torch.float32)) - y).square().mean() * weight


class Regression(pl.LightningModule):
    def __init__(self, net=None, optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = net or make_net(), optimizer

    def training_step(self, batch, batch_idx):
        return batch_loss(self.net, batch)

    def validation_step(self, batch, batch_idx):
        return batch_loss(self.net, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Manual(Regression):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.zero_grad()
            loss = batch_loss(self.net, batch)
            self.manual_backward(loss)
            optimizer.step()
        return loss.detach()


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.net[:2], self.net[2:])]


def flat_weights(module):
    return torch.cat([whole(p).detach().flatten().cpu().double() for p in module.parameters()])


def true_norm(tensors, p=2.0):
    entries = torch.cat([tensor.cpu().to_dense().flatten().to(torch.complex128).abs() for tensor in tensors])
    return entries.max().item() if p == math.inf else entries.pow(p).sum().item() ** (1 / p)


def clip_to(limit, p=2.0):
    def clip(parameters):
        norm = true_norm([parameter.grad for parameter in parameters], p)
        for parameter in parameters:
            parameter.grad *= min(1.0, limit / (norm + 1e-6))

    return clip


def reference_run(batches, clip, *, net=None, optimizer=sgd, accumulate=1, p=2.0):
    """Train in float64 on one process, leaving out non-finite steps. Returns the net and the norms."""
    net = copy.deepcopy(net or make_net()).double()
    optimizer, norms = optimizer(net.parameters()), []
    for start in range(0, len(batches), accumulate):
        optimizer.zero_grad()
        for batch in batches[start : start + accumulate]:
            (batch_loss(net, [part.double() for part in batch]) / accumulate).backward()
        parameters = [parameter for parameter in net.parameters() if parameter.grad is not None]
        norm = true_norm([parameter.grad for parameter in parameters], p)
        if math.isfinite(norm):
            norms.append(norm)
            with torch.no_grad():
                clip(parameters)
            optimizer.step()
    return net, norms


def with_batch_norm():
    net = make_net()
    net[1] = nn.BatchNorm1d(8)
    return net


class GivenNorms(pl.LightningModule):
    """Each batch is the gradient. ``applied`` lists what reached the optimizer."""

    def __init__(self):
        super().__init__()
        self.weight, self.applied = nn.Parameter(torch.zeros((), dtype=torch.float64)), []

    def training_step(self, batch):
        return (self.weight - self.weight.detach()) * batch + 1

    def on_before_optimizer_step(self, optimizer):
        self.applied.append(None if self.weight.grad is None else self.weight.grad.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)
