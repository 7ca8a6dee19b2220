import json
import math
import re
import sys
import threading
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_gradkit as gk
from tests.support.health import Scripted, batch, kind_of, loader, losses
from tests.support.models import Regression, as_loader, clip_to, flat_weights, make_batches, reference_run
from tests.support.trainers import make_trainer

DOCS = Path(__file__).parents[1] / "docs" / "health.md"
pytestmark = pytest.mark.filterwarnings("ignore:WandbReporter has nowhere")


def everything(**options):
    return [*gk.basic_callbacks(**options), *gk.speed_callbacks(), *gk.wandb_callbacks()]


def settings(callback):
    plain = (str, int, float, list, tuple, dict, type(None))
    public = {k: v for k, v in vars(callback).items() if k[0] != "_" and isinstance(v, plain)}
    return type(callback), public | {"state_key": callback.state_key}


def from_yaml(text, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("kit.yaml").write_text(text)
    quiet = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    options = {"trainer_defaults": quiet | {"enable_model_summary": False}, "seed_everything_default": False}
    return LightningCLI(Scripted, args=["--config", "kit.yaml"], run=False, **options)


def kit_callbacks(trainer):
    return [callback for callback in trainer.callbacks if type(callback).__module__.startswith("lightning_gradkit")]


def test_the_yaml_in_the_docs_builds_the_presets_and_so_does_the_config_that_it_saves(monkeypatch):
    (text,) = re.findall(r"```yaml\n(.*?)```", DOCS.read_text(), re.DOTALL)
    expected = list(map(settings, everything()))
    cli = from_yaml(text, monkeypatch)
    assert list(map(settings, kit_callbacks(cli.trainer))) == expected
    cli.trainer.fit(cli.model, losses(1, 3))
    assert gk.load_run(cli.trainer.log_dir).metrics["loss/mean"].tolist() == [2]
    again = from_yaml(Path(cli.trainer.log_dir, "config.yaml").read_text(), monkeypatch)
    assert list(map(settings, kit_callbacks(again.trainer))) == expected


def test_yaml_gives_functions_urls_and_targets(monkeypatch):
    text = """
    trainer:
      callbacks:
        - {class_path: lightning_gradkit.LossMonitor, init_args: {group_by: tests.support.health.kind_of, outputs: kl}}
        - {class_path: lightning_gradkit.RunRecorder, init_args: {dirpath: "memory://runs"}}
        - {class_path: lightning_gradkit.Heartbeat, init_args: {dirpath: beats, stall_seconds: 1e3}}
        - {class_path: lightning_gradkit.DelayedCompile, init_args: {target: loss, backend: eager, dynamic: null}}
    """
    monitor, recorder, heartbeat, compiler = kit_callbacks(from_yaml(text, monkeypatch).trainer)
    assert (monitor.group_by, monitor.outputs, recorder.dirpath) == (kind_of, ["kl"], "memory://runs")
    assert (heartbeat.dirpath, heartbeat.stall_seconds) == (str(Path("beats").absolute()), 1000)
    assert (compiler.target, compiler.backend, compiler.dynamic) == ("loss", "eager", None)


@pytest.mark.parametrize("order", [1, -1])
def test_the_presets_clip_skip_and_record_a_run(order):
    batches, model, threads = make_batches(20, {7: math.nan}), Regression(), set(threading.enumerate())
    trainer = make_trainer(*everything()[::order], logger=pl.loggers.CSVLogger("logs"), log_every_n_steps=2)
    trainer.fit(model, as_loader(batches))
    net, norms = reference_run(batches, clip_to(1.0))
    torch.testing.assert_close(flat_weights(model), flat_weights(net), atol=1e-5, rtol=0)
    run = gk.load_run(trainer.log_dir)
    assert run.metrics["step"].tolist() == list(range(1, 20, 2))
    assert run.metrics["grad/norm_max"].max() == pytest.approx(max(norms), rel=1e-5)
    assert run.metrics["long/loss/mean"].dropna().index.tolist() == [19]
    assert run.incidents[["step", "kind"]].values.tolist() == [[7, "nonfinite"]]
    last = run.metrics.iloc[-1]
    assert last[["grad/skipped", "loss/nonfinite", "data/samples_seen"]].tolist() == [1, 1, 160]
    assert (last[["speed/step_seconds", "data/wait_seconds", "device/process_memory_gib"]] > 0).all()
    assert json.loads(Path(trainer.log_dir, "heartbeat.json").read_text())["state"] == "finished"
    assert set(threading.enumerate()) <= threads


def test_each_keyword_reaches_its_callbacks():
    options = {"group_by": kind_of, "count_samples": lambda batch: 5, "count_tokens": lambda batch: 50}
    callbacks = gk.basic_callbacks(max_norm=2, dirpath="out", log_every_n_steps=3, stall_seconds=900, **options)
    trainer = make_trainer(*callbacks, *gk.speed_callbacks(log_every_n_steps=3))
    trainer.fit(Scripted(), loader([batch(slope=7, kind="video")] * 6))
    _, row = trainer.logger.rows
    assert (row["grad/norm_clipped"], row["grad/kind/video/norm"]) == pytest.approx((2, 7), rel=1e-5)
    assert row["data/samples_seen"] == 30
    assert row["speed/tokens_per_second"] == pytest.approx(10 * row["speed/samples_per_second"])
    assert len(gk.load_run("out").metrics) == 2 and Path("out/heartbeat.json").exists()
    assert [each.stall_seconds for each in callbacks if isinstance(each, gk.Heartbeat)] == [900]


def test_the_clipper_and_the_compiler_are_optional():
    usual = {type(callback) for callback in gk.basic_callbacks()}
    *others, compiler = gk.basic_callbacks(max_norm=None, compile_target="encoder")
    assert {type(callback) for callback in others} == usual - {gk.GradClip}
    assert compiler.target == "encoder" and gk.DelayedCompile not in usual


def test_a_fast_dev_run_leaves_no_files():
    make_trainer(*everything(), fast_dev_run=True).fit(Scripted(), losses(1), losses(1))
    assert not list(Path().iterdir())
