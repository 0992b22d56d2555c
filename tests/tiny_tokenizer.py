"""Writes tiny tokenizer folders, as `model.tokenizer` names them."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "[CLS]", "[SEP]"]
END_OF_TEXT, START_OF_TURN, END_OF_TURN, CLS, SEP = range(len(SPECIAL_TOKENS))
# Byte-level tokenizers write a space as Ġ, and a line break as Ċ.
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ġ", "a"), ("i", "n"), ("e", "r"), ("Ċ", "Ċ")]
VOCABULARY_SIZE = len(SPECIAL_TOKENS) + 256 + len(MERGES)

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_tokenizer(folder, template=CHAT_TEMPLATE, around=None):
    """A byte-level BPE of VOCABULARY_SIZE tokens, so that a letter is about one token.

    Its end token is END_OF_TURN with a chat template, and END_OF_TEXT with `template=None`.
    `around` adds special tokens to each text, as "[CLS] $A [SEP]" does.
    """
    names = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, MERGES))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if around:
        numbers = [(name, number) for number, name in enumerate(SPECIAL_TOKENS)]
        tokenizer.post_processor = processors.TemplateProcessing(around, special_tokens=numbers)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    if template:
        settings |= {"eos_token": "<|im_end|>", "chat_template": template}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_encoder_tokenizer(folder):
    """As BERT's: a text stands between CLS and SEP, and there is no chat template."""
    return write_tokenizer(folder, template=None, around="[CLS] $A [SEP]")


def write_sentencepiece(folder):
    """As Llama 2's: it puts a space before each text, and spells what it lacks in bytes."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "▁")]
    spelt = [f"<0x{byte:02X}>" for byte in range(256)]
    names = [SPECIAL_TOKENS[END_OF_TEXT], *spelt, *"▁the", *map("".join, merges)]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(names[:1])
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marking)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    write_tokenizer(folder, template=None)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
