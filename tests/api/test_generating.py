"""Generating text, from Python and from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from nntcli import InputError, Network
from nntcli.api import generating
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.kernels.cache import KernelCache
from tests.data.text.opener import chat
from tests.harness import dense, model_text, nntcli, report, source
from tests.tiny_tokenizer import CHAT_TEMPLATE, END_OF_TURN, VOCABULARY_SIZE, write_tokenizer

EMBEDDING = {"name": "e", "type": "embedding", "in_dim": VOCABULARY_SIZE, "out_dim": 32}
ATTENTION = {"type": "multi_head_attention", "num_heads": 2, "causal_mask": True}
ANSWER = "€\x1b[2J!"


def write_model(layers, template=CHAT_TEMPLATE, **keys):
    tokenizer = Tokenizer(write_tokenizer(Path("tokenizer"), template))
    keys["tokenizer"] = "tokenizer"
    Path("model.yaml").write_text(model_text([source(8), *layers], model=keys))
    return tokenizer


@pytest.fixture
def reciter(folder):
    """A chat model that says ANSWER: each token's row of the table picks the next one."""
    tokenizer = write_model([EMBEDDING | {"out_dim": VOCABULARY_SIZE}])
    chain = [*tokenizer.encode(f"\n{ANSWER}"), END_OF_TURN]
    table = np.zeros((VOCABULARY_SIZE, VOCABULARY_SIZE))
    table[chain[:-1], chain[1:]] = 1
    with Network("model.yaml") as network:
        network.set_weights({"e:Embedding": table})
        network.export("model.safetensors")
        yield network, tokenizer


@pytest.fixture
def babbler(folder):
    """A model without a chat template, with random weights, a loss and adapters."""
    head = dense("head", VOCABULARY_SIZE, activation="softmax")
    layers = [EMBEDDING, ATTENTION | {"rotary_base": 100}, head]
    write_model(layers, template=None, loss="cross", lora_rank=2)
    with Network("model.yaml") as network:
        network.export("model.safetensors")
        yield network


def test_whole_characters_stream_until_the_end_token(reciter):
    network, tokenizer = reciter
    generation = network.generate("Hi", 50, system="Be brief.")
    assert next(generation) == "€"
    assert len(generation.tokens) == 3
    assert list(generation) == list(ANSWER[1:])
    assert (generation.stop_reason, generation.tokens[-1]) == ("end_token", END_OF_TURN)
    assert tokenizer.decode(generation.prompt_tokens) == "system\nBe brief.\nuser\nHi\nassistant\n"
    assert list(network.generate("Hi", 2)) == []  # two bytes of a character


def test_it_stops_at_the_end_of_a_turn_that_the_settings_do_not_name(reciter):
    settings = {"eos_token": "<|endoftext|>", "chat_template": CHAT_TEMPLATE}  # as a base model's
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    network, _ = reciter
    generation = network.generate("Hi", 50)
    assert ("".join(generation), generation.tokens[-1]) == (ANSWER, END_OF_TURN)


def test_a_chat_is_read_as_in_training(reciter):
    network, tokenizer = reciter
    blocks = [{"type": "text", "text": letter} for letter in "Hi"]
    generation = network.generate(chat(blocks)["messages"], 1)
    assert generation.prompt_tokens == tokenizer.encode_prompt("Hi")


def test_the_command_prints_no_control_sequence_and_reports_the_text(reciter):
    _, tokenizer = reciter
    options = "--prompt", "1,2,3", "--generate", 50
    assert nntcli("infer", *options).stdout == "€?[2J!\n"
    result = report("infer", *options)
    assert (result["text"], result["stop_reason"]) == (ANSWER, "end_token")
    assert result["tokens"] == [*tokenizer.encode(ANSWER), END_OF_TURN]
    assert result["generated_tokens"] == len(result["tokens"])
    assert result["prompt_tokens"] == len(tokenizer.encode_prompt("1,2,3"))
    assert min(result["prompt_seconds"], result["generation_seconds"]) > 0


@pytest.mark.parametrize("is_learned", [False, True])
def test_it_stops_at_the_limit_of_positions(folder, is_learned):
    positions = [{"type": "positional_embedding", "max_timestep": 12}] if is_learned else []
    write_model([EMBEDDING, *positions, ATTENTION, dense("head", VOCABULARY_SIZE)], template=None)
    stated = {"max_position_embeddings": 99 if is_learned else 12}
    Path("tokenizer/config.json").write_text(json.dumps(stated))
    with Network("model.yaml") as network:
        for count, length, reason in ((7, 7, "count"), (10**9, 7, "position_limit")):
            generation = network.generate("12345", count)
            list(generation)
            assert (len(generation.tokens), generation.stop_reason) == (length, reason)
        with pytest.raises(InputError, match="has 12 tokens, and the model only 12 positions"):
            network.generate("1" * 12, 1)


def test_a_seed_repeats_its_text_in_python_and_in_the_command(babbler):
    texts = ["".join(babbler.generate("Hi", 20, top_p=0.9, seed=seed)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]
    options = "--prompt=Hi", "--generate=20", "--top-p=0.9", "--seed=1", "--memory-budget=100MiB"
    assert report("infer", *options)["text"] == texts[0]


def test_sampled_sequences_do_not_depend_on_the_batch_size(babbler):
    np.save("prompts", [[7, 8]] * 3)
    options = "--input=prompts.npy", "--generate=6", "--temperature=1"
    rows = report("infer", *options, "--batch-size=2")["sequences"]
    assert rows == report("infer", *options, "--batch-size=3")["sequences"]
    assert len(set(map(tuple, rows))) == 3
    assert rows[0][2:] == list(babbler.generate([7, 8], 6, temperature=1))


def test_only_a_prompt_that_outgrows_the_caches_compiles_again(babbler, monkeypatch):
    made, make = [], generating.reusable_generator
    monkeypatch.setattr(generating, "reusable_generator", lambda *a: made.append(a) or make(*a))
    first = list(babbler.generate([7], 5))
    list(babbler.generate([8] * 100, 5))
    assert len(made) == 1
    list(babbler.generate([8] * 1100, 5))
    assert list(babbler.generate([7], 5)) == first
    assert len(made) == 2


def test_a_generation_keeps_its_network_but_ends_when_that_is_used(babbler):
    expected = list(babbler.generate([7], 5))
    assert list(Network("model.yaml").generate([7], 5)) == expected
    for use in (lambda: babbler.generate([9], 5), babbler.close):
        generation = babbler.generate([7], 5)
        next(generation)
        use()
        with pytest.raises(InputError, match="cannot go on"):
            next(generation)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt has no tokens"),
        ("\udcff", {}, "not valid UTF-8"),
        ("Hi", {"system": "Be brief."}, "no chat template"),
        ([VOCABULARY_SIZE], {}, "the model knows 0 to 267"),
        ([1.5], {}, "the token 1.5"),
        ("Hi", {"count": 0}, "must be 1 or more"),
    ],
)
def test_a_bad_prompt_is_refused(babbler, prompt, options, message):
    with pytest.raises(InputError, match=message):
        babbler.generate(prompt, **{"count": 5} | options)


def test_invalid_bytes_do_not_end_the_stream(folder):
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "a"]
    backend = Backend(models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    backend.save("tokenizer.json")
    decode = Tokenizer(folder).decode_stream
    assert list(decode([ord("\n"), 0xE2, 256, 256])) == ["\n", "\ufffda", "a"]
    assert list(decode([256], prompt=[256, *"\ufffd".encode()])) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_greedy_tokens_are_those_of_transformers(folder, family):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        settings |= {"num_key_value_heads": 2, "intermediate_size": 48}
    tokens = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": None, "eos_token_id": END_OF_TURN}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **settings, **tokens)
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    peer.save_pretrained(checkpoint := write_tokenizer(folder / "checkpoint"))
    nntcli("import", checkpoint, "--output", "model.yaml")

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": "Grüße from the other side"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    (whole,) = peer.generate(**prompt, max_new_tokens=30, do_sample=False).tolist()
    expected = whole[prompt["input_ids"].shape[1] :]
    assert len(set(expected)) > 5
    assert report("infer", "--prompt", chat[0]["content"], "--generate", 30)["tokens"] == expected


@pytest.mark.parametrize("types", ["FP32-FP32", "QINT8-BF16"])
def test_compile_builds_the_kernels_of_any_prompt(babbler, monkeypatch, types):
    settings = {"model.model_tensor_type": types}
    compiled = report("compile", f"--set=model.model_tensor_type={types}")["kernels"]
    needed, get = set(), KernelCache.get

    def note_and_get(cache, names):
        needed.update(names := list(names))
        return get(cache, names)

    monkeypatch.setattr(KernelCache, "get", note_and_get)
    with Network("model.yaml", "model.safetensors", settings=settings) as network:
        list(network.generate("z" * 100, 2))
    assert needed and needed <= set(compiled)


def test_a_file_of_texts_is_not_taken_for_token_numbers(babbler):
    Path("prompts.jsonl").write_text('{"prompt": "Hi"}')
    refusal = nntcli("infer", "--input=prompts.jsonl", "--generate=3", status=2).stderr
    assert "Give --prompt, and no --input" in refusal


def test_a_chat_goes_on(reciter):
    network, tokenizer = reciter
    generation = network.generate(chat("a", "b", "c")["messages"], 50, system="s")
    assert "".join(generation) == ANSWER
    read = tokenizer.decode(generation.prompt_tokens)
    assert read == "system\ns\nuser\na\nassistant\nb\nuser\nc\nassistant\n"


def test_a_classifier_is_given_no_prompt(folder):
    write_model([EMBEDDING, {"type": "sequence_pooling", "pooling": "mean"}, dense("head", 3)])
    assert "with --input" in nntcli("infer", "--prompt=Hi", status=2).stderr
