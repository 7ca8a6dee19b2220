"""Cases for loss_input and broadcast."""

import torch
import torch.nn.functional as F
from torch import nn

from .base import CLASSES, WIDTH, Classifier, Regressor, bug, look_alike


@bug("loss_input")
class SoftmaxLayerBeforeCrossEntropy(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(self.head, nn.Softmax(1))
        self.criterion = nn.CrossEntropyLoss()

    def loss(self, x, y):
        return self.criterion(self(x), y)


@bug("loss_input")
class SigmoidTwice(Regressor):
    def loss(self, x, y):
        return F.binary_cross_entropy_with_logits(self(x).sigmoid().squeeze(1), (y > 0).float())


@bug("loss_input")
class LogitsIntoNLL(Classifier):
    def loss(self, x, y):
        return F.nll_loss(self(x), y)


@bug("loss_input")
class ProbabilitiesIntoKL(Classifier):
    def loss(self, x, y):
        return nn.KLDivLoss(reduction="batchmean")(self(x).softmax(1), x[:, :CLASSES].softmax(1))


@bug("loss_input")
class ProbabilitiesAsPolicyLogits(Classifier):
    def loss(self, x, y):
        return -torch.distributions.Categorical(logits=self(x).softmax(-1)).log_prob(y).mean()


@bug("loss_input")
class LogSoftmaxOverTheBatch(Classifier):
    def loss(self, x, y):
        return F.nll_loss(self(x).log_softmax(0), y)


@look_alike("loss_input")
class LogSoftmaxBeforeCrossEntropy(Classifier):
    def loss(self, x, y):
        return F.cross_entropy(self(x).log_softmax(1), y)


@look_alike("loss_input")
class FocalLoss(Classifier):
    def loss(self, x, y):
        probabilities = self(x).softmax(1)
        right = -F.nll_loss(probabilities, y, reduction="none")
        return ((1 - right) ** 2 * F.nll_loss((probabilities + 1e-8).log(), y, reduction="none")).mean()


@look_alike("loss_input")
class CrossEntropyByHand(Classifier):
    def loss(self, x, y):
        logits = self(x)
        return F.nll_loss(logits, y) + logits.logsumexp(1).mean()


@look_alike("loss_input")
class GatedLogits(Classifier):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        features = self.body(x)
        return self.gate(features).softmax(1) * self.head(features)


@bug("broadcast")
class ColumnAgainstVector(Regressor):
    def loss(self, x, y):
        return nn.MSELoss()(self(x), y)


@bug("broadcast")
class SquaredErrorByHand(Regressor):
    def loss(self, x, y):
        return ((self(x) - y) ** 2).mean()


@bug("broadcast")
class TemporalDifferenceTarget(Regressor):
    def loss(self, x, y):
        values = self(x)
        return (values - (y + 0.5 * self(x.roll(1, 0)).detach())).abs().mean()


@bug("broadcast")
class GaussianLikelihood(Regressor):
    def loss(self, x, y):
        return -torch.distributions.Normal(self(x), 1.0).log_prob(y).mean()


@bug("broadcast")
class BothSidesReshaped(Regressor):
    def loss(self, x, y):
        return (self(x).squeeze() - y.unsqueeze(1)).abs().mean()


@look_alike("broadcast")
class EnergyDistanceOfAColumn(Regressor):
    def loss(self, x, y):
        samples = self(x)
        return 2 * (samples - y).abs().mean() - (samples - samples.T).abs().mean()


@look_alike("broadcast")
class PairwiseRanking(Regressor):
    def loss(self, x, y):
        scores = self(x)
        return ((scores - scores.squeeze(1)) - (y[:, None] - y)).square().mean()


@look_alike("broadcast")
class EnergyDistance(Regressor):
    def loss(self, x, y):
        samples = self(x).squeeze(1)
        return 2 * (samples[:, None] - y).abs().mean() - (samples[:, None] - samples).abs().mean()


@look_alike("broadcast")
class Contrastive(Classifier):
    def loss(self, x, y):
        first, second = self.body(x), self.body(x + 0.1 * torch.randn_like(x)).detach()
        distances = first.square().sum(1, keepdim=True) + second.square().sum(1) - 2 * first @ second.T
        return F.cross_entropy(-distances, torch.arange(len(x))) + super().loss(x, y)
