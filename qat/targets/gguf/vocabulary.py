"""A transformers tokenizer as GGUF metadata."""

import json
import re
from typing import Any

import gguf

from qatforge.errors import InputError

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp builds in each way to split a text into words, and knows it by a name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
}


def describe(tokenizer: Any) -> tuple[dict[str, Any], str]:
    """The tokenizer's own description, and llama.cpp's name for the way that it splits words."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError("A GGUF file holds its tokenizer. Give export a fast one as tokenizer=.")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter = description["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    name = _SPLITTERS.get(tuple(s.get("pattern", {}).get("Regex", s["type"]) for s in steps))
    if description["model"].get("byte_fallback"):
        name = "default"  # SentencePiece, which does not split
    if description["model"]["type"] != "BPE" or name is None:
        raise InputError(
            "The GGUF writer knows the tokenizers of Llama 2 and 3, Mistral, Qwen, SmolLM and "
            "GPT-2, and this is none of them. Choose the target compressed-tensors."
        )
    return description, name


def add_vocabulary(writer: Any, tokenizer: Any, size: int, generation: Any) -> None:
    description, splitter = describe(tokenizer)
    by_bytes = splitter != "default"
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    added = {token["id"]: token for token in description["added_tokens"]}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    merges = description["model"]["merges"]

    def kind(index: int) -> Any:
        if index not in known:
            return gguf.TokenType.UNUSED
        if not by_bytes and index == tokenizer.unk_token_id:
            return gguf.TokenType.UNKNOWN
        if index in added:
            special = added[index]["special"]
            return gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
        is_byte = not by_bytes and re.fullmatch("<0x[0-9A-F]{2}>", known[index])
        return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("gpt2" if by_bytes else "llama")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([kind(index) for index in range(size)])
    if by_bytes:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        # llama.cpp joins the pair whose token scores highest, so an earlier merge scores more.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    _add_special_tokens(writer, tokenizer, generation)


def _add_special_tokens(writer: Any, tokenizer: Any, generation: Any) -> None:
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    stops = getattr(generation, "eos_token_id", None)
    others = [i for i in (stops if isinstance(stops, list) else []) if i != tokenizer.eos_token_id]
    if others:
        writer.add_eot_token_id(others[-1])
    bare, whole = (tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
    writer.add_add_bos_token(whole[0] != bare[0])
    writer.add_add_eos_token(whole[-1] != bare[-1])
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)
