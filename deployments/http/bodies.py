"""The base of request bodies in other vendors' APIs."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from operators.errors import refuse_unsupported


class Body(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # The API's fields that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the given fields before they are checked."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _set_fields_only(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        refuse_unsupported(data, cls.unsupported, cls.model_fields)
        return cls.translate({name: value for name, value in data.items() if value is not None})
