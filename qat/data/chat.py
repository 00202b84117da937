"""Conversations, written out by the model's own chat template."""

from collections.abc import Sequence
from typing import Any

from qatforge.errors import InputError
from qatforge.qat.data.columns import Table, key_of
from qatforge.qat.data.labels import spelling
from qatforge.qat.data.sources import MAX_ROW
from qatforge.qat.data.texts import text_of

CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
# The user's parts, then the assistant's.
EXCHANGE_NAMES = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "bot": "assistant"},
}


def chat_columns(table: Table) -> tuple[str, ...] | None:
    if column := table.first_of(CHAT_NAMES):
        return (column,)
    if "text" in table.columns:
        return None
    return next((names for names in EXCHANGE_NAMES if set(names) <= set(table.columns)), None)


def document(cells: Sequence[Any], tokenizer: Any, table: Table, row: int) -> str:
    """The text of a row that holds a text, a list of messages, or a prompt and its answer."""
    if all(isinstance(cell, list) for cell in cells):
        messages = [_message(turn, table, row) for cell in cells for turn in cell]
    else:
        *asked, answer = (text_of(cell, table, row) for cell in cells)
        if not (prompt := "\n\n".join(filter(None, asked))):
            return answer
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    if not messages or not tokenizer.chat_template:
        return "\n\n".join(str(message["content"]) for message in messages)
    try:
        text = str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(
            f"{table.place(row)}: the model's chat template refuses this conversation "
            f"({error!s:.200}). Mend the row or remove it."
        ) from error
    if len(text) > MAX_ROW:
        raise InputError(
            f"The chat template makes over {MAX_ROW:,} characters of one row. Mend it."
        )
    return text.removeprefix(tokenizer.bos_token or "") if adds_bos(tokenizer) else text


def adds_bos(tokenizer: Any) -> bool:
    """Whether the model expects a first token, which each window then gets."""
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def _message(turn: Any, table: Table, row: int) -> dict[str, Any]:
    fields = {key_of(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or fields.keys().isdisjoint(("content", "value", "tool_calls")):
        raise InputError(
            f"{table.place(row)}: a message must be like "
            '{"role": "user", "content": "..."}. Mend the row or remove it.'
        )
    content = fields.pop("content", None) or fields.pop("value", None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(text_of(part, table, row) for part in parts)
    others = {key: value for key, value in fields.items() if value is not None}
    role = _ROLES.get(spelling(role), role.strip().lower())
    return others | {"role": role, "content": text_of(content, table, row)}
