import json
import math
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import lightning_gradkit as gk
from lightning_gradkit.__main__ import main
from tests.records.test_run_recorder import fit
from tests.report.runs import Probe, Regression, fail_at, write_record
from tests.report.test_page import NAME, Page
from tests.support.trainers import make_trainer


class Tuned(Regression):
    def __init__(self, lr, optim=None, width=8, before_step=None):
        super().__init__(before_step)
        self.save_hyperparameters(ignore="before_step")

    def training_step(self, batch, batch_idx):
        self.log("score", self.hparams.lr * self.global_step)
        return super().training_step(batch, batch_idx)


def curves(figure):
    return {
        ax.get_title("left"): {line.get_label(): line.get_ydata().tolist() for line in ax.lines} for ax in figure.axes
    }


def test_a_sweep_has_one_row_a_run():
    for lr in (1.0, 2.0):
        model = Tuned(lr, {"beta": lr / 4, "eps": 1})
        fit(4, Probe(lr), gk.RunRecorder(), model=model, logger=pl.loggers.CSVLogger("."))
    with pytest.raises(RuntimeError, match="luck"):
        model = Tuned(4.0, {"beta": 0.5, "eps": 1}, before_step=fail_at(2))
        fit(4, Probe(3.0), gk.RunRecorder(name="bold"), model=model, logger=pl.loggers.CSVLogger("."))
    runs = gk.load_runs(".")
    assert runs.table.drop(columns="path").to_dict("list") == {
        "name": ["version_0", "version_1", "bold"],
        "status": ["finished", "finished", "failed"],
        "step": [3, 3, 1],
        "diverged": [False] * 3,
        "lr": [1, 2, 4],
        "optim.beta": [0.25, 0.5, 0.5],
        "loss/mean": [1, 2, 3],
        "loss/mean (best)": [1, 2, 3],
        "loss/mean (best step)": [0, 0, 0],
        "score": [3, 6, 4],
        "findings": ["", "", "failed"],
    }
    assert runs["bold"] is runs[2] and gk.load_run(runs.table["path"][1]).hparams == runs[1].hparams
    drawn = curves(runs.plot(["score"]))
    assert list(drawn) == ["score"] and list(drawn["score"].values()) == [[0, 1, 2, 3], [0, 2, 4, 6], [0, 4]]
    assert next(iter(drawn["score"])) == "version_0, lr=1.0, optim.beta=0.25"
    assert list(curves(runs.plot())) == ["loss/mean", "score"]


def test_a_resumed_run_is_one_row_wherever_it_went_on_and_named_branches_are_two():
    fit(4, Probe(1.0), gk.RunRecorder(), logger=pl.loggers.CSVLogger("all"), save_every=2)
    fit(6, Probe(2.0), gk.RunRecorder(), logger=pl.loggers.CSVLogger("all"), resume=4, save_every=6)
    fit(8, Probe(3.0), gk.RunRecorder("all/moved"), resume=6)
    (run,) = gk.load_runs("all")
    assert run.metrics["loss/mean"].tolist() == [1, 1, 1, 1, 2, 2, 3, 3]
    for name in ("left", "right"):
        fit(3, Probe(), gk.RunRecorder("branches", name=name), resume=2)
    assert gk.load_runs("branches").table["name"].tolist() == ["left", "right"]


def test_unnamed_runs_are_named_by_what_differs_in_their_paths():
    for job in ("0", "1"):
        write_record(f"multirun/2026-01-01/10-00/{job}/lightning_logs/version_0/gradkit", [0], {"loss/mean": [1]})
    assert gk.load_runs(".").table["name"].tolist() == ["0", "1"]
    folder = write_record("flat", [0], {"loss/mean": [1]}).parent
    shutil.copytree(folder, "flat/copy")
    assert set(gk.load_runs("flat").table["name"]) == {folder.name, "copy"}


def test_a_metric_that_ended_as_nan_is_not_ranked_by_its_last_good_value():
    write_record("all/a", [0, 1], {"val_loss": [0.1, math.nan]})
    write_record("all/b", [0, 1], {"val_loss": [0.5, None]})
    runs = gk.load_runs("all")
    assert runs.table.sort_values("val_loss")[["name", "findings"]].values.tolist() == [
        ["b", ""],
        ["a", "nonfinite_metric"],
    ]
    assert "NaN" in Page(runs._repr_html_()).text


def test_a_mean_loss_that_ended_as_nan_is_not_ranked_by_its_last_good_value():
    good = {"loss/mean": [0.1, None], "loss/validation": [0.1, None]}
    write_record("all/a", [0, 1], good | {"loss/nonfinite": [0, 1], "loss/validation_nonfinite": [0, 4]})
    write_record("all/b", [0, 1], good | {"loss/nonfinite": [1, 1], "loss/validation_nonfinite": [0, None]})
    table = gk.load_runs("all").table
    assert table[list(good)].isna().values.tolist() == [[True, True], [False, False]]


def test_a_run_that_blew_up_does_not_flatten_the_others():
    for place, (last, rate) in enumerate([(1, 1e-5), (2, 1e-3), (1e30, 1)]):
        write_record(f"all/{place}", [0, 1 + place], {"loss/mean": [3, last], "lr/group0": [rate] * 2})
    figure = gk.load_runs("all").plot()
    figure._repr_png_()
    losses, rates = figure.axes
    assert losses.get_title("left") == "loss/mean (1 off the scale)" and all(
        each.get_visible() for each in losses.lines
    )
    assert losses.get_ylim() == pytest.approx((1, 3), abs=0.2) and losses.get_xlim()[1] > 3
    assert rates.get_ylim()[1] > 1


def test_a_part_that_cannot_be_opened_costs_only_itself():
    first = write_record("all/a", [0], {"loss/mean": [1]})
    first.with_name(first.name.replace("00000.jsonl", "00001.jsonl")).mkdir()
    with pytest.warns(gk.GradKitWarning, match="00001.jsonl cannot be read"):
        assert gk.load_runs("all").table["loss/mean"].tolist() == [1]


def test_hyperparameters_keep_their_values_and_never_replace_a_column():
    seed = 2**62 + 1
    write_record("all/a", [0], {"lr": [0.5]}, hparams={"name": "vit", "lr": 1e-3, "seed": seed, "same": math.nan})
    write_record("all/b", [0], {"lr": [0.7]}, hparams={"name": "cnn", "lr": 1.00001e-3, "same": math.nan})
    runs = gk.load_runs("all")
    row = runs.table.iloc[0]
    assert row[["name", "hparams.name", "lr", "lr (last)", "seed"]].tolist() == ["a", "vit", 1e-3, 0.5, seed]
    assert "same" not in runs.table and "0.00100001" in Page(runs._repr_html_()).text


def test_of_many_runs_the_ten_best_get_a_colour():
    for place in range(12):
        write_record(f"all/run{place}", [0, 1], {"val_loss": [20, 12 - place]})
    figure = gk.load_runs("all").plot("val_loss")
    assert len(figure.axes[0].lines) == 12
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == [*(f"run{place}" for place in range(11, 1, -1)), "2 other runs"]


def test_a_run_that_cannot_be_read_costs_only_itself():
    write_record("all/good", [0], {"loss/mean": [1]})
    write_record("all/empty", [], {}).write_text("")
    write_record("all/future", [], {}).write_text(
        json.dumps({"type": "header", "format": "lightning_gradkit.run", "version": 99}) + "\n"
    )
    with pytest.warns(gk.GradKitWarning, match="One run is left out") as warned:
        runs = gk.load_runs("all")
    assert len(runs) == 1 and len(warned) == 2 and runs._repr_html_().count("One run is left out") == 2
    with pytest.warns(gk.GradKitWarning), pytest.raises(ValueError, match="None of the run records"):
        gk.load_runs("all/future")
    Path("nothing").mkdir()
    with pytest.raises(FileNotFoundError, match="no run record"):
        gk.load_runs("nothing")


def test_the_compare_command_writes_one_page_in_which_text_stays_text(capsys):
    finding = {"step": 0, "kind": "finding", "message": NAME, "details": {"check": NAME}}
    write_record("<i>/a", [0], {NAME: [1]}, [finding], name=NAME, hparams={NAME: NAME, "shared": NAME})
    write_record("<i>/b", [], {}, hparams={"shared": NAME})
    main(["compare", "<i>"])
    assert "2 run(s) is in compare.html" in capsys.readouterr().out
    page = Page(Path("compare.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "i", "link"} and len(page.links) == 1
    assert page.text.count(NAME) >= 7


def test_a_link_to_a_run_is_no_second_run():
    for number in range(2):
        write_record(f"all/version_{number}/gradkit", [0], {"loss/mean": [1]}).parent.rename(
            f"all/version_{number}/gradkit/run{number}"
        )
    Path("all/latest").symlink_to("version_1")
    Path("all/version_0/up").symlink_to("..")
    assert gk.load_runs("all").table["name"].tolist() == ["version_0", "version_1"]


def write_sweep(**job):
    courses = {"slow": [9, 6, 5, 4], "early": [5, 2, 3, 6], "wild": [1, math.nan, math.nan, math.nan]}
    for (name, course), rate in zip(courses.items(), (0.0003, 0.01, 0.9), strict=True):
        columns = {
            "val_loss": course,
            "train_loss": course,
            "val_acc": [0.1, 0.2, 0.1, 0.9 - rate],
            "lr/max": [rate] * 4,
        }
        hparams = {"betas": [0.9, 0.99995 if name == "early" else 0.9], "depth": 2}
        write_record(f"all/{name}", [9, 19, 29, 39], columns, name=f"{name} {rate}", hparams=hparams, job=job)
    return gk.load_runs("all")


def test_the_page_starts_with_the_best_run_and_a_diverged_one_does_not_compete():
    runs = write_sweep()
    text = " ".join(Page(runs._repr_html_()).text.split())
    assert text.startswith("Best run: early 0.01, with the lowest val_loss: 2 at step 19 Its last value is 6.")
    assert "Its settings: learning rate = 0.01, betas = [0.9, 0.99995]." in text
    assert text.index("slow 0.0003") < text.index("wild 0.9 diverged") and "learning rate=" not in text
    row = runs.table.set_index("name").loc["early 0.01"]
    assert row[["val_loss", "val_loss (best)", "val_loss (best step)", "val_acc (best)"]].tolist() == [6, 2, 19, 0.89]
    assert runs.comparison.default_keys()[:2] == ["val_loss", "val_acc"]


def test_runs_are_ranked_by_what_they_monitored(capsys):
    write_sweep(monitor={"key": "val_acc", "mode": "max"})
    main(["compare", "all"])
    assert capsys.readouterr().out.startswith("Best run: slow 0.0003, with the highest val_acc: 0.8997 at step 39.")


@pytest.mark.parametrize(("saved_at", "name"), [(2, "base"), (4, "tune")])
def test_a_finished_run_is_still_itself_after_a_branch_from_its_checkpoint(saved_at, name):
    fit(4, Probe(1.0), gk.RunRecorder(name="base"), logger=pl.loggers.CSVLogger("all"), save_every=2)
    fit(6, Probe(2.0), gk.RunRecorder(name=name), logger=pl.loggers.CSVLogger("all"), resume=saved_at)
    losses = [[1] * 4, [1] * saved_at + [2] * (6 - saved_at)]
    assert [run.metrics["loss/mean"].tolist() for run in gk.load_runs("all")] == losses
    assert [gk.load_run(f"all/lightning_logs/version_{i}").metrics["loss/mean"].tolist() for i in (0, 1)] == losses


def test_a_sweep_without_saved_hyperparameters_still_shows_the_rate_and_follows_the_monitor():
    class Plain(Regression):
        def training_step(self, batch, batch_idx):
            self.log("merit", self.rate)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.rate)

    for rate in (0.01, 0.03):
        model = Plain()
        model.rate = rate
        stop = pl.callbacks.EarlyStopping("merit", mode="max")
        make_trainer(gk.RunRecorder("all", name=str(rate)), stop, max_steps=2).fit(model)
    runs = gk.load_runs("all")
    assert runs.table["learning rate"].tolist() == [0.01, 0.03]
    assert "Best run: 0.03, with the highest merit" in runs._repr_html_()


def test_a_lesser_rate_and_the_precision_set_a_run_apart():
    for name, rate, precision, loss in (("a", 1e-5, "32-true", 2), ("b", 1e-4, "bf16-mixed", 1)):
        optimizers = [{"class": "AdamW", "groups": [{"lr": rate}, {"lr": 0.01}]}]
        job = {"precision": precision}
        write_record(f"all/{name}", [9], {"val_loss": [loss]}, lr=0.01, optimizers=optimizers, job=job)
    assert "Its settings: rates by group = [0.0001, 0.01], precision = bf16-mixed." in gk.load_runs("all")._repr_html_()


def test_a_crash_that_a_resume_has_made_good_is_no_finding():
    with pytest.raises(RuntimeError, match="luck"):
        fit(6, Probe(), gk.RunRecorder("out"), model=Regression(fail_at(3)), save_every=2)
    fit(6, Probe(), gk.RunRecorder("out"), resume=2)
    run = gk.load_run("out")
    assert run.findings.empty and run.attempts["status"].tolist() == ["failed", "finished"]


@pytest.mark.parametrize("last", [1e6, math.inf])
def test_a_run_that_blew_up_at_its_very_end_does_not_win_with_an_earlier_value(last):
    for name, course in (("steady", [3, 2, 1]), ("late", [3, 0.5, last])):
        write_record(f"all/{name}", [9, 19, 29], {"val_loss": course, "loss/mean": [3, 2, 2]}, name=name)
    runs = gk.load_runs("all")
    assert runs["late"].diverged and "Best run: steady" in runs._repr_html_()


def test_another_optimizer_is_one_difference():
    for name, group in (("SGD", {"momentum": 0}), ("Adam", {"betas": [0.9, 0.999]})):
        write_record(f"all/{name}", [9], {"val_loss": [1]}, optimizers=[{"class": name, "groups": [group]}])
    assert gk.load_runs("all").comparison.setting_names == ["optimizer"]


def test_one_file_is_a_sweep_of_one_run():
    write_record("all/a", [0], {"loss/mean": [1]})
    file = write_record("all/b", [0], {"loss/mean": [2]})
    assert gk.load_runs(file).table["loss/mean"].tolist() == [2]


def test_long_names_stay_inside_the_figure():
    for index, word in enumerate(("warmup", "momentum", "dropout")):
        fit(4, Probe(1.0), gk.RunRecorder("runs", name=f"{word}_{index}_" * 6))
    figure = gk.load_runs("runs").plot()
    figure.savefig("sweep.png")
    legend = figure.legends[0].get_window_extent()
    assert 0 < legend.x0 < legend.x1 < figure.bbox.x1


def test_a_heatmap_leaves_room_for_the_last_marker():
    fit(6, gk.GradKit(dirpath="runs"))
    figure = gk.load_run("runs").plot()
    figure.savefig("run.png")
    assert any(ax.child_axes for ax in figure.axes)  # the heatmap's colour bar
    assert figure.axes[0].get_xlim()[1] > 5
