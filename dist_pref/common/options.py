"""The base of every group of settings: typed, frozen, and strict about names."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dist_pref.errors import UsageError

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]


def nearest(name: object, names: Iterable[str], cutoff: float = 0.55) -> str:
    """Returns " Did you mean ...?" with the closest of `names`, or an empty string if none is close."""
    matches = difflib.get_close_matches(str(name).lower(), list(names), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError("\n".join(self._explain(fault) for fault in error.errors())) from None

    @classmethod
    def effective_keys(cls) -> list[str]:
        """Returns the keys that may be suggested for a mistyped one."""
        return list(cls.model_fields)

    @classmethod
    def key_list(cls) -> str:
        return "docs/config.md"

    def is_changed(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True)

    def is_given(self, key: str) -> bool:
        """Whether the user has set `key`, even if only to its default."""
        return key in self.model_fields_set

    def asks_for(self, key: str) -> bool:
        """Whether `key` asks for some behaviour. Spelling out a default of none, false or 0 asks for nothing."""
        return self.is_changed(key) or (self.is_given(key) and bool(getattr(self, key)))

    def refuse_without(self, switch: str, *keys: str) -> None:
        for key in keys:
            if self.asks_for(key) and not getattr(self, switch):
                fix = f"set {switch}: true" if getattr(self, switch) is False else "set that too"
                raise UsageError(f"{key} has no effect without {switch}; {fix}, or remove {key}.")

    @classmethod
    def _explain_unknown(cls, key: str) -> str:
        hint = nearest(key, cls.effective_keys(), cutoff=0.8)
        return f"Unknown key {key!r}.{hint or f' {cls.key_list()} lists the keys.'}"

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        if fault["type"] == "value_error":
            return str(fault["ctx"]["error"])
        key, value = fault["loc"][0], fault["input"]
        match fault["type"]:
            case "extra_forbidden":
                return cls._explain_unknown(key)
            case "missing":
                return f"{key} is required; give --{key}."
            case "literal_error":
                hint = nearest(value, fault["ctx"]["expected"].split("'")[1::2])
            case "string_type" if isinstance(value, int | float):
                hint = " In YAML, put it in quotes."
            case _:
                hint = ""
        return f"{key} is {value!r}: {fault['msg'].replace('Input', 'it', 1)}.{hint}"
