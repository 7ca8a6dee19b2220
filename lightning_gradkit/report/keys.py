"""What the keys of the metrics table mean: whose they are, what they measure, and whether they are losses or scores."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from .run import Run

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
STAGES = (TRAIN, VALIDATION, TEST, "validate")  # the last is trainer.validate after the fit
GRAD = r"grad/(?:opt\d+/)?"
RATES = r"lr/(?:opt\d+/)?group\d+"
RATE_SCALE = "rollback/lr_scale"
LOSS_SCALE = "precision/loss_scale"
RETURNED = r"loss/(?!kind/).+/mean"  # the other entries of a dict that training_step returns
RETURNED_VALIDATION = "loss/validation"

_KIT_KEY = re.compile(
    r"step|epoch|(?:.+/)?loss/(?:(?:.+/)?(?:mean|nonfinite)|max|validation(?:_nonfinite|/loader\d+)?)"
    r"|(?:.+/)?(?:grad|weight|update_ratio|update_limit|activation|lr|weight_decay|speed|data|device|precision"
    r"|balance|rollback)/.+",
    re.DOTALL,
)
_STAGE_WORDS = {
    **dict.fromkeys(["train", "training", "trn", "tr"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "eval", "dev"], VALIDATION),
    "test": TEST,
}
_ENDING = re.compile(r"(?:_step|_epoch)?(?:/dataloader_idx_\d+)?(?: \(\w+\))?$")
_FORK = re.compile(r"(.+)_(step|epoch)(/dataloader_idx_\d+)?", re.DOTALL)
_LOSS_WORDS = {"loss", "nll", "mse", "rmse", "mae", "ce", "bce", "xent", "crossentropy", "perplexity", "ppl"}
_ERROR_WORDS = {"error", "err", "wer", "cer", "mape", "smape", "fid", "lpips", "bpb", "bpd"}
_SCORE_WORD = re.compile(
    r"acc(?:uracy)?\d*|f\d|auc|auroc|m?iou|m?ap\d*|dice|bleu|rouge.?|psnr|ssim|r2|precision|recall|reward|score|top\d+"
)
# These terms of a loss rise in healthy runs.
_RISING_WORDS = {"kl", "kld", "reg", "weight", "scale", "adv", "gan", "d", "g", "disc", "gen", "aux"}
_MAIN_LOSSES = ("loss", "total loss", "loss total", "avg loss", "mean loss")
_NOT_RECORDED = pd.Series(np.empty(0), np.empty(0, np.int64))
_LEAST_FALL_OF_A_LOSS = 1 / 3  # before it rises, as a share of that rise
_WIDEST_LOSS_GAP = 3  # the factor between the first validation loss and the training loss until then


def is_kit_key(key: str) -> bool:
    return _KIT_KEY.fullmatch(key) is not None


def _words(key: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _ENDING.sub("", key, count=1))
    return re.findall(r"[^\W_]+", spaced.lower())


def stage_by_name(key: str) -> str:
    return next((_STAGE_WORDS[word] for word in _words(key) if word in _STAGE_WORDS), TRAIN)


def quantity(key: str) -> str:
    """What is measured, whatever the stage: ``acc`` for ``train_acc_epoch`` and for ``val/acc``."""
    return " ".join(word for word in _words(key) if word not in _STAGE_WORDS) or key


def is_loss(key: str) -> bool:
    return not _LOSS_WORDS.isdisjoint(_words(key)) or quantity(key) == "cross entropy"


def is_main_loss(key: str) -> bool:
    return quantity(key) in _MAIN_LOSSES


def unforked(key: str) -> str | None:
    """The name that the user wrote, if Lightning has added ``_step`` or ``_epoch`` to it."""
    match = _FORK.fullmatch(key)
    return match and match[1] + (match[3] or "")


def is_step_fork(key: str) -> bool:
    match = _FORK.fullmatch(key)
    return match is not None and match[2] == "step"


def forks_of(name: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if unforked(key) == name]


def worth_drawing(logged: Mapping[str, str]) -> list[str]:
    """Without the columns that repeat another: a forked metric's plain name, and a validation's batch means."""
    forked = {unforked(key) for key in logged if is_step_fork(key)}
    return [
        key
        for key, stage in logged.items()
        if key not in forked and not (stage != TRAIN and is_step_fork(key) and unforked(key) in logged)
    ]


def _logged_validation_losses(logged: Mapping[str, str]) -> list[str]:
    """The user's keys for the whole validation loss: one for each loader, or none if it is not clear."""
    keys = [key for key in worth_drawing(logged) if logged[key] == VALIDATION and is_loss(key)]
    if main := [key for key in keys if is_main_loss(key)]:
        return main
    whole = [key for key in keys if _RISING_WORDS.isdisjoint(_words(key))]
    terms = {quantity(key) for key in whole if "loss" in _words(key)}
    return whole[:1] if len(terms) <= 1 else []


def matching(metrics: pd.DataFrame, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern, re.DOTALL).fullmatch, metrics.columns.tolist()))


def finite(metrics: pd.DataFrame, key: str) -> pd.Series:
    """A key's finite values by step. Empty if it was not recorded."""
    if key not in metrics:
        return _NOT_RECORDED
    values = metrics[key].to_numpy(dtype=float)
    places = np.flatnonzero(np.isfinite(values))
    return pd.Series(values[places], metrics.index.to_numpy()[places], copy=False)


def layer_name(key: str) -> str:
    """``grad/opt1/layer/head`` as ``head (opt1)``."""
    prefix, _, name = key.partition("layer/")
    optimizer = re.search(r"/(opt\d+)/", prefix)
    return f"{name} ({optimizer[1]})" if optimizer else name


def of_optimizer(key: str) -> str:
    return f" of optimizer {match[1]}" if (match := re.match(r"\w+/opt(\d+)/", key)) else ""


def validation_losses(run: Run) -> list[str]:
    """The user's own keys. Without one, what ``validation_step`` returned, unless that looks like a score."""
    logged = _logged_validation_losses(run.logged)
    returned = finite(run.metrics, RETURNED_VALIDATION)
    if returned.empty or any(map(is_main_loss, logged)):
        return logged
    # A logged score tells what validation_step returned, if the two agree.
    scores = [run.metrics[key].reindex(returned.index) for key in run.logged if best_is(run, key) == "max"]
    is_score = any(np.allclose(score, returned, rtol=1e-2, atol=0) for score in scores)
    return logged if logged or is_score or _rises_like_a_score(returned, training_loss(run)) else [RETURNED_VALIDATION]


def monitored(run: Run) -> tuple[str | None, str | None]:
    """The key and the mode of the run's EarlyStopping or ModelCheckpoint."""
    monitor = run.job.get("monitor")
    return (monitor.get("key"), monitor.get("mode")) if isinstance(monitor, dict) else (None, None)


def best_is(run: Run, key: str) -> str | None:
    """For a loss "min", for a score "max", and None if nothing tells. What the run monitored is no guess."""
    monitored_key, mode = monitored(run)
    if key == monitored_key and mode in ("min", "max"):
        return mode
    if key == RETURNED_VALIDATION and key not in run.logged:
        return "min" if key in validation_losses(run) else None
    if key not in run.logged:
        return "min" if key == "loss/mean" else None
    if is_loss(key) or not _ERROR_WORDS.isdisjoint(_words(key)):
        return "min"
    return "max" if any(map(_SCORE_WORD.fullmatch, _words(key))) else None


def training_loss_key(run: Run) -> str:
    """The kit's mean, or else the user's own."""
    logged = [key for key, stage in run.logged.items() if stage == TRAIN and is_main_loss(key)]
    return next((key for key in ["loss/mean", *logged] if key in run.metrics), "loss/mean")


def training_loss(run: Run) -> pd.Series:
    return finite(run.metrics, training_loss_key(run))


def _rises_like_a_score(returned: pd.Series, training: pd.Series) -> bool:
    """A score hardly falls before it rises. It stays below 1, or begins far from the training loss, as a percentage."""
    values = returned.to_numpy()
    fall = values[0] - values.min()
    rise = values[-1] - values.min()
    if fall >= _LEAST_FALL_OF_A_LOSS * rise:
        return False
    if values.max() <= 1:
        return True
    early = np.abs(training.to_numpy()[: training.index.searchsorted(returned.index[0]) + 1])
    return len(early) > 0 and not early.min() / _WIDEST_LOSS_GAP <= abs(values[0]) <= early.max() * _WIDEST_LOSS_GAP
