"""The pickles of releases 0.2.0 and 0.3.0 that name the precision plugins' helpers, and today's."""

import lzma
import pickle
import re
from pathlib import Path

import pytest
import torch

import lightning_gradkit as gk
from tests.support.pickled import SIDES, loader
from tests.support.versions import LOADS_STORED_TRAINERS

from .models import assert_equal
from .pickled import inside_a_step, pickles_of


def read(sample):
    if not LOADS_STORED_TRAINERS:
        pytest.skip("this torch cannot read its own objects in the sample")
    path = Path(__file__).parents[1] / f"samples/precision_pickles_{sample}.xz"
    return pickle.loads(lzma.decompress(path.read_bytes()))


@pytest.fixture(params=["v1/lightning", "v1/pytorch_lightning", "0_3_0/lightning", "today/lightning"])
def written(request):
    sample, package = request.param.split("/")
    return SIDES[package], pickles_of(package) if sample == "today" else read(sample)[package]


def test_they_load_whole_and_train(written):
    side, entries = written
    fsdp = pickle.loads(entries["fsdp"])
    assert (type(fsdp), fsdp.precision, fsdp.scaler.get_scale()) == (side.kit.SyncedFSDPPrecision, "16-mixed", 256)

    plugin, model, masters = pickle.loads(entries["kept"])
    assert_equal(plugin.state_dict()["masters"], masters)
    assert model.net(next(iter(loader()))[0].bfloat16()).dtype is torch.bfloat16
    side.fit([], model, steps=1, plugins=[plugin], accumulate_grad_batches=3)
    assert model.net[2].weight.dtype is torch.float32

    for moment in ("during", "after"):
        plugin, model, optimizer, masters = pickle.loads(entries[f"optimizer/{moment}"])
        expected = {name: master + 2**-14 for name, master in masters.items()}
        optimizer.eval()
        assert_equal(plugin.state_dict()["masters"], expected)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad()
        optimizer.step()
        assert_equal(plugin.state_dict()["masters"], expected)
        side.fit([], model, steps=1, plugins=[plugin])


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("sample", ["0_3_0", "today"])
def test_a_trainer_that_was_pickled_inside_a_step_trains_on(sample, compact):
    if read("0_3_0")["version"] != SIDES["lightning"].pl.__version__:
        pytest.skip("a Trainer trains on only in the release of Lightning that wrote it")
    trainer, masters = pickle.loads(
        inside_a_step(compact) if sample == "today" else read(sample)["inside_a_step"][compact]
    )
    assert_equal(gk.fp32_state_dict(trainer), masters)
    trainer.fit(trainer.lightning_module, loader())
    assert trainer.global_step == 3
    assert {parameter.dtype for parameter in trainer.lightning_module.parameters()} == {torch.bfloat16}
    assert not torch.equal(gk.fp32_state_dict(trainer)["net.0.weight"], masters["net.0.weight"])


def test_todays_name_no_module_of_the_precision_plugins():
    assert not re.findall(rb"lightning_gradkit\.precision[\w.]*", b"".join(pickles_of("lightning").values()))
