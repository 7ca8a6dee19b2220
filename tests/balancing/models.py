"""A tiny autoencoder with a critic, and the same training as a plain float64 loop."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_gradkit as gk

LR = 0.05
LAYERS = {
    "linear": lambda: nn.Linear(8, 4),
    "conv": lambda: nn.Conv1d(8, 4, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose1d(8, 4, 3, padding=1),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
}


class Decoder(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        linear = layer in ("linear", "parametrized")
        self.hidden = nn.Linear(4, 8) if linear else nn.Conv1d(4, 8, 1)
        self.out = LAYERS[layer]()
        self.activation = activation

    def forward(self, z):
        y = self.out(self.hidden(z).tanh())
        return y.tanh() if self.activation else y


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.score = nn.Linear(4, 6), nn.Linear(6, 1)

    def forward(self, y):
        return self.score(self.hidden(y).tanh()).square()


class Net(pl.LightningModule):
    def __init__(self, layer="linear", activation=True, twice=False, recompute=False, frozen=False, start=0):
        super().__init__()
        torch.manual_seed(1)
        self.encoder, self.decoder, self.critic = nn.Linear(4, 4), Decoder(layer, activation), Critic()
        self.critic.requires_grad_(not frozen)
        self.twice, self.recompute, self.start = twice, recompute, start
        self.weights = []

    def run(self, part, x):
        return checkpoint(part, x, use_reentrant=False) if self.recompute else part(x)

    def forward(self, x):
        y = self.run(self.decoder, self.encoder(x))
        return self.run(self.decoder, y) if self.twice else y

    def losses(self, x):
        y = self(x)
        return (y - x).square(), self.run(self.critic, y)

    def get_last_layer(self):
        return self.decoder.out

    def generator_parameters(self):
        return [*self.encoder.parameters(), *self.decoder.parameters()]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


class Autoencoder(gk.AdaptiveLossMixin, Net):
    def training_step(self, batch, batch_idx):
        rec, gan = self.losses(batch)
        if batch_idx < self.start:
            return rec.mean() + 0 * gan.mean()
        self.weights.append(self.adaptive_weight(rec, gan))
        return rec.mean() + self.weights[-1] * gan.mean()


class Balanced(gk.AdaptiveLossMixin, Net):
    def __init__(self, rule=None, **options):
        super().__init__(**options)
        self.rule = rule or gk.NormRatio()

    def configure_loss_balancer(self):
        return self.rule

    def training_step(self, batch, batch_idx):
        rec, gan = self.losses(batch)
        return self.balance_losses({"rec": rec, "gan": gan})


class Gan(gk.AdaptiveLossMixin, Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        generator, critic = self.optimizers()
        rec, gan = self.losses(batch)
        self.weights.append(self.adaptive_weight(rec, gan))
        generator.zero_grad()
        self.manual_backward(rec.mean() + self.weights[-1] * gan.mean())
        generator.step()
        critic.zero_grad()
        self.manual_backward((self.critic(batch) - 1).square().mean())
        critic.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.generator_parameters(), LR), torch.optim.SGD(self.critic.parameters(), LR)


def batches(count=4):
    return list(torch.randn(count, 8, 4, 4, generator=torch.Generator().manual_seed(2)))


def loader(data=None, rank=0, ranks=1):
    return DataLoader([x.chunk(ranks)[rank] for x in (batches() if data is None else data)], batch_size=None)


def usual_weight(reference, other, weight):
    first, second = (torch.autograd.grad(x.mean(), weight, retain_graph=True)[0] for x in (reference, other))
    return (first.norm() / (second.norm() + 1e-5)).clamp(max=1e4)


def plain_loop(data=None, accumulate=1, manual=False, **options):
    """The weights and the trained parameters of one process on the whole batch."""
    net = Net(**options).double()
    optimizer = torch.optim.SGD(net.generator_parameters() if manual else net.parameters(), LR)
    critic, weights = torch.optim.SGD(net.critic.parameters(), LR), []
    for index, x in enumerate(batches() if data is None else data):
        with nn.utils.parametrize.cached():
            rec, gan = net.losses(x.double())
            if index >= net.start:
                weights.append(usual_weight(rec, gan, net.decoder.out.weight).item())
        ((rec.mean() + (weights or [0])[-1] * gan.mean()) / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            net.zero_grad()
        if manual:
            (net.critic(x.double()) - 1).square().mean().backward()
            critic.step()
    return weights, net.state_dict()


def assert_same_run(weights, state, expected, tolerance=1e-5):
    torch.testing.assert_close([float(w) for w in weights], expected[0], rtol=tolerance, atol=0)
    torch.testing.assert_close(dict(state), dict(expected[1]), rtol=0, atol=tolerance, check_dtype=False)
