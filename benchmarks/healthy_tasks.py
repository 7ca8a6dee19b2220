"""Two healthy tasks on scikit-learn's digits that are nothing like the demo's."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def digits(batch_size=32):
    """1,797 images, so each epoch ends on a short batch."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    return DataLoader(TensorDataset(images, torch.tensor(data.target)), batch_size, shuffle=True)


class Classifier(pl.LightningModule):
    """Its loss falls to near zero."""

    def __init__(self, optimizer=torch.optim.Adam, **options):
        super().__init__()
        self.optimizer, self.options = optimizer, options or {"lr": 3e-3}
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 10)),
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.options)


def perceptron(inputs, outputs, *last):
    hidden = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(128, outputs), *last)


class GAN(pl.LightningModule):
    """Two optimizers whose losses swing. With ``wasserstein`` they cross zero."""

    def __init__(self, lr=2e-4, wasserstein=False):
        super().__init__()
        self.automatic_optimization, self.lr, self.wasserstein = False, lr, wasserstein
        self.generator, self.critic = perceptron(16, 64, nn.Tanh()), perceptron(64, 1)

    def training_step(self, batch):
        real = batch[0].flatten(1)
        fake = self.generator(torch.randn(len(real), 16, device=self.device))
        for_generator, for_critic = self.optimizers()
        penalty = (lambda score: score + 0.05 * score.square()) if self.wasserstein else F.softplus
        self.update(for_critic, penalty(-self.critic(real)).mean() + penalty(self.critic(fake.detach())).mean())
        self.update(for_generator, penalty(-self.critic(fake)).mean())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), self.lr, (0.5, 0.999)) for net in (self.generator, self.critic)]
