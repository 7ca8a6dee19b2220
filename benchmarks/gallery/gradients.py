"""Cases for not_in_optimizer, no_gradient, not_updated and stale_gradients."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import lightning_gradkit as gk

from .base import CLASSES, FEATURES, GAN, WIDTH, Classifier, Manual, bug, look_alike, perceptron


@bug("not_in_optimizer")
class HeadLeftOut(Classifier):
    def configure_optimizers(self):
        return self.optimizer(self.body.parameters())


@bug("not_in_optimizer")
class ThawedTooLate(Classifier):
    def configure_optimizers(self):
        self.body.requires_grad_(False)
        return self.optimizer([p for p in self.parameters() if p.requires_grad])

    def on_train_epoch_start(self):
        self.body.requires_grad_(self.current_epoch > 0)


@bug("not_in_optimizer")
class LayersInAList(Classifier):
    def __init__(self):
        super().__init__()
        self.blocks = [perceptron(WIDTH, WIDTH) for _ in range(2)]

    def forward(self, x):
        x = self.body(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@bug("not_in_optimizer")
class LayerBuiltInForward(Classifier):
    def forward(self, x):
        return self.head(self.body(x)) + nn.Linear(FEATURES, CLASSES)(x)


@bug("not_in_optimizer")
class PlainTensor(Classifier):
    def __init__(self):
        super().__init__()
        self.target_embedding = torch.randn(CLASSES, CLASSES, requires_grad=True)

    def forward(self, x):
        return super().forward(x) @ self.target_embedding


@look_alike("not_in_optimizer")
class CollocationPoints(Classifier):
    options = {"max_epochs": 2}

    def __init__(self):
        super().__init__()
        self.points = torch.randn(8, FEATURES, requires_grad=True)

    def loss(self, x, y):
        (slopes,) = torch.autograd.grad(self(self.points).sin().sum(), self.points, create_graph=True)
        return super().loss(x, y) + slopes.square().mean()


@look_alike("not_in_optimizer")
class ThawedWithItsGroup(ThawedTooLate):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.body.parameters()})


@look_alike("not_in_optimizer")
class UpdatedByHand(HeadLeftOut):
    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 5 == 4:
            for parameter in self.head.parameters():
                parameter.data -= 0.01 * parameter.grad
                parameter.grad = None


@look_alike("not_in_optimizer")
class PerceptualLossNetwork(Classifier):
    def __init__(self):
        super().__init__()
        self.features = perceptron(CLASSES, WIDTH).eval()

    def loss(self, x, y):
        return F.mse_loss(self.features(self(x)), self.features(x[:, :CLASSES]))

    def configure_optimizers(self):
        return self.optimizer([*self.body.parameters(), *self.head.parameters()])


@bug("no_gradient")
class UnusedLayer(Classifier):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)


@bug("no_gradient")
class DetachedBody(Classifier):
    def forward(self, x):
        return self.head(self.body(x).detach())

    def on_validation_end(self):
        self.print(f"Epoch {self.current_epoch} is over.")


@bug("no_gradient")
class LossWrappedAnew(Classifier):
    def loss(self, x, y):
        return torch.tensor(super().loss(x, y).item(), requires_grad=True)


@bug("no_gradient")
class LastBlockSkipped(Classifier):
    options = {"max_epochs": 2}

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(perceptron(FEATURES, FEATURES) for _ in range(3))

    def forward(self, x):
        for block in self.blocks[:-1]:
            x = x + block(x)
        return super().forward(x)


@bug("no_gradient")
class BodyUnderNoGrad(Classifier):
    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.head(features)


@bug("no_gradient")
class RoundedFeatures(Classifier):
    def forward(self, x):
        return self.head((8 * self.body(x)).round() / 8)


@bug("no_gradient")
class GeneratorDetached(GAN):
    def generator_loss(self, fake):
        return self.verdict(fake.detach(), 1)


@look_alike("no_gradient")
class ZeroInitialisedAdapter(Classifier):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.down, self.up = nn.Linear(FEATURES, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head(self.body(x) + self.up(self.down(x)))


@bug("no_gradient")
class AdapterAllZeros(ZeroInitialisedAdapter):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.down.weight)


@look_alike("no_gradient")
class RareHead(Classifier):
    """It runs on every batch, and has labels for the first time on step 140."""

    options = {"max_epochs": 6}

    def __init__(self):
        super().__init__()
        self.second_head = nn.Linear(WIDTH, 1)
        self.seen = 0

    def loss(self, x, y):
        self.seen += 1
        features = self.body(x)
        error = (self.second_head(features) - x[:, :1]).square().mean()
        return F.cross_entropy(self.head(features), y) + error * (self.seen == 140)


@look_alike("no_gradient")
class BiasCancelsInPairs(Classifier):
    options = {"max_epochs": 2}

    def loss(self, x, y):
        return F.softplus(self(-x.abs()) - self(x.abs())).mean()


@look_alike("no_gradient")
class RareExpert(Classifier):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        features = self.body(x)
        routes = torch.bucketize(x[:, -1].contiguous(), torch.tensor([0.0, 3.0]))
        mixed = torch.zeros_like(features)
        for route in routes.unique().tolist():
            mixed[routes == route] = self.experts[route](features[routes == route])
        return self.head(features + mixed)


@look_alike("no_gradient")
class FrozenCopyInTheOptimizer(Classifier):
    def __init__(self):
        super().__init__()
        self.anchor = copy.deepcopy(self.body)

    def loss(self, x, y):
        with torch.no_grad():
            wanted = self.anchor(x)
        return super().loss(2 * x, y) + 0.1 * F.mse_loss(self.body(x), wanted)


@look_alike("no_gradient")
class AveragedCopyInTheOptimizer(FrozenCopyInTheOptimizer):
    def __init__(self):
        super().__init__()
        self.anchor = perceptron(FEATURES, WIDTH, WIDTH)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, parameter in zip(self.anchor.parameters(), self.body.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.01)


@look_alike("no_gradient")
class BodyJoinsLater(Classifier):
    def forward(self, x):
        features = self.body(x)
        return self.head(features if self.current_epoch >= 3 else features.detach())


@bug("not_updated")
class RoundedAwayInBf16(Classifier):
    options = {"precision": "bf16-true"}
    lr = 2e-5


@bug("not_updated")
class RateFarTooLow(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-10)


@bug("not_updated")
class StepForgotten(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch))


@bug("not_updated")
class ClearedBeforeTheStep(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch))
        self.optimizers().zero_grad()
        self.optimizers().step()


@look_alike("not_updated")
class Bf16AtAGoodRate(Classifier):
    options = {"precision": "bf16-true"}

    def __init__(self):
        super().__init__()
        self.body.append(nn.LayerNorm(WIDTH))


@look_alike("not_updated")
class Bf16WithMasterWeights(Classifier):
    lr = 5e-5

    @property
    def options(self):
        return {"plugins": [gk.MasterWeightsPrecision()]}


@look_alike("not_updated")
class GroupAtRateZero(Classifier):
    def configure_optimizers(self):
        return self.optimizer([{"params": self.body.parameters(), "lr": 0.0}, {"params": self.head.parameters()}])


@bug("stale_gradients")
class ZeroGradForgotten(Manual):
    lr = 1e-3

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch))
        self.optimizers().step()


@bug("stale_gradients")
class ZeroGradForgottenWithPlainBackward(ZeroGradForgotten):
    def manual_backward(self, loss):
        loss.backward()


@bug("stale_gradients")
class ZeroGradHookEmptied(Classifier):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        pass


@bug("stale_gradients")
class WrongOptimizerCleared(GAN):
    def update(self, optimizer, loss):
        self.optimizers()[0].zero_grad()
        self.manual_backward(loss)
        optimizer.step()


@look_alike("stale_gradients")
class AccumulationByHand(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch) / 4)
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad(set_to_none=False)


@look_alike("stale_gradients")
class AccumulationWithPlainBackward(AccumulationByHand):
    def training_data(self):
        return torch.utils.data.DataLoader([self.examples(8) for _ in range(52)], None)

    def manual_backward(self, loss):
        loss.backward()


@look_alike("stale_gradients")
class ParameterReplaced(Classifier):
    options = {"max_epochs": 1}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.head.bias = nn.Parameter(self.head.bias.detach())
            self.optimizers().param_groups[0]["params"][-1] = self.head.bias


@look_alike("stale_gradients")
class CriticStepsFiveTimes(GAN):
    critic_steps = 5


@look_alike("stale_gradients")
class FullBatchLBFGS(Classifier):
    options = {"max_epochs": 12}

    def training_data(self):
        return torch.utils.data.DataLoader([self.examples(256)], None)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")
