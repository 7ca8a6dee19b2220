"""What the live view costs in a real Jupyter kernel, for a small model that logs every step.

python benchmarks/live.py [--seconds 12]
"""

import argparse

import nbformat
from nbclient import NotebookClient

CELL = """
import tempfile, time, warnings
import lightning as L, pandas, torch
import lightning_gradkit as gk
from lightning_gradkit.live import LiveView

warnings.simplefilter("ignore")

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))

    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def timed(method):
    def call(*args, **kwargs):
        start = time.perf_counter()
        method(*args, **kwargs)
        inside.append(time.perf_counter() - start)
    return call

LiveView._take = timed(LiveView._take)
LiveView.on_train_batch_end = timed(LiveView.on_train_batch_end)
for live in (False, True, True, False):
    inside = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            callbacks=[gk.GradKit(live=live, dirpath=folder)], max_time={"seconds": SECONDS}, log_every_n_steps=1,
            logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(1000, 128, 64), batch_size=None))
        seconds = time.perf_counter() - start
    print(f"live={live}: {1000 * seconds / trainer.global_step:.2f} ms a step, {sum(inside) / seconds:.1%} in the view")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=12, help="of each of the four runs")
    cell = nbformat.v4.new_code_cell(CELL.replace("SECONDS", str(parser.parse_args().seconds)))
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=600).execute()
    for output in cell.outputs:
        for line in output.get("text", "").splitlines():
            if line.startswith("live="):
                print(line)


if __name__ == "__main__":
    main()
