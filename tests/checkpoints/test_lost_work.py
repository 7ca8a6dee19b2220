"""Branches, ruined weights, silent storage, secrets, and checkpoints that would not open."""

import io
import itertools
import math
import os
import pickle
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

import lightning_gradkit as gk
from lightning_gradkit.engine import checkpoint_files
from lightning_gradkit.engine.coordinator import status_of
from tests.checkpoints.test_preemption import DDP, Signal, evicted
from tests.checkpoints.test_saving import holding, part
from tests.checkpoints.test_step_checkpoint import DiesBefore, names, saved
from tests.resume.test_resume_on_ranks import FSDP2, Sharded
from tests.support.resuming import Noisy, run, shuffled
from tests.support.storage import Bucket, like_a_mounted_bucket
from tests.support.trainers import Incidents, Rows, make_trainer
from tests.support.versions import fully_shard


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_gradkit.storage.outages._PAUSES", (0, 0))
    return f"bucket://{tmp_path.parent.name}-{tmp_path.name}"


def said(result, words):
    return [text for text in result.warnings if words in text]


def start_of(result):
    return result.trainer.ckpt_path and os.path.basename(result.trainer.ckpt_path)


class SeesBranch(pl.Callback):
    def on_train_start(self, trainer, module):
        self.branched = status_of(trainer).branched


@pytest.mark.parametrize("folder", ["saved", "elsewhere"])
def test_going_back_is_a_run_of_its_own_and_going_on_is_not(folder):
    part(max_steps=6, keep_last=3)
    before = {path: path.read_bytes() for path in Path("saved").iterdir()}
    part(back := SeesBranch(), dirpath=folder, keep_last=1, max_steps=6, ckpt="saved/iter_2.ckpt")
    resumed = part(on := SeesBranch(), dirpath=folder, keep_last=1, max_steps=8, ckpt="last")
    assert (back.branched, on.branched) == (True, False)
    assert start_of(resumed) == ("iter_6-v1.ckpt" if folder == "saved" else "iter_6.ckpt")
    assert {path: path.read_bytes() for path in before} == before
    assert saved(folder) - {path.name for path in before} == names(8)


def test_going_back_to_a_run_that_went_on_in_another_folder_leaves_its_record():
    part(DiesBefore(4), gk.RunRecorder("records"))
    for folder, runs in (("second", 1), ("third", 2)):
        part(gk.RunRecorder("records"), dirpath=folder, max_steps=6, ckpt="saved/iter_4.ckpt")
        assert len({path.parent for path in Path("records").rglob("*.jsonl")}) == runs


@pytest.mark.parametrize(("ending", "kept"), [({"max_steps": 6}, (4, 6)), ({"max_epochs": 1}, (4, 5)), ({}, (6,))])
def test_a_fine_tune_leaves_a_finished_runs_files_and_a_resume_prunes(ending, kept):
    part(DiesBefore(7), keep_last=2, **ending)
    part(DiesBefore(8), keep_last=1, ckpt=f"saved/iter_{kept[-1]}.ckpt")
    part(keep_last=1, max_steps=10, ckpt="last")
    assert saved() == names(*kept, 10)


class Ruins(pl.Callback):
    def __init__(self, step, name, rank=0):
        self.step, self.name, self.rank = step, name, rank

    def on_train_batch_start(self, trainer, module, *args):
        if trainer.global_step == self.step and trainer.global_rank == self.rank:
            tensor = getattr(module.net[0], self.name).detach()
            getattr(tensor, "_local_tensor", tensor).fill_(math.nan)


class Masked(Noisy):
    def __init__(self):
        super().__init__()
        self.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]), requires_grad=False)
        self.net[0].register_buffer("statistic", torch.zeros(2))


@pytest.mark.parametrize(("name", "last"), [("weight", "iter_2.ckpt"), ("statistic", "iter_6.ckpt")])
def test_the_newest_finite_weights_are_kept_beside_a_mask_of_minus_infinity(name, last):
    options = {"model": Masked, "keep_last": 1, "max_steps": 6}
    part(Ruins(2, name), pl.callbacks.ModelCheckpoint("best", save_last=True, save_top_k=0), **options)
    assert saved() == names(2, 6)
    resumed = part(*([pl.callbacks.ModelCheckpoint("best")] if name == "weight" else []), ckpt="last", **options)
    assert start_of(resumed) == last
    assert bool(said(resumed, "not finite")) == (name == "weight")


def test_a_nan_in_another_ranks_shard_counts(two_ranks):
    def case():
        part(Ruins(2, "bias", rank=1), model=Sharded, keep_last=1, max_steps=3, **FSDP2)

    two_ranks.run(case)
    assert saved() == names(2, 3)


@pytest.mark.parametrize("request_kind", ["list", "read", "download"])
def test_last_waits_for_a_bucket_and_then_refuses(bucket, monkeypatch, request_kind):
    part(dirpath=bucket, max_steps=4)
    requests = itertools.count()
    monkeypatch.setattr(Bucket, "fails", lambda kind: kind == request_kind and next(requests) < 2)
    resumed = part(dirpath=bucket, ckpt="last", max_steps=4)
    assert start_of(resumed) == "iter_4.ckpt" and not said(resumed, "damaged")
    monkeypatch.setattr(Bucket, "fails", lambda kind: kind == request_kind)
    with pytest.raises(OSError, match=r"does not start.*503"):
        part(dirpath=bucket, ckpt="last", max_steps=4)


def test_an_entry_that_goes_during_the_listing_does_not_empty_the_folder(monkeypatch):
    part(max_steps=2)
    listing, errors = LocalFileSystem.ls, [FileNotFoundError("another job's draft")]

    def ls(filesystem, path, **options):
        if errors and path.endswith("saved"):
            raise errors.pop()
        return listing(filesystem, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", ls)
    assert start_of(part(ckpt="last", max_steps=2)) == "iter_2.ckpt"


def test_rank_zero_chooses_and_refuses_for_all_ranks(two_ranks):
    def case():
        part(max_steps=2, **DDP)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lightning_gradkit.storage.outages._PAUSES", ())
            if dist.get_rank():  # its view of the folder lags behind
                patch.setattr("lightning_gradkit.storage.paths.sizes_in", lambda folder: {})
            chosen = start_of(part(ckpt="last", max_steps=2, **DDP))
            patch.setattr(Bucket, "fails", lambda kind: dist.get_rank() == 0)
            with pytest.raises(OSError, match="503"):
                part(dirpath="bucket://ranks", ckpt="last", **DDP)
        return chosen

    assert two_ranks.run(case) == ["iter_2.ckpt"] * 2


def test_last_is_the_furthest_in_a_copy_that_has_lost_the_times():
    part(every=5, max_steps=10)
    os.utime("saved/iter_10.ckpt", (0, 0))  # it was copied first
    resumed = part(every=5, max_steps=10, ckpt="last")
    assert start_of(resumed) == "iter_10.ckpt" and not said(resumed, "last")


def test_last_stays_on_a_branch_from_the_newest_file_of_one_of_two_callbacks():
    def fit(*callbacks, **options):
        return part(*callbacks, gk.StepCheckpoint(4, "lasting"), every=1, **options)

    fit(DiesBefore(7))
    fit(DiesBefore(5), ckpt="lasting/iter_4.ckpt")
    assert start_of(fit(DiesBefore(5), ckpt="last")) == "iter_5-v1.ckpt"


def test_last_takes_lightnings_last_file_unless_it_is_cut():
    def fit(**options):
        return part(pl.callbacks.ModelCheckpoint("saved", save_last=True, save_top_k=0), max_steps=2, **options)

    fit()
    assert start_of(fit(ckpt="last")) == "last.ckpt"
    os.truncate("saved/last.ckpt", 500)
    assert start_of(fit(ckpt="last")) == "iter_2.ckpt"


@pytest.mark.filterwarnings("ignore:.*earlier run")
@pytest.mark.parametrize("named", ["saved/iter_2.ckpt", None])
def test_a_fit_that_failed_early_does_not_leave_its_last_to_the_next(named):
    class Unprepared(Noisy):
        def prepare_data(self):
            raise KeyError

    part(max_steps=4)
    trainer = make_trainer(gk.StepCheckpoint(2, "saved"), enable_checkpointing=True, max_steps=4)
    with pytest.raises(KeyError):
        trainer.fit(Unprepared(), shuffled()(), ckpt_path="last")
    trainer.fit(Noisy(), shuffled()(), ckpt_path=named)
    assert trainer.ckpt_path == named


def test_a_plugins_own_format_is_resumed_pruned_and_never_overwritten():
    class Pickles(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_bytes(pickle.dumps(checkpoint))

        def load_checkpoint(self, path, *args, **kwargs):
            return pickle.loads(Path(path).read_bytes())

    assert start_of(part(plugins=Pickles(), keep_last=1, max_steps=4, ckpt="last")) is None
    assert start_of(part(plugins=Pickles(), keep_last=1, max_steps=6, ckpt="last")) == "iter_4.ckpt"
    part(plugins=Pickles(), every=6, max_steps=6)
    assert saved() == {"iter_6.ckpt", "iter_6-v1.ckpt"}


@pytest.mark.parametrize("background", [False, True])
def test_a_mount_that_cannot_rename_keeps_its_checkpoints(monkeypatch, background):
    like_a_mounted_bucket(monkeypatch, "saved")
    assert not said(part(keep_last=2, max_steps=6, background=background), "failed")
    assert saved() == names(4, 6)
    assert start_of(part(ckpt="last", max_steps=6)) == "iter_6.ckpt"


def test_a_job_that_may_write_but_not_look_overwrites_nothing(bucket, monkeypatch):
    first = part(dirpath=bucket, max_steps=2).trainer.checkpoint_callback.last_model_path
    content = Bucket().cat_file(first)
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "fails", lambda kind: kind in ("read", "download"))
        second = part(dirpath=bucket, max_steps=2, seed=1).trainer.checkpoint_callback.last_model_path
    assert Bucket().cat_file(first) == content != Bucket().cat_file(second)


def test_a_plain_save_takes_a_free_name():
    trainer = run(shuffled(), max_steps=1).trainer
    written = [checkpoint_files.save(trainer, os.path.abspath("good.ckpt")) for _ in range(2)]
    assert list(map(os.path.basename, written)) == ["good.ckpt", "good-v1.ckpt"]


def test_no_password_is_stored_or_shown(bucket, monkeypatch):
    url = bucket.replace("://", "://bob:S3CR3T@")
    part(dirpath=url, keep_last=1, max_steps=2)
    resumed = part(dirpath=url, keep_last=1, max_steps=4, ckpt="last")
    assert resumed.trainer.checkpoint_callback.last_model_path == f"{url}/iter_4.ckpt"
    (content,) = Bucket().cat(bucket, recursive=True, on_error="omit").values()  # so the run knew its folder again
    assert b"S3CR3T" not in content + pickle.dumps(resumed.trainer.checkpoint_callback)
    monkeypatch.setattr(Bucket, "fails", lambda kind: kind == "write")
    failed = part(heard := Incidents(), dirpath=url, max_steps=2)
    assert heard.seen and "S3CR3T" not in repr([heard.seen, failed.warnings])


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_is_an_incident(background):
    Path("a_file").touch()
    part(heard := Incidents(), gk.RunRecorder("run"), dirpath="a_file/saved", max_steps=3, background=background)
    failed = [os.path.basename(each.details["path"]) for each in heard.seen if each.kind == "save_failed"]
    assert list(dict.fromkeys(failed)) == ["iter_2.ckpt", "iter_3.ckpt"]
    assert "save_failed" in set(gk.load_run("run").incidents["kind"])


@pytest.mark.parametrize("is_preempted", [False, True])
def test_the_last_save_is_made_again_after_a_short_outage(bucket, monkeypatch, is_preempted):
    writes = itertools.count()
    monkeypatch.setattr(Bucket, "fails", lambda kind: kind == "write" and next(writes) == 0)
    checkpoint = gk.StepCheckpoint(100, bucket, background=True)
    if is_preempted:
        evicted(Signal("on_after_backward", 3), checkpoint=checkpoint)
    else:
        run(shuffled(), checkpoint, kit=False, max_steps=3)
    assert checkpoint.last_model_path == f"{bucket}/iter_3.ckpt"


def test_a_logger_that_cannot_upload_ends_nothing():
    class Down(Rows):
        def after_save_checkpoint(self, callback):
            raise ValueError("the service is down")

    assert said(part(logger=Down(), max_steps=4), "the service is down")
    assert saved() == names(2, 4)


def test_a_first_save_that_does_not_read_back_has_failed(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda checkpoint, file: file.write(b"lost on the way"))
    result = part(heard := Incidents(), max_steps=2)
    assert {each.kind for each in heard.seen} == {"save_failed"}
    assert not result.trainer.checkpoint_callback.last_model_path and not saved()


@pytest.mark.skipif(not checkpoint_files.loads_weights_only(), reason="this Lightning loads anything")
def test_the_first_save_names_what_a_resume_would_refuse():
    assert not said(part(max_steps=2), "Lightning")
    (warning,) = said(part(model=holding(io.StringIO), dirpath="other", max_steps=4), "weights_only=False")
    assert "StringIO" in warning
    with pytest.raises(pickle.UnpicklingError):
        part(dirpath="other", ckpt="last")


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs safe_globals")
@pytest.mark.parametrize("background", [False, True])
def test_a_tensor_subclass_loads_as_torchaos_must(background):
    from torch.testing._internal.two_tensor import TwoTensor

    model = holding(lambda: TwoTensor(torch.ones(2), torch.ones(2)))
    with torch.serialization.safe_globals([TwoTensor]):
        assert not said(part(model=model, max_steps=2, background=background), "load")
        assert start_of(part(ckpt="saved/iter_2.ckpt", max_steps=2)) == "iter_2.ckpt"


def test_sharded_saves_refuse_a_url(two_ranks):
    def case():
        with pytest.raises(ValueError, match="cannot save to a URL"):
            part(model=Sharded, dirpath="memory://shards", **FSDP2)

    two_ranks.run(case)
    assert not os.listdir()


@pytest.mark.slow
def test_the_first_sharded_save_names_a_compiled_module_that_would_not_load(two_ranks):
    class Compiled(Noisy):
        def __init__(self, in_place=False):
            super().__init__()
            self.in_place = in_place

        def configure_model(self):
            if self.in_place:
                self.net.compile(backend="eager")
            else:
                self.net = torch.compile(self.net, backend="eager")
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def case():
        with torch.compiler.set_stance("force_eager"):
            first = part(model=Compiled, max_steps=2, **FSDP2)
            with pytest.raises(RuntimeError, match="_orig_mod"):
                part(model=Compiled, ckpt="last", **FSDP2)
            resumed = part(model=partial(Compiled, in_place=True), ckpt="last", max_steps=3, **FSDP2)
        return [len(said(each, "module.compile()")) for each in (first, resumed)], len(resumed.model.seen)

    assert two_ranks.run(case) == [([1, 0], 1), ([0, 0], 1)]
