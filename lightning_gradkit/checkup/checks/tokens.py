"""Which tokens reach a prediction or the loss. The gradient at the embedding's output tells."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...core.sample import has_numbers, spread
from .. import compat
from ..check import Check
from ..inspection import ATTENTION, CLASS_LOSSES, RECURRENT, is_layer, main_output
from ..tracer import Call, Marks

_MIXING = {*ATTENTION, *RECURRENT, "softmax", "matmul", "bmm", "einsum", "conv1d"}
_CANNOT_BE_MASKED = ("conv1d", "conv2d", "fft_fftn")  # these read the padding beside a text by design
_MOST_LOOKUPS = 16  # in one step; more are a decoder that goes token by token
_MOST_PROBES = 3
_PLACES = (0.6, 0.25, 0.8, 0.45)  # of the probed positions along their rows
_PADDING_SHARE = 0.05  # of a real token's gradient


@dataclass
class _Lookup:
    """Rows of ids that were embedded. Under a frozen table, the first trained layer's output is their ``entry``."""

    ids: np.ndarray
    is_frozen: bool
    is_from_batch: bool
    zero_id: int | None  # the padding_idx
    entry: Any = None


class _Alignment(NamedTuple):
    """The label at ``places[row, t]`` of the flat labels is the input at ``t + offset``, wherever ``valid``."""

    lookup: _Lookup
    is_time_first: bool
    offset: int
    places: np.ndarray
    valid: np.ndarray


def _trailing(rows: np.ndarray, value: Any) -> np.ndarray:
    """Where a value fills the ends of the rows."""
    return np.logical_and.accumulate((rows == value)[:, ::-1], axis=1)[:, ::-1]


def _align(lookup: _Lookup, labels: np.ndarray, ignored: int, prefers_time_first: bool) -> _Alignment | None:
    """None unless exactly one shift makes the labels equal to the inputs."""
    for is_time_first in (prefers_time_first, not prefers_time_first):
        rows = lookup.ids.T if is_time_first else lookup.ids
        count, length = rows.shape
        width = len(labels) // count
        if len(labels) % count or not 4 <= width <= length + 1:
            continue
        is_real = ~_trailing(rows, rows[:, -1:])
        for places in (np.arange(len(labels)).reshape(count, -1), np.arange(len(labels)).reshape(-1, count).T):
            found = []
            for offset in {-1, 0, 1, 2, *range(length - width, length - width + 3)}:
                columns = (np.arange(width) + offset).clip(-1, length - 1)  # the last column is never real
                valid = (labels[places] != ignored) & is_real[:, columns]
                answers = labels[places][valid]
                is_telling = len(answers) >= 8 and len(set(answers[:256])) > (1 if len(answers) >= 32 else 2)
                is_telling &= bool((answers[1:] < answers[:-1]).any())  # positions, like contrastive labels, count up
                if is_telling and (answers == rows[:, columns][valid]).all():
                    found.append(_Alignment(lookup, is_time_first, offset, places, valid))
            if found:
                return found[0] if len(found) == 1 else None
    return None


class _TokenCheck(Check):
    """Collects a step's lookups."""

    needs = "trace"
    applies = False

    def begin_trace(self, batch: Any) -> None:
        self._lookups: list[_Lookup] = []

    def after_batch(self) -> None:
        self._lookups = []
        self.is_done |= not self.applies and self.run.age > self.least_steps

    def on_call(self, call: Call) -> None:
        if call.name not in ("embedding", "one_hot", "linear") or not has_numbers(call.result):
            return
        is_trained = call.result.requires_grad
        if call.name != "linear" and call.input.ndim in (1, 2) and torch.is_grad_enabled():
            is_from_batch = self.run.fields.of(call.input) is not None
            if is_from_batch or call.input.numel() < 2**16:  # else it is a table of relative positions
                ids = np.atleast_2d(call.input.cpu().numpy().copy())
                self._lookups.append(_Lookup(ids, not is_trained, is_from_batch, call.kwargs.get("padding_idx")))
        for lookup in self._lookups[:_MOST_LOOKUPS] if is_trained else ():
            if lookup.entry is None and call.result.shape[:-1] == lookup.ids.shape:
                self._enter(lookup, call.result)

    def _enter(self, lookup: _Lookup, features: Tensor) -> None:
        lookup.entry = get_gradient_edge(features)


class _Question(NamedTuple):
    """A sum over one position in each of some rows, whose gradient at the tokens is wanted."""

    found: _Alignment
    picks: list[tuple[int, int]]
    scalar: Tensor
    line: str
    node: Any  # for a hidden state and not a logit: where the real backward pass is to stop for it


class _Probe(_TokenCheck):
    """Sends some logits backwards, beside the real backward pass and without touching a weight.

    The graph is kept meanwhile, which raises the peak of memory unless the logits are the widest part of the model. So
    a run that looks right is first asked at the last layer that mixes tokens, once the layers behind it are freed.
    """

    least_offset = -1

    def begin_fit(self) -> None:
        self._questions: list[_Question] = []
        self._answer: tuple[_Question, np.ndarray] | None = None  # the gradient's norm at each token
        self._embedded = Marks()  # with their lookups
        self._selected = Marks()  # labels that a mask has picked, with that mask
        self._mixed: Tensor | None = None  # the output of the latest layer behind a mix of tokens
        self._has_just_mixed = False
        self._asks_logits = self.run.is_preflight
        self._saves_with_hooks = False
        self._is_time_first = False
        self._probes = 0

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        if self._has_just_mixed and is_layer(module) and (features := main_output(output)) is not None:
            self._has_just_mixed = False
            self._mixed = features if features.requires_grad and self._lookups else self._mixed

    def end_trace(self) -> None:
        self._mixed = None
        self._embedded.clear()
        self._selected.clear()

    def _enter(self, lookup: _Lookup, features: Tensor) -> None:
        super()._enter(lookup, features)
        self._embedded.mark(features, lookup)

    def _note_indexing(self, whole: Tensor, index: Any, part: Tensor) -> None:
        """An autoencoder may embed once, and give its decoder a slice. A loss may pick its labels by a mask."""
        slices = index if type(index) is tuple else (index,)
        if (lookup := self._embedded.of(whole)) and len(slices) <= 3 and all(type(each) is slice for each in slices):
            if part.requires_grad and has_numbers(part) and sum(whole.shape) - sum(part.shape) == 1:  # one token less
                self._lookups.append(replace(lookup, ids=lookup.ids[slices[:2]], entry=get_gradient_edge(part)))
        elif has_numbers(index) and (whole.dtype, index.dtype, index.shape) == (torch.int64, torch.bool, whole.shape):
            self._selected.mark(part, index.flatten().cpu().numpy())

    def on_call(self, call: Call) -> None:
        super().on_call(call)
        self._has_just_mixed |= call.name in _MIXING
        if call.name == "getitem" and self._lookups:
            self._note_indexing(call.input, call.args[1], call.result)
        if self._lookups and not self._saves_with_hooks:
            self._saves_with_hooks = compat.saves_with_hooks()
        if call.name not in CLASS_LOSSES or not 0 < len(self._lookups) <= _MOST_LOOKUPS:
            return
        target = call.target
        if has_numbers(call.input) and call.input.requires_grad and not target.is_floating_point():
            labels, ignored = target.flatten().cpu().numpy(), call.kwargs.get("ignore_index", -100)
            mask = np.ones(len(labels), bool) if (picked := self._selected.of(target)) is None else picked
            unpicked = np.full(len(mask), ignored)
            unpicked[mask] = labels
            entered = [lookup for lookup in reversed(self._lookups) if lookup.entry]
            aligned = [found for each in entered if (found := _align(each, unpicked, ignored, self._is_time_first))]
            # In a copy task an encoder's tokens are the answer too. The decoder's fit the labels best, or come last.
            if aligned:
                best = max(aligned, key=lambda found: (found.offset == 1, found.lookup.ids.size == labels.size))
                self._prepare(call, best._replace(places=(mask.cumsum() - 1)[best.places]), labels)

    def _prepare(self, call: Call, found: _Alignment, labels: np.ndarray) -> None:
        self.applies = True
        rows = [row for row in range(0, len(found.valid), 2) if found.valid[row].any()][:16]  # odd rows show the noise
        if not rows:
            return
        shares = islice(cycle(_PLACES), self._probes * len(rows), None)
        columns = [int(np.quantile(found.valid[row].nonzero()[0], next(shares), method="lower")) for row in rows]
        mixed, self._mixed = self._mixed, None
        looks_right = found.offset == 1 and not self._asks_logits
        is_wide = mixed is not None and 8 * mixed.shape[-1] > call.input.shape[1]
        if mixed is not None and looks_right and is_wide and mixed.shape[:-1] == found.lookup.ids.shape:
            # Of both directions of a recurrent layer, but not all features, whose sum a norm would fix.
            values = mixed[(columns, rows) if found.is_time_first else (rows, columns)][:, ::3]
        else:
            mixed = None
            chosen = found.places[rows, columns]
            first, *rest = (index.tolist() for index in np.unravel_index(chosen, call.target.shape))
            values = call.input[(first, labels[chosen].tolist(), *rest)]
        picks = list(zip(rows, columns, strict=True))
        self._questions.append(_Question(found, picks, values.sum(), call.site().line, getattr(mixed, "grad_fn", None)))

    def before_backward(self) -> None:
        run = self.run
        questions, self._questions = sorted(self._questions, key=lambda each: each.found.offset), []
        if not questions:
            return
        question = questions[0]
        predicts_several = question.found.offset != questions[-1].found.offset
        if question.found.offset < self.least_offset or (predicts_several and self.least_offset > 0):
            self.is_done = True
            return
        is_watched = run.is_sharded or run.tracer.has_called("register_hook", "retain_grad")
        is_watched |= self._saves_with_hooks or run.tracer.was_blind
        is_watched |= any(map(compat.has_backward_hooks, run.modules.values()))
        if not run.is_preflight and (is_watched or not compat.has_only_builtin_nodes(question.scalar.grad_fn)):
            self.doubt = "a second backward pass could disturb this run, so only preflight can try it"
            self.is_done = True
        elif question.node is None:
            self._ask(question)
        else:
            once = [question]  # the question's own pass comes by that node too
            question.node.register_prehook(lambda _: self._ask(once.pop()) if once else None)

    def _ask(self, question: _Question) -> None:
        try:
            (gradient,) = torch.autograd.grad(question.scalar, [question.found.lookup.entry], retain_graph=True)
            norms = _token_norms(gradient)
            self._answer = question, norms.T if question.found.is_time_first else norms
        except RuntimeError as error:  # out of memory, reentrant checkpointing, or tokens that these logits do not use
            self.doubt, self.is_done = f"a second backward pass raised {type(error).__name__}", True

    def after_batch(self) -> None:
        super().after_batch()
        answer, self._answer, self._questions = self._answer, None, []
        if answer is None:
            return
        (found, picks, _, line, node), norms = answer
        noise = 4 * norms[1::2].max(initial=0)  # as through BatchNorm
        if found.offset == 0 and noise > 0:  # labels that equal the inputs do not show which axis is time
            self._is_time_first = not found.is_time_first
            picks = []
        views = []
        for row, place in ((row, column + found.offset) for row, column in picks):
            earlier = norms[row, max(place - 3, 0) : max(place - 1, 1)].min()
            floor = max(noise, 1e-2 * earlier, 1e-5 * norms[row].max())
            if floor < norms[row].max():
                views.append(dict(enumerate(np.where(norms[row] > floor, norms[row] / norms[row].max(), 0), -place)))
        self.doubt = None if views else "no gradient has reached the tokens of one row alone"
        if node is not None and any(view[0] for view in views):
            self._asks_logits = True
            self.doubt = "a layer sees later tokens, and the next traced step will tell whether the logits do"
            return
        self._probes += 1
        sees_past = all(np.count_nonzero(list(view.values())) > 1 for view in views)  # zeros at first may hide a mix
        self.is_done = self._probes >= _MOST_PROBES or (len(views) >= len(_PLACES) and sees_past)
        if views:
            self._judge(found, views, line)

    def _judge(self, found: _Alignment, views: list[dict[int, float]], line: str) -> None:
        """A view gives each token's share of one logit's gradient, by its distance from the answer. 0 if unseen."""


def _token_norms(gradient: Tensor) -> np.ndarray:
    return torch.linalg.vector_norm(gradient.detach(), 1, dim=-1).cpu().double().numpy()


class SeesAnswer(_Probe):
    """The logit that is to predict a token has a gradient at that very token of the input."""

    name = "sees_answer"

    def _judge(self, found: _Alignment, views: list[dict[int, float]], line: str) -> None:
        headline = "The model sees the token that it is to predict, at {names}"
        cut = max(0, found.lookup.ids.size // len(found.places) - found.places.shape[1])
        if self.run.tracer.has_called("randn", "randn_like", "normal"):
            self.doubt = "the step draws noise, as a variational autoencoder does, which may see its answer"
        elif found.offset > 0 and any(view[0] and max(view[0], view.get(-1, 0)) > 0.1 for view in views):
            cure = "Check the causal mask, any reshape of the attention heads, and the labels' shift."
            self.conclude([line], headline, cure, "A later position reaches its logit, so the loss falls by copying.")
        elif found.offset <= 0 and all(view[0] > 0.1 for view in views):
            is_causal = not any(view.get(1 + cut - found.offset) for view in views)
            stretches = (np.diff(found.valid.astype(int)) > 0).sum()
            is_sparse = found.valid.mean() < 0.3 and stretches > 1.5 * len(found.valid)
            cure = "Shift the labels: compare logits[:, :-1] with tokens[:, 1:]."
            if is_causal or is_sparse:  # an autoencoder reads both ways, and predicts all tokens
                cure = cure if is_causal else "Mask the inputs at the positions that have labels."
                self.conclude([line], headline, cure, "Each label is a token that its position has as input.")


class Labels(_Probe):
    """Labels that are shifted twice, all ignored, or no labels for their loss."""

    name = "labels"
    least_offset = 2
    least_steps = 4

    def begin_fit(self) -> None:
        super().begin_fit()
        self._ignoring: dict[int, str] = {}  # by step, a line at which every label was ignored
        self._has_labels = False

    def on_call(self, call: Call) -> None:
        super().on_call(call)
        is_binary = call.name == "binary_cross_entropy_with_logits"
        target = call.target
        if not ((is_binary or call.name in CLASS_LOSSES) and has_numbers(target) and call.result.requires_grad):
            return
        self.applies = True
        is_masked_later = call.kwargs.get("reduction") == "none" or call.kwargs.get("weight") is not None
        if is_binary and not is_masked_later and bool((spread(target.detach(), 4096) - 0.5).abs().amax() > 1):
            cure = "Map them to 0 and 1: outside that range the loss has no minimum."
            self.conclude([call.site().line], "The binary labels at {names} are not between 0 and 1", cure)
        elif call.name == "cross_entropy" and call.input.ndim == 2 and call.input.shape[1] == 1 < len(call.input):
            cure = "Use binary_cross_entropy_with_logits, or one output for each class."
            self.conclude([call.site().line], "The cross-entropy at {names} has one class, so it is always 0", cure)
        elif not target.is_floating_point() and bool((target == call.kwargs.get("ignore_index", -100)).all()):
            self._ignoring[self.run.steps] = call.site().line
        else:
            self._has_labels = True

    def review(self, is_last: bool) -> None:
        is_idle = not any(loss > 0 or loss < 0 for loss in self.run.losses.values())  # all are 0 or NaN
        if len(self._ignoring) >= 3 and is_idle and not self._has_labels:
            cure = "Check the masking of the prompt, and whether truncation cuts off the answers."
            self.conclude([self._ignoring.popitem()[1]], "Every label at {names} is ignored", cure)

    def _judge(self, found: _Alignment, views: list[dict[int, float]], line: str) -> None:
        if all(view.get(-2) and not (view.get(-1) or view[0]) for view in views):
            cure = "Shift them once. The models of transformers do it themselves, so give them labels=input_ids."
            details = "Each position is trained to predict the token after the next."
            self.conclude([line], "The labels at {names} are shifted twice", cure, details)


class Padding(_TokenCheck):
    """An id that only fills the ends of rows has a gradient in the real backward pass."""

    name = "padding"

    def begin_fit(self) -> None:
        self._watched: dict[int, tuple[_Lookup, int, np.ndarray]] = {}  # with the id and where it is
        self._norms: dict[int, np.ndarray] = {}
        self._most_labels = 0

    def on_call(self, call: Call) -> None:
        super().on_call(call)
        if call.name in CLASS_LOSSES and has_numbers(target := call.target):
            self._most_labels = max(self._most_labels, target.numel())

    def _enter(self, lookup: _Lookup, features: Tensor) -> None:
        lookup.entry = key = id(lookup)
        self.applies |= lookup.is_from_batch
        for is_time_first, rows in enumerate((lookup.ids, lookup.ids.T) if lookup.is_from_batch else ()):
            values, counts = np.unique(rows[:, -2:], return_counts=True)
            pad = int(values[counts.argmax()])
            filled = _trailing(rows, pad) & (rows != pad).any(1, keepdims=True)
            is_only_there = ((rows == pad) == filled)[:, 1:].all()  # a decoder may also start with it
            is_text = len(np.unique(rows)) > 4 and (np.diff(rows.astype(np.int64)) < 0)[~filled[:, 1:]].any()
            deep = filled & np.roll(filled, 1, axis=1)  # the first may end the text
            if is_only_there and is_text and deep.sum() > 2 and len(set(filled.sum(1))) > 1:
                self._watched[key] = lookup, pad, deep.T if is_time_first else deep
                features.register_hook(lambda gradient: self._keep(key, gradient))

    def _keep(self, key: int, gradient: Tensor | None) -> None:
        if has_numbers(gradient) and compat.may_add_operations():
            self._norms[key] = _token_norms(gradient)  # type: ignore[arg-type]

    def after_batch(self) -> None:
        tracer = self.run.tracer
        for key in self._watched.keys() & self._norms.keys():
            (lookup, pad, deep), norms = self._watched[key], self._norms[key]
            has_token_labels = self._most_labels > lookup.ids.size / 2
            # Zeros add nothing to a sum. Diffusion models train with a frozen encoder's padding on purpose.
            mixes = tracer.has_called(*RECURRENT, *ATTENTION, "softmax")
            is_meant = lookup.is_frozen or (lookup.zero_id == pad and not mixes)
            usual = np.median(norms[lookup.ids != pad])
            is_reached = np.median(norms[deep]) > 0 and norms[deep].mean() > _PADDING_SHARE * usual
            if is_reached and (has_token_labels or not is_meant) and not tracer.has_called(*_CANNOT_BE_MASKED):
                self.conclude(
                    [f"id {pad}"],
                    "The padding, {names}, reaches the loss",
                    "Mask it in attention and pooling, pack it for a recurrent layer, "
                    "and set ignore_index for its labels.",
                    "So a sample's result depends on how long the others in its batch are.",
                    times=2,
                )
        self._watched, self._norms = {}, {}
        super().after_batch()
