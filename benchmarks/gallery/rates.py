"""Cases for schedule, rate_too_high and not_learning."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from .base import CLASSES, FEATURES, GAN, WIDTH, Classifier, Manual, Regressor, bug, look_alike, perceptron


class Scheduled(Classifier):
    interval = "epoch"

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": self.interval}]


@bug("schedule")
class OneCycleByEpoch(Scheduled):
    def scheduler(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=100)


@bug("schedule")
class WarmupByEpoch(Scheduled):
    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 30))


@bug("schedule")
class CosineByStep(Scheduled):
    interval = "step"

    def scheduler(self, optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)


@bug("schedule")
class DecayByStep(Scheduled):
    interval = "step"

    def scheduler(self, optimizer):
        return lr_scheduler.StepLR(optimizer, 2, 0.1)


@bug("schedule")
class ScheduleEndsEarly(Scheduled):
    interval = "step"

    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / 25))


@bug("schedule")
class RateOfZero(Classifier):
    lr = 0.0


@bug("schedule")
class SchedulerNeverStepped(Manual):
    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.01, 100), "interval": "step"}]


@look_alike("schedule")
class SteppedWithEveryFourthBatch(Manual):
    options = {"max_epochs": 2}

    def configure_optimizers(self):
        optimizer = self.optimizer()
        return [optimizer], [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch) / 4)
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


@look_alike("schedule")
class OneCycleByStep(OneCycleByEpoch):
    interval = "step"


@look_alike("schedule")
class CosineByEpoch(CosineByStep):
    interval = "epoch"


@look_alike("schedule")
class WarmupOfTwoEpochs(Scheduled):
    def scheduler(self, optimizer):
        return lr_scheduler.LinearLR(optimizer, 0.01, total_iters=2)


@look_alike("schedule")
class FirstEpochAtZero(Scheduled):
    options = {"max_epochs": 4, "max_steps": 48}

    def training_data(self):
        return torch.utils.data.DataLoader([self.examples(32) for _ in range(40)], None)

    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1.0, epoch / 2))


@look_alike("schedule")
class StartOfALongRun(Scheduled):
    def scheduler(self, optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 300)


@look_alike("schedule")
class LinearDecayToZero(Scheduled):
    interval = "step"

    def scheduler(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, (100 - step) / 90))


@bug("rate_too_high")
class AdamAtThreeTenths(Classifier):
    lr = 0.3


@bug("rate_too_high")
class RegressionAtHalf(Regressor):
    lr = 0.5


@bug("rate_too_high")
class SGDDiverges(Regressor):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0, momentum=0.9)


@bug("rate_too_high")
class OneHiddenLayer(Classifier):
    lr = 0.5

    def __init__(self):
        super().__init__()
        self.body = perceptron(FEATURES, WIDTH, activation=nn.Tanh)


@look_alike("rate_too_high")
class BriskButHealthy(Classifier):
    lr = 2e-2


@look_alike("rate_too_high")
class TinyInitialWeights(Classifier):
    def __init__(self):
        super().__init__()
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.01)


@look_alike("rate_too_high")
class LargeTargets(Regressor):
    lr = 2e-2

    def loss(self, x, y):
        return super().loss(x, 100 * y + 300)


@bug("not_learning")
class LabelsShuffled(Classifier):
    options = {"max_epochs": 8}
    lr = 1e-3

    def loss(self, x, y):
        return super().loss(x, y[torch.randperm(len(y))])


@bug("not_learning")
class InputsWipedOut(Regressor):
    options = {"max_epochs": 8}

    def examples(self, count):
        x, y = super().examples(count)
        return (x / 255).long().float(), y - y.mean()


@bug("not_learning")
class RateTooLowToMatter(Classifier):
    lr = 1e-7


@look_alike("not_learning")
class SlowButSure(Classifier):
    options = {"max_epochs": 8}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 5e-3)


@look_alike("not_learning")
class FineTuningRate(Classifier):
    options = {"max_epochs": 8}
    lr = 1e-5


@look_alike("not_learning")
class AlreadyConverged(Classifier):
    options = {"max_epochs": 8}
    lr = 1e-5

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Identity(), nn.Linear(FEATURES, CLASSES)
        self.head.weight.data = 5 * torch.eye(CLASSES, FEATURES)


@look_alike("not_learning")
class PolicyGradient(Classifier):
    def loss(self, x, y):
        policy = torch.distributions.Categorical(logits=self(x))
        actions = policy.sample()
        return -(policy.log_prob(actions) * (actions == y).float()).mean()


@look_alike("not_learning")
class BootstrappedValues(Regressor):
    options = {"max_epochs": 8}

    def loss(self, x, y):
        wanted = 1 + 0.99 * self(x.roll(1, 0)).detach()
        return F.mse_loss(self(x), wanted)


@look_alike("not_learning")
class Adversaries(GAN):
    pass
