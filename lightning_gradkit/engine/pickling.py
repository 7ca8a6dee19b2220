"""Copies and pickles a callback as a record of its settings and state, and nothing of the running fit.

To read a record is to call the kit's constructor with the settings, load the state, and set the remaining attributes.
To write one is therefore to build such a fresh callback, and keep those attributes that it does not get right.
"""

import copy
import copyreg
import inspect
import sys
from collections.abc import Callable
from functools import cache, cached_property, wraps
from multiprocessing.context import get_spawning_popen
from pathlib import PurePath
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..core.nested import leaves, map_leaves
from ..legacy import old_pickles
from ..storage.paths import is_url
from ..storage.secrets import is_secret, without_login, without_secrets
from .framework import pl

_VERSION = 1
_TENSOR_KEY = "gradkit_tensor"
_PACKAGE = __name__.removesuffix(".engine.pickling")
_BAR_SWITCH = "_enabled"  # what a progress bar's disable() sets
_PLAIN = (type(None), bool, int, float, str, PurePath)

Fields = dict[str, Any]
SetState = Callable[[Any, Any], None]


class _Record(TypedDict):
    gradkit_pickle: int  # the version
    settings: Fields  # the arguments of the kit's constructor, each read from the attribute of its name
    state: Fields  # the kit's state_dict, with lists for tensors
    attributes: Any  # those that the two above do not bring back, or whatever a subclass's __getstate__ gave
    has_run: bool  # so that a fit from step 0 starts afresh, as it would with the original


class Picklable:
    """Goes first among a callback's bases.

    Only the kit's own methods run, so a subclass may have any constructor, and its own ``__getstate__`` and
    ``__setstate__``. A pickle holds no login, unless it is on its way to a spawned rank. A copy keeps them.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_ours(cls) and cls.__name__ in sys.modules[_PACKAGE].__all__:
            cls.__module__ = _PACKAGE  # pickles name the class by this, and only the public path lasts
        if not hasattr(cls.__setstate__, "reads_records"):
            cls.__setstate__ = _reading_records(cls.__setstate__)  # type: ignore[method-assign, assignment]

    def kit_state_for_copy(self) -> Fields:
        """Override this to leave out what is too large to go into every checkpoint a second time."""
        return self.state_dict()  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The two methods below pass None as ``protocol``, which tells a copy from a pickle."""
        if type(self).__reduce__ is not object.__reduce__:  # a subclass has its own way
            return self.__reduce__()
        record = _record_of(self)
        if protocol is not None and get_spawning_popen() is None:
            record = _without_logins(record)
        return copyreg.__newobj__, (type(self),), record  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        make, arguments, *records = self.__reduce_ex__(None)
        twin = make(*arguments)
        for record in records:
            for name, value in record.get("settings", {}).items():
                if isinstance(value, Picklable):  # if it were shared, the twin's fit would change the original's
                    record["settings"][name] = copy.copy(value)
            twin.__setstate__(record)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, arguments, *records = self.__reduce_ex__(None)
        twin = make(*copy.deepcopy(arguments, memo))
        memo[id(self)] = twin
        for record in records:
            twin.__setstate__(copy.deepcopy(record, memo))
        return twin

    def __setstate__(self, attributes: Any) -> None:
        vars(self).update(attributes)


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "lightning_gradkit"


# Reading


def _reading_records(set_state: SetState) -> SetState:
    """Wrap a ``__setstate__``, the kit's or a user's, so that it gets ordinary attributes and never a record."""

    @wraps(set_state)
    def __setstate__(self: Any, stored: Any) -> None:
        def rebuild_old(attributes: Fields, state: Fields, has_run: bool) -> None:
            _rebuild(self, _make_record(_kit_class(self), attributes, state, has_run), set_state)

        if isinstance(stored, dict) and "gradkit_pickle" in stored:
            _rebuild(self, stored, set_state)  # type: ignore[arg-type]
        elif old_pickles.helpers_in(stored):  # release 0.1.0 wrote no records
            old_pickles.read(self, _kit_class(self).__name__, stored, rebuild_old)
        else:  # a subclass calls super().__setstate__
            set_state(self, stored)

    __setstate__.reads_records = True  # type: ignore[attr-defined]
    return __setstate__


def _rebuild(callback: Any, record: _Record, set_state: SetState) -> None:
    if record["gradkit_pickle"] > _VERSION:
        raise ValueError(
            f"This {type(callback).__name__} was pickled in version {record['gradkit_pickle']} of the format, and "
            f"this release reads up to version {_VERSION}. Upgrade lightning-gradkit."
        )
    attributes = record["attributes"]
    own_class = type(callback)
    object.__setattr__(callback, "__class__", _kit_class(callback))  # so that no method of a subclass runs
    try:
        callback.__init__(**record["settings"])
        if isinstance(attributes, dict):  # settings that were changed later, on which loading the state may depend
            vars(callback).update({name: attributes[name] for name in vars(callback).keys() & attributes.keys()})
        if record["state"]:
            callback.load_state_dict(_lists_as_tensors(record["state"]))
    finally:
        object.__setattr__(callback, "__class__", own_class)
    if record["has_run"]:
        for member in _members_in(callback):
            member._kit_has_run = True
    set_state(callback, {**vars(callback), **attributes} if isinstance(attributes, dict) else attributes)


def _kit_class(callback: Any) -> Any:
    """The nearest of its classes that is not a user's."""
    return next(each for each in type(callback).__mro__ if is_ours(each) and issubclass(each, Picklable))


def _members_in(callback: Any) -> list[Any]:
    """The callback and those that it holds, if they join a coordinator."""
    held = [each for value in vars(callback).values() for each in (value if type(value) is list else [value])]
    return [each for each in [callback, *held] if isinstance(each, Picklable) and hasattr(each, "_kit_has_run")]


# Writing


def _record_of(callback: Any) -> _Record:
    kind = _kit_class(callback)
    state = _seen_as(kind, vars(callback)).kit_state_for_copy()
    has_run = any(member._kit_has_run for member in _members_in(callback))
    in_class_body = _settings_in_class_body(kind, type(callback))
    chosen = callback.__getstate__() if hasattr(callback, "__getstate__") else vars(callback)
    if isinstance(chosen, dict):
        return _make_record(kind, in_class_body | chosen, state, has_run)
    record = _make_record(kind, in_class_body | vars(callback), state, has_run)
    record["attributes"] = chosen  # only the subclass's own __setstate__ can read it
    return record


def _make_record(kind: Any, attributes: Fields, state: Fields, has_run: bool) -> _Record:
    """Sort the attributes into the constructor's arguments, those that follow from them, and the rest."""
    source = _seen_as(kind, attributes)
    parameters = [each for each in _parameters(kind) if hasattr(source, each.name)]
    settings = {each.name: getattr(source, each.name) for each in parameters}
    refused = {}
    try:
        fresh = kind(**settings)
    except (TypeError, ValueError):  # a setting was changed afterwards, past the constructor's checks
        refused = {each.name: settings.pop(each.name) for each in parameters if each.default is not each.empty}
        fresh = kind(**settings)
    rest = {name: value for name, value in attributes.items() if name in refused or _must_keep(fresh, name, value)}
    state = map_leaves(_tensor_as_list, state)
    return _Record(gradkit_pickle=_VERSION, settings=settings, state=state, attributes=rest, has_run=has_run)


def _must_keep(fresh: Any, name: str, value: Any) -> bool:
    """Whether a copy needs this attribute, beyond what the constructor gave ``fresh``."""
    if name in vars(fresh):  # the kit's own: keep a public setting that was changed later
        is_setting = (not name.startswith("_") or name == _BAR_SWITCH) and _is_plain(value)
        return is_setting and not (_is_plain(vars(fresh)[name]) and vars(fresh)[name] == value)
    if name in ("log", "log_dict"):  # Lightning puts the module's methods there
        return not callable(value)
    if hasattr(type(fresh), name):  # it covers a default of the class: keep it if it is a public one
        return not (name.startswith("_") or isinstance(getattr(type(fresh), name), (cached_property, property)))
    set_for_one_run = "_fs" if isinstance(fresh, pl.callbacks.ModelCheckpoint) else "kit_undo"
    return name != set_for_one_run  # anything else is the user's


def _settings_in_class_body(kind: type, subclass: type) -> Fields:
    """A subclass may give them there, if its constructor does not call the kit's."""
    given = {each.name: getattr(subclass, each.name) for each in _parameters(kind) if hasattr(subclass, each.name)}
    return {name: value for name, value in given.items() if _is_plain(value) and value != getattr(kind, name, None)}


@cache
def _parameters(kind: type) -> list[inspect.Parameter]:
    parameters = inspect.signature(kind).parameters.values()
    return [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _seen_as(kind: Any, attributes: Fields) -> Any:
    """An object with these very attributes, and none of a subclass's methods."""
    view = object.__new__(kind)
    view.__dict__ = attributes
    return view


def _is_plain(value: Any) -> bool:
    """Whether it is made of numbers, text and paths alone."""

    def children(each: Any) -> Any:
        if type(each) is dict:
            return enumerate([*each, *each.values()])
        return enumerate(each) if type(each) in (list, tuple) else None

    return all(isinstance(leaf, _PLAIN) for _, leaf in leaves(value, children=children))


# What a record may not hold: tensors and logins


def _tensor_as_list(leaf: Any) -> Any:
    """ddp_spawn would share a tensor through a file descriptor, which a temporary one closes before a rank starts."""
    if not isinstance(leaf, Tensor):
        return leaf
    dtype = str(leaf.dtype).removeprefix("torch.")
    return {_TENSOR_KEY: leaf.flatten().tolist(), "dtype": dtype, "shape": list(leaf.shape)}


def _lists_as_tensors(state: Any) -> Any:
    if isinstance(state, dict) and _TENSOR_KEY in state:
        return torch.tensor(state[_TENSOR_KEY], dtype=getattr(torch, state["dtype"]), device="cpu").view(state["shape"])
    if isinstance(state, dict):
        return {key: _lists_as_tensors(value) for key, value in state.items()}
    return type(state)(map(_lists_as_tensors, state)) if type(state) in (list, tuple) else state


def _without_logins(value: Any, are_options: bool = False) -> Any:
    """URLs lose their passwords, also as the keys of ``best_k_models``, and a file system's options their keys."""
    if type(value) is dict:
        return {
            _without_logins(key): _without_logins(item, are_options or key == "storage_options")
            for key, item in value.items()
            if not (are_options and _is_secret_option(str(key), item))
        }
    if type(value) in (list, tuple):
        return type(value)(_without_logins(item, are_options) for item in value)
    return without_login(value) if isinstance(value, str) and is_url(value) else value


def _is_secret_option(name: str, value: Any) -> bool:
    """By its name, or by its form, as Azure's ``connection_string`` is."""
    return is_secret(name, value) or (isinstance(value, str) and not is_url(value) and without_secrets(value) != value)
