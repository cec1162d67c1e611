"""Pydantic models whose attribute names may differ from their stored keys."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class StoredModel(BaseModel):
    """A model that is written to disk, under the keys that `store_as` gives."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def store_as(key: str) -> Any:
    """Return an annotation that reads and writes a field of a `StoredModel` as `key`."""
    return Field(validation_alias=key, serialization_alias=key)
