import errno
import math
import multiprocessing
import os
import resource
import signal
import tempfile
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as gk
from tests.support.models import Regression, TwoOptimizers, as_loader, make_batches
from tests.support.resuming import SAMPLES, Killed, Noisy, Rates, Validated, assert_same, cosine, run, shuffled
from tests.support.trainers import make_trainer
from tests.support.versions import DROPOUT_DRAWS_OTHERWISE


def saved(directory="saved"):
    return {path.name for path in Path(directory).iterdir()}


def names(*updates):
    return {f"iter_{count}.ckpt" for count in updates}


def stepwise(*callbacks, every=2, dirpath="saved", keep_last=None, **options):
    checkpoint = gk.StepCheckpoint(every, dirpath, keep_last=keep_last)
    return run(shuffled(), *callbacks, checkpoint, **{"kit": False, **options})


class DiesBefore(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            raise Killed


@pytest.mark.parametrize(
    ("model", "options", "updates"),
    [
        (Regression, {}, (4, 8, 10)),
        (Regression, {"max_steps": 8}, (4, 8)),
        (Regression, {"max_epochs": 2, "accumulate_grad_batches": 4}, (4, 6)),
        (TwoOptimizers, {}, (4, 8, 10)),
    ],
)
def test_saves_every_n_updates_and_at_the_end(model, options, updates):
    checkpoint = gk.StepCheckpoint(4, "saved")
    loader = as_loader(make_batches(10))
    make_trainer(checkpoint, enable_checkpointing=True, **options).fit(model(), loader, loader)
    assert saved() == names(*updates)
    assert checkpoint.best_model_path == os.path.realpath(f"saved/iter_{updates[-1]}.ckpt")


def test_saves_nothing_without_progress():
    stepwise(fast_dev_run=True)
    assert not Path("saved").exists()
    stepwise(every=20)
    written = os.stat("saved/iter_15.ckpt").st_mtime_ns
    assert not stepwise(every=20, ckpt="last").model.seen
    assert saved() == names(15)
    assert os.stat("saved/iter_15.ckpt").st_mtime_ns == written


@pytest.mark.parametrize("beside_exact_resume", [False, True])
def test_last_resumes_exactly_and_keeps_the_last_k(beside_exact_resume):
    options = {"model": Validated, "keep_last": 2, "kit": beside_exact_resume, "ckpt": "last"}
    Path("saved").mkdir()
    Path("saved/best.ckpt").touch()
    parts = [stepwise(DiesBefore(step), seed=seed, **options) for seed, step in enumerate((4, 10, None))]
    assert_same(run(shuffled(), kit=False, model=Validated), *parts)
    assert saved() == {"best.ckpt", *names(14, 15)}


@pytest.mark.slow
def test_logged_rows_go_on_as_if_nothing_had_happened():
    def part(*stop, **options):
        callbacks = *gk.basic_callbacks(), *gk.recovery_callbacks(), gk.LRSchedule("cosine", 2), *stop
        result = stepwise(*callbacks, log_every_n_steps=3, accumulate_grad_batches=2, **options)
        keys = ("step", "epoch", "grad/norm", "loss/mean", "lr/max", "train_step", "train_epoch")
        return result, [{key: row.get(key) for key in keys} for row in result.trainer.logger.rows]

    whole, expected = part(dirpath="whole")
    first, _ = part(DiesBefore(4))
    second, rows = part(seed=1, ckpt="last")
    assert_same(whole, first, second)
    assert rows == [row for row in expected if row["step"] >= 4]
    assert any(row["grad/norm"] for row in rows)


class WritesInPlace(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            torch.save(checkpoint, file)


def die_while_saving(in_place):
    """The kernel signals the write that passes a size limit, and the handler makes a SIGKILL of that."""
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    tempfile.tempdir = os.getcwd()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    class Arms(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 8:
                limit_files() if in_place else setattr(os, "rename", across_disks)

    def across_disks(*paths):  # Lightning's temporary file is then copied
        limit_files()
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    stepwise(Arms(), keep_last=1, plugins=WritesInPlace() if in_place else None)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_sigkill_while_saving_leaves_the_checkpoint_before(in_place):
    process = multiprocessing.get_context("fork").Process(target=die_while_saving, args=(in_place,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert os.path.getsize("saved/iter_8.ckpt" + ("" if in_place else ".partial")) == 4000

    resumed, whole = stepwise(keep_last=1, seed=1, ckpt="last"), run(shuffled(), kit=False)
    del whole.model.seen[:6]
    assert_same(whole, resumed)
    assert saved() == names(15)
    assert any("incomplete" in text for text in resumed.warnings) == in_place


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_url(tmp_path, protocol):
    options = {"dirpath": f"{protocol}://{tmp_path}/saved", "keep_last": 1}
    parts = stepwise(DiesBefore(6), **options), stepwise(seed=1, ckpt="last", **options)
    assert_same(run(shuffled(), kit=False), *parts)
    assert fsspec.filesystem(protocol).ls(f"{tmp_path}/saved", detail=False) == [f"{tmp_path}/saved/iter_15.ckpt"]


def test_a_background_writer():
    stepwise(DiesBefore(None), keep_last=1, max_steps=7, plugins=pl.plugins.AsyncCheckpointIO())
    assert stepwise(ckpt="last").model.seen == run(shuffled(), kit=False).model.seen[7:]


def test_an_earlier_runs_files_are_named_and_last_means_the_newer_run():
    stepwise(every=5)
    assert any("earlier run's checkpoints" in text for text in stepwise(DiesBefore(4)).warnings)
    resumed = stepwise(ckpt="last")
    assert len(resumed.model.seen) == 11
    assert any("iter_4.ckpt, because it was written after" in text for text in resumed.warnings)


def test_the_loss_history_is_whole_across_a_resume_with_another_interval():
    whole = stepwise(dirpath="whole")
    stepwise(DiesBefore(6))
    stepwise(every=4, ckpt="last")
    history = torch.load("saved/iter_15.ckpt", weights_only=True)["callbacks"]["StepCheckpoint{'every_n_steps': 4}"]
    assert history["loss_history"]["step"] == list(range(1, 16))
    assert history["loss_history"]["loss"] == pytest.approx(whole.trainer.logger.column("train_step"))


def test_the_loss_history_is_bounded_and_leaves_out_nan(monkeypatch):
    class Counts(Regression):
        def training_step(self, batch, batch_idx):
            return self.net[0].bias.sum() * 0 + (math.nan if batch_idx == 1 else batch_idx)

    monkeypatch.setattr("lightning_gradkit.checkpoints.loss_history._MOST_POINTS", 4)
    checkpoint = gk.StepCheckpoint(3, "saved")
    trainer = make_trainer(checkpoint, enable_checkpointing=True, accumulate_grad_batches=2)
    trainer.fit(Counts(), as_loader(make_batches(20)))
    expected = {"stride": 4, "step": [4, 8, 10], "loss": [27 / 7, 11.5, 17.5], "count": [7, 8, 4]}
    assert checkpoint.loss_history == expected


def sample_callbacks():
    return gk.LRSchedule("cosine", 3), gk.HoldSchedulers(), gk.StepProgressBar(refresh_rate=0)


def test_the_stored_sample_still_resumes():
    rates, sample = Rates(), SAMPLES / "exact_resume_v1.ckpt"
    resumed = stepwise(*sample_callbacks(), rates, every=7, seed=1, ckpt=sample, enable_progress_bar=True)
    assert not resumed.complaints
    if not DROPOUT_DRAWS_OTHERWISE:
        assert resumed.model.seen == run(shuffled(), kit=False).model.seen[7:]
    assert rates.seen == cosine(range(7, 15), 3, 15, peak=0.01)
    assert resumed.trainer.checkpoint_callback.loss_history["step"] == list(range(1, 16))
    assert saved() == names(14, 15)
    Noisy.load_from_checkpoint(sample)


@pytest.mark.parametrize("key", ["ExactResume", "StepCheckpoint{'every_n_steps': 7}", "LRSchedule", "StepProgressBar"])
def test_refuses_a_newer_format(key):
    checkpoint = torch.load(SAMPLES / "exact_resume_v1.ckpt", weights_only=True)
    checkpoint["callbacks"][key]["version"] = 99
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        stepwise(*sample_callbacks(), every=7, ckpt="newer.ckpt", enable_progress_bar=True)


@pytest.mark.parametrize("settings", [{"every_n_steps": 0}, {"keep_last": 0, "every_n_steps": 1}])
def test_refuses_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        gk.StepCheckpoint(**settings)
