"""What the names of users' metrics say, and labels that fit a plot."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
STAGES = (TRAIN, VALIDATION, TEST, "validate")  # the last is trainer.validate after the fit

_KIT_KEY = re.compile(
    r"step|epoch|(?:.+/)?loss/(?:(?:.+/)?(?:mean|nonfinite)|max|validation(?:_nonfinite|/loader\d+)?)"
    r"|(?:.+/)?(?:grad|weight|update_ratio|update_limit|activation|lr|weight_decay|speed|data|device|precision"
    r"|balance|rollback|checkpoint)/.+",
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
# These terms of a loss rise in healthy runs.
_RISING_WORDS = {"kl", "kld", "reg", "weight", "scale", "adv", "gan", "d", "g", "disc", "gen", "aux"}
_MAIN_LOSSES = ("loss", "total loss", "loss total", "avg loss", "mean loss")
_LABEL_LENGTH = 44
_GAP = "…"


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


def logged_validation_losses(logged: Mapping[str, str]) -> list[str]:
    """The user's keys for the whole validation loss: one for each loader, or none if it is not clear."""
    keys = [key for key in worth_drawing(logged) if logged[key] == VALIDATION and is_loss(key)]
    if main := [key for key in keys if is_main_loss(key)]:
        return main
    whole = [key for key in keys if _RISING_WORDS.isdisjoint(_words(key))]
    terms = {quantity(key) for key in whole if "loss" in _words(key)}
    return whole[:1] if len(terms) <= 1 else []


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name)


def labels(names: Iterable[str]) -> list[str]:
    """Short forms that stay distinct. Long dotted names lose the parts that most of them share, and keep numbers."""
    paths = [printable(name).split(".") for name in names]
    distinct = len({tuple(path) for path in paths})
    shared = Counter(part for path in paths for part in dict.fromkeys(path) if not part.isdigit())
    for part, _ in shared.most_common(_LABEL_LENGTH):
        if all(len(_joined(path)) <= _LABEL_LENGTH for path in paths):
            break
        shorter = [[_GAP if each == part and len(path) > 1 else each for each in path] for path in paths]
        if len({_joined(path) for path in shorter}) == distinct and all(set(path) != {_GAP} for path in shorter):
            paths = shorter
    texts = [_cut(_joined(path)) for path in paths]
    counts = Counter(texts)
    return [text if counts[text] == 1 else f"{text} #{place}" for place, text in enumerate(texts, 1)]


def _joined(path: list[str]) -> str:
    return re.sub(rf"\.?{_GAP}[.{_GAP}]*", _GAP, ".".join(path))


def _cut(text: str) -> str:
    start = _LABEL_LENGTH // 3
    return text if len(text) <= _LABEL_LENGTH else text[:start] + _GAP + text[start + 1 - _LABEL_LENGTH :]
