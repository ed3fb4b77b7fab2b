"""Holds a request to an SDK's request type. Unlike pydantic on these types, it refuses a key that is not declared."""

import collections.abc
import functools
import types
import typing

import typing_extensions


def mistakes(value, expected, path="request"):
    """What in `value` the type `expected` does not allow."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if isinstance(expected, typing_extensions.TypeAliasType):
        return mistakes(value, expected.__value__, path)
    if isinstance(origin, typing_extensions.TypeAliasType):
        return mistakes(value, origin.__value__[arguments], path)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return mistakes(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        options = [mistakes(value, option, path) for option in arguments]
        # The nearest option at least takes this kind of value.
        return min(options, key=lambda found: (any(it.startswith(f"{path} ") for it in found), len(found)))
    if typing_extensions.is_typeddict(expected) and isinstance(value, dict):
        return mistakes_of_object(value, expected, path)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) and isinstance(value, list):
        return [it for index, item in enumerate(value) for it in mistakes(item, arguments[0], f"{path}[{index}]")]
    if origin is dict and isinstance(value, dict):
        return [it for key, member in value.items() for it in mistakes(member, arguments[1], f"{path}.{key}")]
    return [] if is_allowed(value, expected) else [f"{path} is {value!r:.60}"]


def is_allowed(value, expected):
    if typing.get_origin(expected) is typing.Literal:
        return value in typing.get_args(expected)
    return expected in (object, typing.Any, type(value)) or (expected is float and type(value) is int)


def mistakes_of_object(value, expected, path):
    members = members_of(expected)
    required = [key for key, member in members.items() if is_required(member, expected)]
    found = [f"{path}.{key} is missing" for key in required if key not in value]
    for key, member in value.items():
        found += mistakes(member, members[key], f"{path}.{key}") if key in members else [f"{path}.{key} is unknown"]
    return found


@functools.cache
def members_of(typed_dict):
    return typing.get_type_hints(typed_dict, include_extras=True)


def is_required(member, typed_dict):
    origin = typing.get_origin(member)
    return origin is typing.Required or (typed_dict.__total__ and origin is not typing.NotRequired)
