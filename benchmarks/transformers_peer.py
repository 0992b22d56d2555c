"""Fine-tune with Transformers and PEFT, and report as nntcli does.

    transformers_peer.py step JOB SETTING
    transformers_peer.py chats MODEL FILE BATCH RANK

A setting is `fp32`, `bf16` (the weights too) or `autocast`, and may end in `-checkpointed`.
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import peft
import torch
import transformers
from pretrained_jobs import JOBS, STEPS

UNSCORED = -100
AUTO_CLASSES = {
    "language": transformers.AutoModelForCausalLM,
    "texts": transformers.AutoModelForSequenceClassification,
    "pictures": transformers.AutoModelForImageClassification,
}
PEFT_TASKS = {"language": "CAUSAL_LM", "texts": "SEQ_CLS", "pictures": None}


def trainer(name, task, rank, setting):
    """Returns the function that trains on one batch."""
    dtype = torch.bfloat16 if setting.startswith("bf16") else torch.float32
    model = AUTO_CLASSES[task].from_pretrained(name, dtype=dtype)
    if setting.endswith("-checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank:
        adapters = peft.LoraConfig(task_type=PEFT_TASKS[task], r=rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def step(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=setting.startswith("autocast")):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed_epoch(step, batches):
    start = perf_counter()
    for batch in batches:
        step(batch)
    return {"seconds": perf_counter() - start}


def random_batch(job):
    classes = torch.randint(2, (job.batch,))
    if job.task == "pictures":
        return {"pixel_values": torch.rand(job.batch, 3, job.length, job.length), "labels": classes}
    tokens = torch.randint(1000, 20000, (job.batch, job.length))
    return {"input_ids": tokens, "labels": tokens if job.task == "language" else classes}


def time_steps(name, setting):
    job = JOBS[name]
    step = trainer(job.model, job.task, job.lora_rank, setting)
    return [timed_epoch(step, [random_batch(job)]) for _ in range(STEPS)]


def scored_chat(tokenizer, messages):
    """The tokens of a chat, and its labels, which score only the last answer."""
    text = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    question, answer = (
        tokenizer.encode(part, add_special_tokens=False)
        for part in (text, messages[-1]["content"] + tokenizer.eos_token)
    )
    return {"input_ids": question + answer, "labels": [UNSCORED] * len(question) + answer}


def time_chats(name, path, batch, rank):
    """One epoch, in shuffled batches that are each padded to their longest chat."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = Path(path).read_text().splitlines()
    chats = [scored_chat(tokenizer, json.loads(line)["messages"]) for line in lines]
    padding = transformers.DataCollatorForSeq2Seq(tokenizer)
    batches = torch.utils.data.DataLoader(chats, int(batch), shuffle=True, collate_fn=padding)
    return [timed_epoch(trainer(name, "language", int(rank), "autocast"), list(batches))]


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    print(json.dumps({"epochs": {"step": time_steps, "chats": time_chats}[command](*arguments)}))
