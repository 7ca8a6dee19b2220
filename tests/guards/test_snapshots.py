"""What a snapshot holds, and the memory that it may take."""

import copy
import logging
import math
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as gk
from lightning_gradkit.core import host_memory
from tests.guards.runs import rollbacks
from tests.support.faults import Ruin, States, adamw
from tests.support.models import Manual, Regression, batch_loss, make_batches
from tests.support.trainers import fit
from tests.support.versions import torchao_optimizers


def plain(value):
    """A deep copy, with tensor subclasses as their parts."""
    if hasattr(value, "__tensor_flatten__"):
        return {name: getattr(value, name).clone() for name in value.__tensor_flatten__()[0]}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if not isinstance(each, str | None)}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else copy.deepcopy(value)


class OwnStates(States):
    """By the optimizers' own ``state_dict``."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.after[batch_idx] = plain([module.state_dict(), trainer.optimizers[0].state_dict()])


class TwoPasses(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.manual_backward(loss := batch_loss(self.net, batch))
            return loss

        self.optimizers().zero_grad()
        closure()
        self.optimizers().step(closure=closure)


class ScheduleFree(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        if not batch_idx:
            self.trainer.optimizers[0].train()


def build(name):
    if name == "8-bit":
        kind = torchao_optimizers().Adam8bit
        return Regression(nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)), kind)
    if name == "schedule-free":
        return ScheduleFree(optimizer=partial(pytest.importorskip("schedulefree").AdamWScheduleFree, lr=0.01))
    library = pytest.importorskip("pytorch_optimizer")
    if name == "SAM":
        return TwoPasses(optimizer=partial(library.SAM, base_optimizer=torch.optim.AdamW, lr=0.01))
    return Regression(optimizer=lambda parameters: library.Lookahead(adamw(parameters), k=7))


@pytest.mark.filterwarnings("error:A rollback cannot restore", "error:Rollback could not")
@pytest.mark.parametrize("name", ["Lookahead", "SAM", "schedule-free", "8-bit"])
def test_the_state_of_wrapped_and_quantized_optimizers_returns(name, monkeypatch):
    model = build(name)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # torchao's step
    _, incidents = fit(model, make_batches(52), gk.Rollback(), states := OwnStates(), Ruin(21))
    (rollback,) = rollbacks(incidents)
    assert (rollback.step, rollback.details["to_step"]) == (49, 19)
    if name == "SAM":  # its snapshot is of the nearby weights at which it takes the step's gradient
        torch.testing.assert_close(states.after[49][0], states.after[18][0], rtol=0, atol=0.05)
    else:
        torch.testing.assert_close(states.after[49], states.after[18], rtol=0, atol=0)


def test_a_schedule_free_optimizer_goes_on_from_a_snapshot_in_evaluation_mode():
    model = build("schedule-free")
    _, incidents = fit(model, make_batches(14), gk.Rollback(), Ruin(2, factor=math.nan))
    assert [incident.details["to_step"] for incident in rollbacks(incidents)] == [0]
    assert model.net[0].weight.isfinite().all()


def test_state_in_attributes_returns_and_state_out_of_reach_is_named_at_once():
    class Hidden:
        def __init__(self):
            self.moment = torch.zeros(3)

    class Own(torch.optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.01)
            self.count = 0
            self.sums = [torch.zeros(())]
            self.helper = Hidden()

        def step(self, closure):
            super().step(closure)
            self.count += 1
            self.sums[0] += 1

    with pytest.warns(gk.GradKitWarning, match=r"cannot restore the tensors in Own\.helper"):
        trainer, _ = fit(Regression(optimizer=Own), make_batches(24), gk.Rollback(), Ruin(21, factor=math.nan))
    assert trainer.optimizers[0].count == trainer.optimizers[0].sums[0] == 19


@pytest.mark.parametrize("by_flag", [True, False])
def test_frozen_weights_take_no_room(by_flag, caplog, monkeypatch):
    model = Regression()
    model.configure_optimizers = lambda: adamw(model.net.parameters())
    model.base = nn.Embedding(2**10, 2**10).requires_grad_(not by_flag)
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    with caplog.at_level(logging.INFO):
        fit(model, make_batches(12), rollback := gk.Rollback())
    assert f"{12 * sum(p.numel() for p in model.net.parameters()) / 1024:.1f} KiB" in caplog.text
    assert "base.weight" not in rollback.state_dict()["snapshot"]["weights"]


@pytest.mark.parametrize("plugins", [list, lambda: [gk.MasterWeightsPrecision("bf16-true")]])
def test_weights_that_thaw_after_a_snapshot_return_to_their_frozen_values(plugins):
    class Thawing(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(batch_idx >= 20)

    model = Thawing(optimizer=adamw)
    model.net[0].requires_grad_(False)
    _, incidents = fit(model, make_batches(52), gk.Rollback(), states := States(), Ruin(21), plugins=plugins())
    (rollback,) = rollbacks(incidents)
    torch.testing.assert_close(states.after[rollback.step]["weights"], states.after[18]["weights"], rtol=0, atol=0)
    assert (model.net[0].weight - states.after[18]["weights"][0]).abs().max() < 0.1


def test_a_frozen_teacher_that_follows_the_model_returns_with_it():
    class Distilling(Regression):
        def __init__(self):
            super().__init__(optimizer=adamw)
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return batch_loss(self.net, batch) + 0.1 * (self.net(batch[0]) - self.teacher(batch[0])).square().mean()

    class Follow(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            for ours, theirs in zip(module.teacher.parameters(), module.net.parameters(), strict=True):
                ours.data.lerp_(theirs.data, 0.1)

    model = Distilling()
    _, incidents = fit(model, make_batches(25), gk.Rollback(), Follow(), Ruin(10, factor=math.nan))
    assert len(rollbacks(incidents)) == 1
    assert all(parameter.isfinite().all() for parameter in model.parameters())


CGROUPS = {
    "a container": (
        "0::/",
        {"memory.max": 9000, "memory.current": 8900, "memory.stat": "anon 1\nactive_file 900\ninactive_file 24"},
    ),
    "a job above the task": (
        "0::/job/task",
        {
            "job/memory.max": 2024,
            "job/memory.current": 1000,
            "job/task/memory.max": "max",
            "job/task/memory.current": 9,
        },
    ),
    "version 1, seen from inside": (
        "5:cpu:/x\n4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 1124, "memory/memory.usage_in_bytes": 100},
    ),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_memory_check_sees_a_control_groups_limit(case, tmp_path, monkeypatch):
    membership, files = CGROUPS[case]
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    with pytest.raises(RuntimeError, match=r"this container or job has 1\.0 KiB left"):
        fit(Regression(optimizer=adamw), make_batches(1), gk.Rollback())


@pytest.mark.parametrize("variables", [{"MEM_PER_NODE": "10"}, {"MEM_PER_CPU": "5", "CPUS_ON_NODE": "2"}])
def test_the_memory_check_sees_what_slurm_granted(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(RuntimeError, match="this SLURM job has"):
        fit(Regression(), make_batches(1), gk.Rollback())
    for name in variables:
        monkeypatch.setenv(f"SLURM_{name}", "0")  # the whole node
    fit(Regression(), make_batches(1), gk.Rollback())


def test_the_size_is_stated_and_checked_and_constant_buffers_can_be_left_out(monkeypatch, caplog):
    model = Regression(optimizer=adamw)
    model.register_buffer("table", torch.zeros(2**10, 2**10))
    with caplog.at_level(logging.INFO):
        monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
        monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
        fit(model, make_batches(1), gk.Rollback())
    assert "4.0 MiB" in caplog.text
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(RuntimeError, match=r"needs 4.0 MiB of host memory.*exclude"):
        fit(model, make_batches(1), gk.Rollback())
    fit(model, make_batches(1), gk.Rollback(exclude="table"))


@pytest.mark.filterwarnings("error:A rollback cannot restore")
def test_compact_masters_return_and_are_not_said_to_be_out_of_reach():
    plugin = gk.MasterWeightsPrecision(compact=True)
    callbacks = [gk.Rollback(), states := States(), Ruin(21, factor=math.nan)]
    _, incidents = fit(Regression(optimizer=adamw), make_batches(25), *callbacks, plugins=plugin)
    states.assert_returned(incidents)


PRECISIONS = {
    "fp32": lambda: None,
    "masters": gk.MasterWeightsPrecision,
    "compact": partial(gk.MasterWeightsPrecision, compact=True),
}


@pytest.mark.parametrize(
    ("before", "after", "to_step"),
    [("fp32", "compact", 22), ("compact", "masters", 22), ("masters", "fp32", 22), ("compact", "compact", 19)],
)
def test_a_snapshot_of_another_precision_gives_way_to_the_resumed_weights(before, after, to_step):
    batches = make_batches(22)
    trainer, _ = fit(Regression(optimizer=adamw), batches, gk.Rollback(), plugins=PRECISIONS[before]())
    trainer.save_checkpoint("saved.ckpt")
    model = Regression(optimizer=adamw)
    options = {"ckpt_path": "saved.ckpt", "max_epochs": 2, "plugins": PRECISIONS[after]()}
    _, incidents = fit(model, batches, gk.Rollback(), Ruin(1, factor=math.nan), **options)
    assert [incident.details["to_step"] for incident in rollbacks(incidents)] == [to_step]
    assert all(parameter.isfinite().all() for parameter in model.parameters())
