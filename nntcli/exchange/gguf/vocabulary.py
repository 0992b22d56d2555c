"""Writes a tokenizer. llama.cpp has its own code for each kind, and is told only which it is."""

from collections.abc import Sequence
from typing import Any

import gguf

from nntcli.data.text.folder import VOCABULARY
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError

Json = dict[str, Any]

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
WORDS_AND_BYTES = BYTES | {"use_regex": True}


def _split(digits: str) -> Json:
    """Llama 3 and Qwen split a text alike, except for how many digits make a piece."""
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = {"Regex": f"{words}|{digits}|{rest}"}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


PRE_TOKENIZERS = {
    "gpt-2": [WORDS_AND_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, WORDS_AND_BYTES],
    "qwen2": [_split(r"\p{N}"), BYTES],
    "llama-bpe": [_split(r"\p{N}{1,3}"), BYTES],
}
"""The steps in tokenizer.json that each of llama.cpp's names stands for."""

SENTENCEPIECE_NORMALIZERS = [
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
]


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the model's number of tokens, which may be more than the tokenizer has."""
    content = tokenizer.description()
    pre_tokenizer = _pre_tokenizer(content)
    if not pre_tokenizer:
        cause = "llama.cpp is not known to split text as this tokenizer does"
        hint = "nntcli exports those of Llama 2 and 3, SmolLM2, Qwen2, Qwen3 and GPT-2."
        raise InputError(tokenizer.folder.path / VOCABULARY, cause, hint)
    model, added = content["model"], content["added_tokens"]
    texts = {number: text for text, number in model["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in added}
    if (largest := max(texts, default=0)) >= size:
        cause = f"it has the token {largest:,}, but the model has only {size:,} tokens"
        raise InputError(tokenizer.folder.path / VOCABULARY, cause)
    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    types = [gguf.TokenType.NORMAL if n in texts else gguf.TokenType.UNUSED for n in range(size)]
    for token in added:
        types[token["id"]] = (
            gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        )
    if pre_tokenizer == "default":
        _add_sentencepiece(writer, model, tokens, types)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer, tokens)
    if template := tokenizer.folder.template():
        writer.add_chat_template(template.text)


def _pre_tokenizer(content: Json) -> str | None:
    """llama.cpp's name for it. That is `default` for SentencePiece."""
    model = content["model"]
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or affixes:
        return None
    normalizers = _steps(content["normalizer"], "normalizers")
    steps = _steps(content["pre_tokenizer"], "pretokenizers")
    if normalizers == SENTENCEPIECE_NORMALIZERS and not steps and model["byte_fallback"]:
        return "default"
    for name, expected in PRE_TOKENIZERS.items():
        # Only for Llama 3 does it take a word that is a token whole, without merging.
        if steps == expected and model["ignore_merges"] == (name == "llama-bpe"):
            return name if normalizers in ([], [{"type": "NFC"}]) else None
    return None


def _steps(component: Json | None, key: str) -> list[Json]:
    """The steps of a sequence, or the one step. Offsets do not change the tokens."""
    steps = component.get(key, [component]) if component else []
    return [{name: v for name, v in step.items() if name != "trim_offsets"} for step in steps]


def _add_sentencepiece(
    writer: gguf.GGUFWriter, model: Json, tokens: Sequence[str], types: list[gguf.TokenType]
) -> None:
    """It merges the pair whose result has the highest score, so an earlier merge gets a higher."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    writer.add_add_space_prefix(True)
    for byte in range(256):
        if (number := model["vocab"].get(f"<0x{byte:02X}>")) is not None:
            types[number] = gguf.TokenType.BYTE
    if (number := model["vocab"].get(model["unk_token"])) is not None:
        types[number] = gguf.TokenType.UNKNOWN
        writer.add_unk_token_id(number)


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer, tokens: list[str]) -> None:
    ends = [token for token in tokenizer.stop_tokens if token < len(tokens)]
    before, after = tokenizer.around
    if len(before) > 1 or after not in ([], ends[:1]):
        cause = "it puts other tokens around a text than llama.cpp's one start and one end token"
        raise InputError(tokenizer.folder.path / VOCABULARY, cause)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    start_text = tokenizer.folder.special_tokens.get("bos_token")
    named = [number for number, text in enumerate(tokens) if text == start_text]
    if starts := before or named or ends:  # llama.cpp would otherwise take an ordinary token
        writer.add_bos_token_id(starts[0])
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, ends, strict=False):
        add(token)
