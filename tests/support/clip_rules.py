"""The adaptive clippers as plain float64 code or as other people's packages, for ``reference_run``."""

import importlib.util
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import zclip
from torch import nn

import lightning_gradkit as gk
from tests.support.models import clip_to, true_norm


def peer_zclip(**options):
    peer = zclip.ZClip(max_grad_norm=None, **options)
    return lambda parameters: peer.step(nn.ParameterList(parameters))


def numpy_auto_clip(percentile, history_size=10_000):
    history = []

    def clip(parameters):
        history.append(true_norm([parameter.grad for parameter in parameters]))
        clip_to(np.percentile(history[-history_size:], percentile))(parameters)

    return clip


def timm_agc(clipping, eps=1e-3):
    """By file, because importing timm needs torchvision."""
    folder = Path(importlib.util.find_spec("timm").origin).parent
    return partial(runpy.run_path(str(folder / "utils/agc.py"))["adaptive_clip_grad"], clip_factor=clipping, eps=eps)


def plain_adagc(warmup_steps, relative_limit=1.04, beta=0.99):
    gamma, steps = {}, []

    def clip(parameters):
        steps.append(None)
        if warming := len(steps) <= warmup_steps:
            clip_to(1.0)(parameters)
        for parameter in parameters:
            norm = parameter.grad.norm().item()
            if norm > 0:
                gamma.setdefault(parameter, norm)
            if warming and norm > 0:
                gamma[parameter] = min(gamma[parameter], norm)
            elif not warming and parameter in gamma:
                factor = min(1, relative_limit * gamma[parameter] / norm) if norm else 1
                parameter.grad *= factor
                gamma[parameter] = beta * gamma[parameter] + (1 - beta) * factor * norm

    return clip


RULES = {
    "GradClip": (partial(gk.GradClip, 0.5), partial(clip_to, 0.5)),
    "ZClip": (partial(gk.ZClip, warmup_steps=3), partial(peer_zclip, warmup_steps=3)),
    "AutoClip": (partial(gk.AutoClip, 30, history_size=4), partial(numpy_auto_clip, 30, 4)),
    "AGC": (partial(gk.AGC, 0.3), partial(timm_agc, 0.3)),
    "AdaGC": (partial(gk.AdaGC, warmup_steps=3), partial(plain_adagc, 3)),
}
