"""Writes the tokenizer.json that many checkpoints of BERT lack, from their vocab.txt."""

from importlib.util import find_spec
from pathlib import Path

from nntcli.data.text.folder import COPY_HINT, SETTINGS
from nntcli.data.text.tokenizer import check_library
from nntcli.errors import InputError
from nntcli.exchange.hub.files import CheckpointFiles
from nntcli.exchange.hub.settings import Settings

WORDS, ADDED_TOKENS = "vocab.txt", "added_tokens.json"
CLASSES = ("BertTokenizer", "DistilBertTokenizer")
SPECIAL_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "cls", "pad", "mask")
}
DEFAULTS = {"do_lower_case": True, "tokenize_chinese_chars": True, "do_basic_tokenize": True}


def write_wordpiece(files: CheckpointFiles, config: Settings, target: Path) -> bool:
    """Returns False unless the checkpoint has BERT's own tokenizer, without any change."""
    if config.get("model_type") not in ("bert", "distilbert") or not find_spec("tokenizers"):
        return False
    files.download(WORDS, ADDED_TOKENS)
    path = files.find(SETTINGS)
    settings = (Settings.read(path) if path else Settings({}, files.source)).with_defaults(DEFAULTS)
    words = files.find(WORDS)
    if not (words and _is_plain(files, settings, config)):
        return False
    check_library(words)
    from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

    strips = None if settings.get("strip_accents") is None else settings.flag("strip_accents")
    lowers, splits = settings.flag("do_lower_case"), settings.flag("tokenize_chinese_chars")
    try:
        tokenizer = BertWordPieceTokenizer(
            str(words), handle_chinese_chars=splits, strip_accents=strips, lowercase=lowers
        )
    except Exception as error:  # the library raises nothing more specific
        raise InputError(words, f"cannot read it: {error}", COPY_HINT) from None
    tokenizer.save(str(target))
    return True


def _is_plain(files: CheckpointFiles, settings: Settings, config: Settings) -> bool:
    kind = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or CLASSES[0])
    path, decoder = files.find(ADDED_TOKENS), settings.section("added_tokens_decoder")
    added = [*(Settings.read(path).values if path else ())]
    added += [decoder.section(number).get("content") for number in decoder.values]
    return (
        kind.removesuffix("Fast") in CLASSES
        and settings.flag("do_basic_tokenize")
        and not settings.get("never_split")
        and all(token in SPECIAL_TOKENS.values() for token in added)
        and all(settings.get(role) in (None, token) for role, token in SPECIAL_TOKENS.items())
    )
