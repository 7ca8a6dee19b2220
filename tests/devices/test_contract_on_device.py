"""What every public callback keeps on the second device: under the rules of CUDA and of MPS, and once it is dead."""

import json
import pickle
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils._pytree import tree_leaves

import lightning_gradkit as gk
from tests.support.models import Regression, as_loader, batch_loss, flat_weights, make_batches
from tests.support.trainers import Rows
from tests.test_contract import NAMES, Keep, all_together, build, lasting, process_state, train, trainer_for

SET_UPS = [*((name, True) for name in NAMES), ("all", True), ("all", False)]  # MPS's rules are the stricter ones


def callbacks_for(name):
    return all_together() if name == "all" else [build(name)]


@pytest.mark.parametrize(("name", "like_mps"), SET_UPS)
def test_it_runs_resumes_and_pickles_as_on_the_cpu(name, like_mps, twin):
    expected, expected_trainer = train(callbacks_for(name), accelerator="cpu")
    twin.set_rules(mps=like_mps)
    with twin.traced() as trace:
        whole, whole_trainer = train([*callbacks_for(name), Keep()], enable_checkpointing=True)
        callbacks = callbacks_for(name)
        resumed, resumed_trainer = train(callbacks, ckpt_path="middle.ckpt")
    assert trace.of_kit("launch", "wait") or name not in ("all", "GradClip"), "nothing ran on the device"
    assert not [event for event in trace if event.kind in ("freed source", "racy download")]

    torch.testing.assert_close(flat_weights(whole), flat_weights(expected), atol=1e-5, rtol=0)
    assert lasting(whole_trainer.logger.rows) == pytest.approx(lasting(expected_trainer.logger.rows), rel=1e-4)
    assert torch.equal(flat_weights(resumed), flat_weights(whole))
    assert lasting(resumed_trainer.logger.rows) == pytest.approx(lasting(whole_trainer.logger.rows), rel=1e-6)

    stored = torch.load("middle.ckpt", weights_only=True)["callbacks"]
    assert all(each.is_cpu for each in tree_leaves(stored) if isinstance(each, torch.Tensor))
    kept = [callback for callback in callbacks if not isinstance(callback, pl.callbacks.ProgressBar)]
    assert b"twin:0" not in pickle.dumps(kept)


class Ending(Rows):
    status = None

    def finalize(self, status):
        self.status = status


@pytest.mark.filterwarnings("ignore:The kit's clean-up")
@pytest.mark.parametrize("name", [*NAMES, "all", "SyncedMixedPrecision", "MasterWeightsPrecision"])
def test_a_dead_device_does_not_cut_lightnings_failure_handling_short(name, twin):
    first_error = RuntimeError("CUDA error: the first one")
    told = []

    class Dying(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 5:
                twin.set_rules(dead=True)
                raise first_error
            return batch_loss(self.net, batch)

    last = pl.callbacks.LambdaCallback(on_exception=lambda trainer, module, error: told.append(error))
    plugins = [getattr(gk, name)()] if name.endswith("Precision") else []
    trainer = trainer_for(*([] if plugins else callbacks_for(name)), last, logger=Ending(), plugins=plugins)
    model = Dying()
    before = process_state(model)
    # As without the kit, Lightning then fails to move the model off the device, and keeps its signal handler.
    with pytest.raises(RuntimeError, match="CUDA error"):
        trainer.fit(model, as_loader(make_batches()))
    signal.signal(signal.SIGTERM, before["signals"][0])
    assert told == [first_error]
    assert trainer.logger.status == "failed"
    assert process_state(model) == before


def test_the_record_of_a_dead_device_ends_with_the_first_error(twin, recwarn):
    class Dying(Regression):
        def training_step(self, batch, batch_idx):
            loss = batch_loss(self.net, batch)
            self.log("loss", loss, on_epoch=True, batch_size=8)
            if batch_idx == 5:
                twin.set_rules(dead=True)
                raise RuntimeError("CUDA error: the first one")
            return loss

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(RuntimeError, match="CUDA error"):
        trainer_for(gk.GradKit(dirpath="record")).fit(Dying(), as_loader(make_batches()))
    signal.signal(signal.SIGTERM, handler)
    (path,) = Path("record").rglob("*.jsonl")
    last = json.loads(path.read_text().splitlines()[-1])
    assert (last["status"], last["error"]) == ("failed", "RuntimeError: CUDA error: the first one")
    assert not [each for each in recwarn if "training goes on" in str(each.message)]
