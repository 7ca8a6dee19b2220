"""What ``samples/precision_pickles_*.xz`` hold, and the script that wrote them: v1 with release 0.2.0 on the path.

``python -c "from tests.precision.pickled import write; write('precision_pickles_0_3_0.xz')"``
"""

import lzma
import pickle
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.support.pickled import SIDES, Fitting, Net, OldNet


class Switching(torch.optim.SGD):
    """Moves the weights outside ``step``, as a schedule-free one does, and pickles all of its attributes."""

    @torch.no_grad()
    def eval(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(2**-14)

    def __getstate__(self):
        return vars(self)


class Switches(Fitting):
    def configure_optimizers(self):
        return Switching(self.parameters(), lr=0.02)


class SwitchingNet(Switches, Net):
    pass


class OldSwitchingNet(Switches, OldNet):
    pass


class Unpickled(LambdaCallback):
    def __reduce__(self):
        return LambdaCallback, ()


def pickles_of(package):
    side, entries = SIDES[package], {}
    scaler = side.kit.SyncedGradScaler("cpu", 256.0, growth_interval=7)
    entries["fsdp"] = pickle.dumps(side.kit.SyncedFSDPPrecision("16-mixed", scaler=scaler))

    plugin, model = side.kit.MasterWeightsPrecision(keep_fp32="net.2"), side.net()
    side.fit([], model, steps=3, plugins=[plugin])
    entries["kept"] = pickle.dumps((plugin, model, plugin.state_dict()["masters"]))

    def keep(moment, trainer):
        held = plugin, trainer.lightning_module, trainer.optimizers[0], plugin.state_dict()["masters"]
        entries[f"optimizer/{moment}"] = pickle.dumps(held)

    plugin = side.kit.MasterWeightsPrecision("16-true", scaler=scaler)
    model = SwitchingNet() if package == "lightning" else OldSwitchingNet()
    during = side.at_step(2, lambda trainer: keep("during", trainer))
    keep("after", side.fit([during], model, steps=3, plugins=[plugin]))
    return entries


def inside_a_step(compact):
    """A Trainer whose optimizer is about to step, and its masters."""

    def keep(trainer, *_):
        if trainer.global_step == 2:
            kept.append(pickle.dumps((trainer, trainer.precision_plugin.state_dict()["masters"])))

    side, kept = SIDES["lightning"], []
    side.fit(
        [Unpickled(on_before_optimizer_step=keep)], steps=3, plugins=[side.kit.MasterWeightsPrecision(compact=compact)]
    )
    return kept[0]


def write(path):
    entries = {package: pickles_of(package) for package in SIDES}
    entries["inside_a_step"] = {compact: inside_a_step(compact) for compact in (False, True)}
    entries["version"] = SIDES["lightning"].pl.__version__
    Path(path).write_bytes(lzma.compress(pickle.dumps(entries)))
