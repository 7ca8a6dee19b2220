import math
import re
import sys
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_gradkit as gk
from tests.support.models import Regression, TwoOptimizers, as_loader, flat_weights, make_batches, reference_run
from tests.support.resuming import SaveAndDie, Stream, Validated, run, shuffled
from tests.support.trainers import fp16_plugin, make_trainer
from tests.support.versions import LIGHTNING_REPEATS_A_BATCH


class Watched(gk.StepProgressBar):
    """Keeps what is on show at the end of each batch."""

    def on_train_start(self, *args):
        super().on_train_start(*args)
        self.places, self.numbers = [], []

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        bar = self.train_progress_bar
        self.places.append(f"{bar.desc}{bar.n}/{bar.total}")
        self.numbers.append({key: float(text) for key, text in re.findall(r"(\w+)=([^,]+)", bar.postfix or "")})

    def column(self, key):
        return [numbers.get(key) for numbers in self.numbers]


def fit(*callbacks, model=None, weights=None, bar=None, **options):
    bar = bar or Watched()
    trainer = make_trainer(bar, *callbacks, enable_progress_bar=True, **options)
    trainer.fit(model or Regression(), as_loader(make_batches(6, weights)))
    return bar


def test_the_terminal_shows_everything(capsys):
    fit(gk.NonFiniteGuard(), weights={1: math.nan}, max_epochs=2, bar=gk.StepProgressBar())
    line = r"Epoch 2/2: 100%.* 6/6 .*loss=[\d.]+, lr=0\.100, grad_norm=[\d.]+, skipped=2"
    assert re.search(line, capsys.readouterr().out)


@pytest.mark.parametrize("clipped", [False, True])
def test_the_norm_is_the_true_one_before_clipping(clipped):
    _, norms = reference_run(make_batches(6), lambda parameters: None)
    bar = fit(*[gk.GradClip(1e-3)] * clipped, plugins=fp16_plugin(init_scale=64.0))
    count = 1 if clipped else 6
    assert bar.column("grad_norm")[:count] == pytest.approx(norms[:count], rel=0.01)


def test_the_loss_is_not_divided_by_the_accumulation():
    assert fit(accumulate_grad_batches=3).column("loss")[0] == pytest.approx(fit().column("loss")[0], rel=0.01)


def test_counts_the_scalers_skips_and_follows_the_schedule(either_path):
    schedule = gk.LRSchedule(lambda step: 1 / (1 + step))
    bar = fit(schedule, weights={1: math.inf, 4: math.inf}, plugins=fp16_plugin(init_scale=64.0))
    assert bar.column("skipped") == [0, 1, 1, 1, 2, 2]
    assert bar.column("lr") == pytest.approx([0.1 / n for n in (2, 2, 3, 4, 4, 5)], rel=0.01)


def test_two_optimizers_get_their_own_keys():
    assert set(fit(model=TwoOptimizers()).numbers[-1]) >= {"lr0", "lr1", "grad_norm0", "grad_norm1"}


def test_max_steps_sets_the_lengths():
    places = fit(max_steps=4, accumulate_grad_batches=2).places
    assert places[5:] == ["Epoch 1/2: 6/6", "Epoch 2/2: 1/2", "Epoch 2/2: 2/2"]
    bar = Watched()
    run(lambda: DataLoader(Stream(), batch_size=4), bar, enable_progress_bar=True)
    assert bar.places[-1] == "Epoch 3/3: 5/None"


@pytest.mark.parametrize("kit", [True, False])
@pytest.mark.parametrize(("stop", "leave"), [(7, False), (5, False), (7, True)])
def test_is_right_after_a_resume(kit, stop, leave):
    first = stop - (LIGHTNING_REPEATS_A_BATCH and not kit)
    options = {"kit": kit, "model": Validated, "enable_progress_bar": True}
    run(shuffled(), Watched(), SaveAndDie(stop), **options)
    run(shuffled(), bar := Watched(leave=leave), ckpt="stop.ckpt", **options)
    assert bar.places == [f"Epoch {step // 5 + 1}/3: {step % 5 + 1}/5" for step in range(first, 15)]


def test_the_skipped_steps_outlast_a_resume():
    def part(*stop, **options):
        loader, bar = as_loader(make_batches(6, {1: math.nan})), Watched()
        run(lambda: loader, bar, gk.NonFiniteGuard(), *stop, model=Regression, enable_progress_bar=True, **options)
        return bar.column("skipped")

    part(SaveAndDie(3))
    assert part(ckpt="stop.ckpt", max_epochs=1) == [1, 1, 1]


def test_jupyters_widget_has_the_length_and_the_position(monkeypatch):
    from tqdm.notebook import tqdm

    monkeypatch.setattr("lightning.pytorch.callbacks.progress.tqdm_progress.Tqdm", partial(tqdm, display=False))
    shown = []

    class Widget(gk.StepProgressBar):
        def on_train_batch_start(self, *args):
            super().on_train_batch_start(*args)
            label, progress, _ = self.train_progress_bar.container.children
            shown.append((label.value.split(":")[0].split(), progress.value, progress.max))

    run(shuffled(), SaveAndDie(7))
    run(shuffled(), Widget(), ckpt="stop.ckpt", enable_progress_bar=True)
    assert shown[0] == (["Epoch", "2/3"], 2, 5)


def test_reads_from_the_device_only_when_it_refreshes(monkeypatch, twin):
    model, reads = Regression(), []

    def spy(original):
        def read(tensor, *args):
            if not tensor.is_cpu and "lightning_gradkit" in sys._getframe(1).f_globals["__name__"]:
                reads.append(model.trainer.fit_loop.batch_idx)
            return original(tensor, *args)

        return read

    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, spy(getattr(torch.Tensor, name)))
    bar = fit(model=model, bar=Watched(refresh_rate=3), plugins=fp16_plugin(init_scale=64.0))
    assert reads == [2, 5, 5]  # the last is the epoch's end
    assert bar.column("grad_norm")[2] == fit(plugins=fp16_plugin(init_scale=64.0)).column("grad_norm")[2]


def test_changes_no_weight_and_serves_validation_alone():
    plain, watched = Regression(), Regression()
    fit(model=plain, bar=pl.callbacks.TQDMProgressBar())
    fit(model=watched)
    assert torch.equal(flat_weights(plain), flat_weights(watched))
    make_trainer(gk.StepProgressBar(), enable_progress_bar=True).validate(watched, as_loader(make_batches()))
    with pytest.raises(ValueError, match="refresh_rate"):
        gk.StepProgressBar(refresh_rate=-1)
