"""Background saves, failed saves, damaged files and shared folders."""

import asyncio
import copy
import errno
import ntpath
import os
import pickle
import tempfile
import threading
import time
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.io import torch_io

import lightning_gradkit as gk
from lightning_gradkit.checkpoints.background import copy_to_host
from lightning_gradkit.storage.checkpoint_archive import is_intact, outline
from tests.checkpoints.test_preemption import DDP, NEVER, Signal, evicted
from tests.checkpoints.test_step_checkpoint import DiesBefore, names, saved
from tests.records.test_run_recorder_remote import s3  # noqa: F401
from tests.resume.test_resume_on_ranks import FSDP2, Sharded
from tests.support.models import Regression, as_loader, flat_weights, make_batches
from tests.support.resuming import SAMPLES, Noisy, Validated, assert_same, run, shuffled
from tests.support.trainers import Rows, make_trainer

both_ways = pytest.mark.parametrize("background", [False, True])
UNPICKLABLE = lambda: None  # noqa: E731


def part(*callbacks, every=2, dirpath="saved", keep_last=None, background=False, **options):
    checkpoint = gk.StepCheckpoint(every, dirpath, keep_last=keep_last, background=background)
    return run(shuffled(), *callbacks, checkpoint, kit=False, **options)


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]


class SlowDisk(pl.Callback):
    """Each write begins only once the next update is done, or the run has stopped training."""

    def __init__(self, monkeypatch):
        self.gate, self.steps, self.most_at_once, self.in_flight = threading.Event(), [], 0, 0
        self.write = torch.save
        monkeypatch.setattr(torch, "save", self.write_late)

    def write_late(self, checkpoint, file):
        self.in_flight += 1
        self.most_at_once = max(self.most_at_once, self.in_flight)
        self.gate.clear()
        self.steps.append((checkpoint["global_step"], self.gate.wait(0.3), threading.current_thread().name))
        self.write(checkpoint, file)
        self.in_flight -= 1

    def on_train_batch_end(self, trainer, *args):
        while trainer.global_step == 5 and not self.steps:
            time.sleep(0.01)
        self.gate.set()


def test_training_goes_on_while_a_copy_is_written(monkeypatch):
    part(every=4, dirpath="plain", max_steps=5)
    disk = SlowDisk(monkeypatch)
    part(disk, every=4, background=True, max_steps=5)
    assert disk.most_at_once == 1
    assert [step for step, *_ in disk.steps] == [4, 5]
    assert all(thread.startswith("gradkit") for *_, thread in disk.steps)
    for name in names(4, 5):
        plain, copied = (torch.load(f"{folder}/{name}", weights_only=True) for folder in ("plain", "saved"))
        torch.testing.assert_close(copied["state_dict"], plain["state_dict"], rtol=0, atol=0)
        states = [each["optimizer_states"][0]["state"] for each in (copied, plain)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_exception_and_a_signal_wait_for_the_save_in_flight(monkeypatch):
    SlowDisk(monkeypatch)
    first = part(DiesBefore(2), background=True, keep_last=1)
    assert saved() == names(2)
    assert first.trainer.checkpoint_callback.last_model_path.endswith("iter_2.ckpt")
    checkpoint = gk.StepCheckpoint(2, "saved", keep_last=2, background=True)
    second, _ = evicted(Signal("on_after_backward", 3), checkpoint=checkpoint, ckpt="last", seed=1)
    assert saved() == names(4, 5)
    assert not any("gradkit" in thread.name for thread in threading.enumerate())
    first.model.seen += second.seen
    assert_same(run(shuffled(), kit=False), first, part(every=NEVER, ckpt="last", seed=2))


def test_a_copy_keeps_views_ties_and_tensors_inside_objects():
    base = torch.arange(12.0)
    state = OrderedDict(tied=base, again=base.detach(), view=base.view(3, 4).t()[1:], half=base.bfloat16())
    state._metadata = {"": {"version": 1}}
    state.update(sparse=torch.eye(2).to_sparse(), parameter=torch.nn.Parameter(torch.ones(2)), empty=torch.ones(0))
    checkpoint = {"state": state, "object": SimpleNamespace(inside=torch.ones(())), "list": [1]}
    expected, buffers = copy.deepcopy(checkpoint), []
    assemble = copy_to_host(checkpoint, buffers)
    for tensor in (*state.values(), checkpoint["object"].inside):
        tensor.detach().mul_(3)
    checkpoint["list"].append(2)
    copied = assemble()
    torch.testing.assert_close(copied["state"], expected["state"], rtol=0, atol=0)
    assert (copied["object"].inside, copied["list"], copied["state"]._metadata) == (1, [1], state._metadata)
    assert type(copied["state"]["parameter"]) is torch.nn.Parameter
    address = copied["state"]["tied"].data_ptr()
    assert copied["state"]["again"].data_ptr() == address
    assert copy_to_host(checkpoint, buffers)()["state"]["tied"].data_ptr() == address  # the buffers are kept


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp2"])
def test_background_saves_on_ranks(two_ranks, layout):
    def fit(folder, **options):
        options.update(DDP if layout == "ddp" else {"model": Sharded, **FSDP2})
        checkpoint = gk.StepCheckpoint(2, folder, keep_last=2, background=True)
        result = run(shuffled(40), checkpoint, kit=False, max_epochs=2, **options)
        assert not result.complaints
        return flat_weights(result.model).tolist(), os.path.basename(checkpoint.last_model_path)

    def case():
        whole = fit("saved")
        if dist.get_rank() == 0:
            os.truncate("saved/iter_10.ckpt" + ("/__1_0.distcp" if layout == "fsdp2" else ""), 100)
        dist.barrier()
        return whole, fit("saved", seed=1, ckpt="last")

    for whole, resumed in two_ranks.run(case):
        assert whole == resumed
    assert saved() == names(8, 10)


def fill_the_disk(monkeypatch, steps):
    write = torch.save

    def write_half(checkpoint, file):
        if checkpoint["global_step"] not in steps:
            return write(checkpoint, file)
        Path(f"saved/iter_{checkpoint['global_step']}.ckpt.partial").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", write_half)


@both_ways
def test_a_full_disk_leaves_nothing_behind_and_keeps_the_older_checkpoint(monkeypatch, background):
    fill_the_disk(monkeypatch, (4, 6))
    result = part(keep_last=1, background=background, max_steps=6)
    assert saved() == names(2)
    assert result.trainer.checkpoint_callback.last_model_path.endswith("iter_2.ckpt")
    assert any("iter_4.ckpt failed, and training goes on" in text for text in result.warnings)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device that is always full")
def test_a_real_full_disk_under_the_writing_thread_only_warns():
    os.mkdir("saved")
    os.symlink("/dev/full", "saved/iter_2.ckpt.partial")
    result = part(background=True, max_steps=6)
    assert saved() == names(4, 6)
    assert any("iter_2.ckpt failed, and training goes on" in text for text in result.warnings)


def test_a_temporary_folder_on_another_disk_is_not_needed():
    with patch.object(tempfile, "tempdir", os.devnull):  # which takes no file
        first = part(DiesBefore(2))
    assert_same(run(shuffled(), kit=False, max_steps=3), first, part(ckpt="last", seed=1, max_steps=3))


def test_a_write_that_lightning_drops_in_silence_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(torch_io, "_atomic_save", lambda *args: None)  # as after a PermissionError
    result = part(dirpath=f"memory://{tmp_path}", max_steps=2)
    assert any("Nothing was written" in text for text in result.warnings)
    assert not result.trainer.checkpoint_callback.last_model_path


def holding(make_value):
    class Holds(Noisy):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["value"] = make_value()

    return Holds


def two_types_of_one_storage():
    tensor = torch.ones(2)
    return tensor, tensor.view(torch.int32)


@both_ways
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (lambda: UNPICKLABLE, pickle.PicklingError),
        (threading.Lock, TypeError),
        (two_types_of_one_storage, RuntimeError),
    ],
)
def test_what_can_never_be_saved_is_an_error(background, value, error):
    with pytest.raises(error):
        part(model=holding(value), background=background, max_steps=4)
    assert not list(Path().glob("saved/*"))


def test_an_error_of_rank_zero_is_raised_on_all_ranks(two_ranks):
    def case():
        with pytest.raises((TypeError, RuntimeError)) as raised:
            part(model=holding(threading.Lock), **DDP)
        return str(raised.value)

    first, second = two_ranks.run(case)
    assert "pickle" in first and "See the error of rank 0" in second


@pytest.mark.parametrize("record", ["/data/0", "/data.pkl"])
def test_last_passes_over_a_file_whose_checksums_fail(record):
    first = part(max_steps=4)
    path = Path("saved/iter_4.ckpt")
    with zipfile.ZipFile(path) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith(record)))
    path.write_bytes(path.read_bytes().replace(content, content[:-4] + bytes(4), 1))
    resumed = part(ckpt="last", seed=1, max_steps=4)
    assert any("iter_4.ckpt is incomplete or damaged" in text for text in resumed.warnings)
    assert resumed.model.seen == first.model.seen[2:]
    assert saved() == names(2, 4)


@pytest.mark.slow
def test_no_flipped_bit_in_the_archives_index_is_taken_for_an_outage():
    torch.save({}, path := Path("iter_2.ckpt"))
    content = path.read_bytes()
    answers = set()
    for position in range(content.index(b"PK\1\2"), len(content)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x0C]) + content[position + 1 :])
        answers.add(outline(str(path)) is not None and is_intact(str(path)))
    assert answers == {False, True}  # some bits mean nothing


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes checksums")
def test_a_file_without_checksums_is_not_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        part(max_steps=2)
    finally:
        torch.serialization.set_crc32_options(True)
    assert len(part(ckpt="last", max_steps=3).model.seen) == 1


@both_ways
def test_runs_that_share_a_folder_keep_each_others_checkpoints(background):
    first = part(keep_last=1, max_steps=4, background=background)
    part(keep_last=1, max_steps=2, seed=1, background=background)  # takes a name that the first has given up
    third = part(keep_last=1, max_steps=6, seed=2, background=background)
    assert saved() == names(2, 4, 6)
    torch.testing.assert_close(weights_in("saved/iter_4.ckpt"), first.model.state_dict())
    part(keep_last=1, max_steps=6, ckpt="saved/iter_4.ckpt", background=background)
    assert saved() == {*names(2, 4, 6), "iter_6-v1.ckpt"}
    torch.testing.assert_close(weights_in("saved/iter_6.ckpt"), third.model.state_dict())
    assert part(max_steps=7, ckpt="last").trainer.ckpt_path.endswith("iter_6-v1.ckpt")


def test_a_rolling_and_a_lasting_checkpoint_share_a_folder():
    lasting = gk.StepCheckpoint(4, "saved", background=True)
    part(lasting, keep_last=1, max_steps=7)
    assert saved() == {*names(4, 7), "iter_7-v1.ckpt"}


def test_only_abandoned_drafts_are_removed():
    Path("saved").mkdir()
    for name in ("iter_77.ckpt.partial", "iter_88.ckpt.partial"):
        Path("saved", name).touch()
    os.utime("saved/iter_77.ckpt.partial", (0, 0))
    part(max_steps=2)
    assert saved() == {"iter_2.ckpt", "iter_88.ckpt.partial"}


@both_ways
def test_a_folder_with_two_colons(background):
    options = {"dirpath": "a::b", "keep_last": 1, "background": background}
    assert_same(run(shuffled(), kit=False), part(DiesBefore(6), **options), part(seed=1, ckpt="last", **options))
    assert os.listdir() == ["a::b"]
    assert saved("a::b") == names(15)


def test_a_bucket_on_windows(monkeypatch, tmp_path):
    monkeypatch.setattr("lightning_gradkit.storage.paths.os", SimpleNamespace(**{**vars(os), "path": ntpath}))
    result = part(dirpath=f"memory://{tmp_path.name}", max_steps=2)
    assert result.trainer.checkpoint_callback.last_model_path == f"memory://{tmp_path.name}/iter_2.ckpt"


def test_validating_a_checkpoint_does_not_miss_exact_resume(recwarn):
    part(model=Validated, max_steps=2)
    trainer = make_trainer(gk.StepCheckpoint(2, "saved"), enable_checkpointing=True)
    assert trainer.validate(Validated(), ckpt_path="last", verbose=False)
    assert not [each for each in recwarn if "ExactResume" in str(each.message)]


def test_the_best_checkpoint_is_that_of_the_model_checkpoint():
    class BestInEpochOne(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(abs(self.current_epoch - 1)), batch_size=1)

    class Uploads(Rows):
        def after_save_checkpoint(self, callback):
            labelled.append(callback.best_model_path)

    labelled, loader = [], as_loader(make_batches(3))
    callbacks = gk.StepCheckpoint(2, "saved"), pl.callbacks.ModelCheckpoint("best", monitor="val_loss")
    trainer = make_trainer(*callbacks, enable_checkpointing=True, max_epochs=3, logger=Uploads())
    trainer.fit(BestInEpochOne(), loader, loader)
    assert trainer.checkpoint_callback.best_model_score == 0
    assert trainer.checkpoint_callback.last_model_path.endswith("iter_9.ckpt")
    assert not any("iter_" in path for path in labelled)
    for choice, expected in (("best", "epoch=1-step=6.ckpt"), ("last", "iter_9.ckpt")):
        trainer.validate(dataloaders=loader, ckpt_path=choice, verbose=False)
        assert trainer.ckpt_path.endswith(expected)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_state_goes_on(version):
    """To write a sample, keep the ``callbacks`` entry of ``part(keep_last=2, max_steps=4)``'s last checkpoint."""
    state = torch.load(SAMPLES / f"step_checkpoint_v{version}.pt", weights_only=True)
    checkpoint = gk.StepCheckpoint(2, state["dirpath"], keep_last=2)
    checkpoint.load_state_dict(state)
    assert checkpoint.loss_history["step"] == [1, 2, 3, 4]
    assert checkpoint.last_model_path == f"{state['dirpath']}/iter_4.ckpt"
    assert {key: checkpoint.state_dict()[key] for key in ("files", "updates")}.items() <= state.items()


def test_a_run_of_version_2_prunes_its_own_files_and_no_others():
    part(keep_last=2, max_steps=4)
    for path in Path("saved").iterdir():
        checkpoint = torch.load(path, weights_only=True)
        state = torch.load(SAMPLES / "step_checkpoint_v2.pt", weights_only=True)
        state.update(dirpath=os.path.realpath("saved"), **{"run": "another"} if "2" in path.name else {})
        checkpoint["callbacks"]["StepCheckpoint{'every_n_steps': 2}"] = state
        torch.save(checkpoint, path)
    os.utime("saved/iter_2.ckpt", (0, 0))
    part(keep_last=1, max_steps=6, ckpt="last")
    assert saved() == names(2, 6)


@pytest.mark.parametrize(
    "settings", [{"every_n_minutes": 0}, {"every_n_minutes": "soon"}, {"background": "perhaps"}, {"dirpath": __file__}]
)
def test_refuses_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        gk.StepCheckpoint(1, **settings)
    with pytest.raises(ValueError, match="at least one"):
        gk.StepCheckpoint(None)


@pytest.mark.slow
def test_background_saves_to_s3(s3):  # noqa: F811
    s3.mkdir("bucket")
    options = {"dirpath": "s3://bucket/run", "keep_last": 1, "background": True, "every": 4, "max_epochs": 2}
    parts = part(DiesBefore(4), **options), part(seed=1, ckpt="last", **options)
    assert_same(run(shuffled(), kit=False, max_epochs=2), *parts)
    assert s3.ls("bucket/run", refresh=True) == ["bucket/run/iter_10.ckpt"]


@pytest.mark.slow
def test_another_save_to_s3_during_a_background_upload(s3):  # noqa: F811
    uploading, other_is_saved = threading.Event(), threading.Event()
    upload = type(s3)._pipe_file

    async def slow_upload(self, path, *args, **kwargs):
        if "iter_" in path:
            uploading.set()
            await asyncio.to_thread(other_is_saved.wait, 30)
        return await upload(self, path, *args, **kwargs)

    class SavesMeanwhile(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 2:
                assert uploading.wait(30)
                trainer.save_checkpoint("s3://both/other.ckpt", weights_only=False)
                other_is_saved.set()

    s3.mkdir("both")
    type(s3).clear_instance_cache()  # an instance keeps the methods that it was made with
    with patch.object(type(s3), "_pipe_file", slow_upload):
        part(SavesMeanwhile(), dirpath="s3://both", background=True, max_steps=3)
    assert s3.ls("both", refresh=True) == ["both/iter_2.ckpt", "both/iter_3.ckpt", "both/other.ckpt"]
