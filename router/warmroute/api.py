"""The four generation APIs that are routed by prefix."""

from enum import StrEnum
from typing import Any

Body = dict[str, Any]


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self is Api.CHAT else f"/v1/{self.value}"

    @property
    def history(self) -> str:
        """The field that lists a conversation's messages."""
        return "input" if self is Api.RESPONSES else "messages"
