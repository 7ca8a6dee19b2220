"""Drives a real JupyterLab in headless Chromium through both quick starts, a live view and a sweep.

make browser-check

It needs Chromium on the PATH, or its path in CHROMIUM. Everything stays on loopback. Look at the screenshots.
"""

import argparse
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
MILLISECONDS = 600_000
ODD_NAME = "<b>wide</b> $x$"
CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

MODEL = """
import time
import lightning as L, torch, torchmetrics
import lightning_gradkit as gk

class Classifier(L.LightningModule):
    def __init__(self, lr, pause=0.0, api_key="hunter2"):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def training_step(self, batch):
        time.sleep(self.hparams.pause)
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        return loss * float("nan") if self.global_step == 130 else loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"val_loss": torch.nn.functional.cross_entropy(logits, batch[1]), "val_acc": self.accuracy})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

def samples():
    inputs = torch.randn(1600, 16)
    return list(zip(inputs, inputs[:, :4].argmax(1)))

def train(model, epochs, **kit):
    pairs = samples()
    options = dict(logger=False, enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False)
    trainer = L.Trainer(callbacks=[gk.GradKit(**kit)], max_epochs=epochs, log_every_n_steps=10, **options)
    trainer.fit(model, torch.utils.data.DataLoader(pairs[:1280], 32), torch.utils.data.DataLoader(pairs[1280:], 160))
"""
LIVE = f"train(Classifier(3e-3, pause=0.03), 10, live=True, name={ODD_NAME!r}, dirpath='watched')"
SWEEP = """
for lr in (3e-4, 3e-3, 3e-2):
    train(Classifier(lr), 3, dirpath="sweep", name=f"lr={lr}")
"""
PROJECT = "model, loader = Classifier(3e-3), torch.utils.data.DataLoader(samples(), 16)"
README = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
END = "print('The', 'end')"
CELLS = [MODEL, LIVE, "gk.load_run('watched')", SWEEP, "gk.load_runs('sweep')", PROJECT, README, END]


@contextmanager
def jupyter_lab(folder):
    """Yields the address of a server that has its own settings, and looks nothing up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    private = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | private | {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT), "WANDB_MODE": "offline"}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--log-level=WARN"]
    settings = folder / ".CONFIG/lab/user-settings/@jupyterlab"
    for plugin, text in {
        "notebook-extension/tracker": '{"windowingMode": "none"}',
        "apputils-extension/notification": '{"fetchNews": "false"}',
    }.items():
        (settings / plugin).parent.mkdir(parents=True)
        (settings / f"{plugin}.jupyterlab-settings").write_text(text)
    server = subprocess.Popen(command, cwd=folder, env=environment)
    try:
        while not list((folder / ".RUNTIME").glob("jpserver-*.json")):
            if server.poll() is not None:
                sys.exit("JupyterLab did not start.")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}&reset"
    finally:
        server.terminate()
        server.wait(60)


def run_all(page, address):
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
    )
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")


def wait_for_end(page):
    outputs = page.locator(".jp-OutputArea-output")
    outputs.filter(has_text="The end").or_(outputs.filter(has_text="Traceback")).first.wait_for()
    assert not outputs.filter(has_text="Traceback").count(), outputs.last.inner_text()


def check_quick_start(page, output):
    wait_for_end(page)
    report = page.locator("div.gradkit").first
    expect(report).to_contain_text("Diagnosis")
    report.screenshot(path=output / "quick_start_report.png")


def check_live_view_and_sweep(page, output):
    view = page.locator(".gradkit-live")
    expect(view).to_contain_text("val_loss", timeout=MILLISECONDS)
    early = view.inner_text()
    assert "training" in early, "The view appeared only after the fit."
    expect(view).to_contain_text("non-finite", timeout=MILLISECONDS)
    page.locator(".jp-Cell", has=view).scroll_into_view_if_needed()  # the view itself is replaced at each redraw
    page.screenshot(path=output / "live_during.png")
    wait_for_end(page)
    expect(view).to_have_count(1)  # redrawn in place
    expect(view).to_contain_text(f"{ODD_NAME} · step 399 · finished")
    expect(view.locator("polyline")).to_have_count(3)
    view.screenshot(path=output / "live_end.png")

    report, sweep, first_result = page.locator("div.gradkit").all()
    expect(first_result).to_contain_text("finished")
    page.locator(".jp-Cell", has_text="gk.load_run(trainer.log_dir)").screenshot(path=output / "readme.png")
    expect(report.locator("h1")).to_have_text(f"Run report: {ODD_NAME}")
    expect(sweep.locator("table").first.locator("tr")).to_have_count(4)
    expect(sweep.locator("table").first).to_contain_text("val_acc")
    for name, element in {"report": report, "sweep": sweep}.items():
        assert element.locator("img").evaluate("image => image.naturalWidth") > 1000
        assert "hunter2" not in element.inner_html()
        element.screenshot(path=output / f"{name}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("screenshots"))
    parser.add_argument("--without-quick-start", action="store_true")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        sys.exit("Install Chromium, or give its path in CHROMIUM.")
    quick_start = nbformat.read(ROOT / "notebooks/01_quick_start.ipynb", as_version=4)
    quick_start.cells.append(nbformat.v4.new_code_cell(END))
    own = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell.strip()) for cell in CELLS])
    checks = [] if arguments.without_quick_start else [(quick_start, check_quick_start)]
    checks.append((own, check_live_view_and_sweep))
    with tempfile.TemporaryDirectory() as name, jupyter_lab(Path(name)) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        for notebook, check in checks:
            file = Path(name, f"{check.__name__}.ipynb")
            notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
            nbformat.write(notebook, file)
            with browser.new_page(viewport={"width": 1400, "height": 2000}) as page:
                page.set_default_timeout(MILLISECONDS)
                run_all(page, address.format(file.name))
                check(page, output)
    print(f"All checks passed. The screenshots are in {output}.")


if __name__ == "__main__":
    main()
