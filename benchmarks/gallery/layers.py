"""Cases for batch_dimension, wrong_mode and dead_units."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from .base import BATCH, BATCHES, CLASSES, FEATURES, GAN, WIDTH, Classifier, bug, look_alike, perceptron


class Sequences(Classifier):
    options = {"max_epochs": 1}
    length = 6

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(FEATURES, WIDTH)

    def examples(self, count):
        x = torch.randn(count, self.length, FEATURES)
        return x, x.mean(1)[:, :CLASSES].argmax(1)


@bug("batch_dimension")
class LSTMOverTheBatch(Sequences):
    def __init__(self):
        super().__init__()
        self.mixer = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(self.mixer(self.body(x))[0][:, -1])


@bug("batch_dimension")
class AttentionOverTheBatch(Sequences):
    def __init__(self):
        super().__init__()
        self.mixer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH)

    def forward(self, x):
        return self.head(self.mixer(self.body(x)).mean(1))


@look_alike("batch_dimension")
class TransposedForTheLSTM(LSTMOverTheBatch):
    def forward(self, x):
        return self.head(self.mixer(self.body(x).transpose(0, 1))[0][-1])


@bug("batch_dimension")
class TransposedAndBatchFirst(Sequences):
    def __init__(self):
        super().__init__()
        self.mixer = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.head(self.mixer(self.body(x).permute(1, 0, 2))[0][-1])


@look_alike("batch_dimension")
class TimeFirstBatches(LSTMOverTheBatch):
    def training_data(self):
        batches = [self.examples(BATCH) for _ in range(BATCHES)]
        return DataLoader([(x.transpose(0, 1).contiguous(), y) for x, y in batches], None)

    def forward(self, x):
        return self.head(self.mixer(self.body(x))[0][-1])


@look_alike("batch_dimension")
class AsLongAsTheBatchIsWide(AttentionOverTheBatch):
    length = BATCH

    def training_data(self):
        return DataLoader(torch.utils.data.TensorDataset(*self.examples(8 * BATCH)), BATCH)

    def forward(self, x):
        return self.head(self.mixer(self.body(x).transpose(0, 1)).mean(0))


@look_alike("batch_dimension")
class AttentionBetweenSamples(Classifier):
    options = {"max_epochs": 1}

    def __init__(self):
        super().__init__()
        self.mixer = nn.MultiheadAttention(WIDTH, 2)

    def forward(self, x):
        features = self.body(x).unsqueeze(1)
        return self.head((features + self.mixer(features, features, features)[0]).squeeze(1))


class Regularised(Classifier):
    options = {"max_epochs": 2}
    validates = True

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2))


@bug("wrong_mode")
class LoadedInEvalMode(Regularised):
    def __init__(self):
        super().__init__()
        self.body.eval()


@bug("wrong_mode")
class EvalLeftOnAfterSampling(Regularised):
    def on_train_epoch_end(self):
        self.eval()


@bug("wrong_mode")
class FunctionalDropoutAlwaysOn(Regularised):
    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.3))


@bug("wrong_mode")
class TrainingHardCoded(Regularised):
    def forward(self, x):
        return self.head(F.dropout(self.body(x), 0.3, training=True))


@look_alike("wrong_mode")
class FunctionalMonteCarloDropout(TrainingHardCoded):
    def validation_step(self, batch, batch_idx):
        return torch.stack([self(batch[0]) for _ in range(2)]).var(0).mean()


@bug("wrong_mode")
class DropoutBuiltInForward(Regularised):
    def forward(self, x):
        return self.head(nn.Dropout(0.3)(self.body(x)))


@bug("wrong_mode")
class TrainCalledInValidation(Regularised):
    def on_validation_epoch_start(self):
        self.train()


@look_alike("wrong_mode")
class FrozenBackboneInEvalMode(LoadedInEvalMode):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)


@look_alike("wrong_mode")
class FrozenBatchNorm(Regularised):
    def __init__(self):
        super().__init__()
        self.body[1].eval().requires_grad_(False)


@look_alike("wrong_mode")
class MonteCarloDropout(TrainCalledInValidation):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(torch.stack([self(batch[0]) for _ in range(4)]).mean(0), batch[1])


@look_alike("wrong_mode")
class NoiseInValidation(Regularised):
    def forward(self, x):
        features = F.dropout(self.body(x), 0.1, training=self.training)
        return self.head(features + 0.1 * torch.randn_like(features))


@look_alike("wrong_mode")
class CriticInEvalModeForTheGenerator(GAN):
    def generator_loss(self, fake):
        self.critic.eval()
        loss = super().generator_loss(fake)
        self.critic.train()
        return loss


@bug("dead_units")
class NegativeBiases(Classifier):
    def __init__(self):
        super().__init__()
        nn.init.constant_(self.body[2].bias[3:], -5.0)


@bug("dead_units")
class DeadChannels(Classifier):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Conv1d(1, WIDTH, FEATURES - 1), nn.BatchNorm1d(WIDTH)
        nn.init.constant_(self.norm.bias[2:], -8.0)

    def forward(self, x):
        return self.head(F.relu(self.norm(self.body(x[:, None])), inplace=True).mean(2))


@bug("dead_units")
class ThreeQuartersOfANarrowLayer(Classifier):
    def __init__(self):
        super().__init__()
        self.body = perceptron(FEATURES, 16, WIDTH)
        nn.init.constant_(self.body[0].bias[4:], -8.0)


@look_alike("dead_units")
class SparseCode(Classifier):
    """Each unit fires on about one sample in thirty."""

    def __init__(self):
        super().__init__()
        self.body = perceptron(FEATURES, WIDTH)
        nn.init.constant_(self.body[0].bias, -1.1)


@look_alike("dead_units")
class NegativeBeforeALeak(NegativeBiases):
    def __init__(self):
        super().__init__()
        self.body[3] = nn.LeakyReLU(0.2)


@look_alike("dead_units")
class DeepAndNarrow(Classifier):
    def __init__(self):
        super().__init__()
        self.body = perceptron(FEATURES, *[12] * 4, WIDTH)
