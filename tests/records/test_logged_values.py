"""What goes through ``self.log`` reaches the record. The reference is what Lightning gives a logger."""

import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import lightning_gradkit as gk
from tests.report.runs import Regression, fail_at
from tests.support.trainers import make_trainer

INPUTS = torch.randn(56, 4, generator=torch.Generator().manual_seed(0))


def loader(rows=56):
    return DataLoader(INPUTS[:rows], batch_size=8)


class Logs(Regression):
    def __init__(self, before_step=None):
        super().__init__(before_step)
        self.train_mean = torchmetrics.MeanMetric()
        self.val_max = torchmetrics.MaxMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.train_mean(loss.detach())
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.log("mean", self.train_mean, on_epoch=True)
        self.log_dict({"index": float(batch_idx), "$a b/é": -loss})
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", float(self.global_step))

    def on_train_epoch_end(self):
        self.log("at_epoch_end", self.head.bias.sum())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.val_max.update(batch.sum() + self.global_step)
        self.log("val_loss", self.body(batch).square().mean())

    def on_validation_epoch_end(self):
        self.log("val_max", self.val_max)


def fit(model, *callbacks, val=None, **options):
    trainer = make_trainer(*callbacks, **{"max_epochs": 3, "log_every_n_steps": 3, **options})
    trainer.fit(model, loader(), val)
    return trainer


def recorded(key):
    return gk.load_run("out").metrics[key].dropna().to_dict()


@pytest.mark.parametrize(
    ("options", "val_loaders"),
    [({}, 1), ({"accumulate_grad_batches": 2, "num_sanity_val_steps": 2}, 2), ({"val_check_interval": 3}, 1)],
)
def test_the_record_has_what_a_logger_would_get_even_without_one(options, val_loaders, either_path):
    val = [loader(20), loader(9)][:val_loaders]
    torch.manual_seed(0)
    expected = {}
    for row in fit(Logs(), val=val, **options).logger.rows:
        for key in row.keys() - {"step", "epoch"}:
            expected.setdefault(key, {})[row["step"]] = row[key]
    torch.manual_seed(0)
    fit(Logs(), gk.RunRecorder("out"), val=val, logger=False, **options)
    run = gk.load_run("out")
    assert set(run.metrics) == {*expected, "step", "epoch", "train_loss", "mean"}
    for key, values in expected.items():
        assert run.metrics[key].dropna().to_dict() == values, key
    assert run.metrics["train_loss"].equals(run.metrics["train_loss_epoch"])


def test_it_also_has_what_a_logger_misses_and_no_stale_value():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            self.log("bar_only", float(self.global_step), logger=False, on_epoch=True)
            if self.global_step in (0, 6):
                self.log("rare", float(self.global_step))
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("by_batch", float(batch_idx), on_step=True, on_epoch=False)

    fit(Model(), gk.RunRecorder("out"), val=loader(32), max_epochs=2)
    assert recorded("bar_only_step") == {2: 2, 5: 5, 8: 8, 11: 11, 13: 13}
    assert recorded("bar_only_epoch") == {6: 3, 13: 10}
    assert recorded("rare") == {0: 0, 6: 6}
    assert recorded("by_batch") == {6: 1.5, 13: 1.5}


def test_a_name_that_is_used_twice_gives_two_columns():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            self.log_dict({"loss": 1.0, "loss/mean": -1.0, "step": 77.0})
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("loss", math.nan if self.current_epoch else 2.0)

    fit(Model(), gk.LossMonitor(), gk.RunRecorder("out"), val=loader(8), max_epochs=2, logger=False)
    assert set(recorded("loss").values()) == {1} and recorded("loss (validation)") == {6: 2}
    assert min(recorded("loss/mean").values()) > 0 and set(recorded("loss/mean (train)").values()) == {-1}
    assert set(recorded("step (train)").values()) == {77}
    assert gk.load_run("out").findings[["check", "step"]].values.tolist() == [["nonfinite_metric", 13]]


def test_a_returned_score_is_not_taken_for_a_loss():
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            loss = self.training_step(batch, batch_idx)
            self.log("val_loss", loss)
            return {"loss": 1 / loss}

    trainer = fit(Model(), *gk.basic_callbacks(dirpath="out"), val=loader(), max_epochs=8)
    run = gk.load_run("out")
    returned = run.metrics["loss/validation"].dropna()
    assert returned.iloc[-3] > 2 * returned.iloc[0] and "overfit" not in run.diagnose()
    assert run.metrics["val_loss"].iloc[-1] == trainer.callback_metrics["val_loss"].item()


def test_a_failed_run_keeps_its_last_values(either_path):
    with pytest.raises(RuntimeError, match="luck"):
        fit(Logs(fail_at(5)), gk.RunRecorder("out"), limit_val_batches=0)
    assert recorded("index") == {2: 2, 4: 4}


@pytest.mark.parametrize("place", ["out", "memory://later"])
def test_a_later_test_or_validate_joins_the_run_that_was_fitted(place):
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("size", float(len(batch)))

        def test_step(self, batch, batch_idx):
            self.log("test_size", float(len(batch)))

    recorder = gk.RunRecorder(place)
    trainer = fit(Model(), recorder, val=loader(2), max_epochs=1)
    trainer.validate(trainer.lightning_module, loader(3), verbose=False)
    trainer.test(trainer.lightning_module, loader(4), verbose=False)
    make_trainer(recorder).test(Model(), loader(5), verbose=False)
    run = gk.load_run(recorder.folder)
    assert run.metrics.loc[6, ["size", "size (validate)", "test_size"]].tolist() == [2, 3, 4]
    assert run.status == "finished"


def test_a_checkpoint_brings_the_waiting_values_to_disk(either_path):
    class Look(pl.Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch:
                seen.update(recorded("val_loss"))

    seen = {}
    saver = pl.callbacks.ModelCheckpoint("saved")
    fit(Logs(), gk.RunRecorder("out"), Look(), saver, val=loader(8), max_epochs=2, enable_checkpointing=True)
    assert list(seen) == [6] and Path("saved").is_dir()


def test_values_do_not_wait_long_for_a_row_that_never_comes(either_path, monkeypatch):
    def look(module, step):
        if step == 4:
            seen.update(recorded("index"))

    seen = {}
    monkeypatch.setattr("lightning_gradkit.records.logged._LONGEST_UNREAD_SECONDS", 0)
    fit(Logs(look), gk.RunRecorder("out"), max_epochs=1, limit_val_batches=0)
    assert seen == {2: 2}


def test_logged_values_cost_no_wait_for_the_device(twin):
    class Quiet(Logs):
        def log(self, *args, **kwargs):
            pass

    def waits(model):
        with twin.traced() as trace:
            fit(model, gk.GradMonitor(), gk.LossMonitor(), gk.RunRecorder("out"), val=loader(8), logger=False)
        return trace.of_kit("wait").total()

    assert waits(Logs()) <= waits(Quiet()) + 1  # for those that come after the last row
    assert len(gk.load_runs("out")[0].metrics["late"].dropna()) == 7
