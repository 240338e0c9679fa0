"""Plain PyTorch, one example at a time: what every fast or distributed path must equal."""

import random

import torch
from safetensors.torch import load_file
from torch.nn import functional


def step_loss(model, examples):
    total, count = 0.0, 0
    for example in examples:
        labels = torch.tensor(example["labels"][1:], device=model.device)
        logits = model(input_ids=torch.tensor([example["input_ids"]], device=model.device)).logits[0, :-1]
        total = total + functional.cross_entropy(logits.float(), labels, reduction="sum")
        count += (labels != -100).sum().item()
    return total / max(count, 1)


def train(model, steps, learning_rate):
    """Trainer's defaults: AdamW without decay, a linear schedule and clipping at 1. Returns each step's loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], learning_rate, weight_decay=0)
    losses = []
    for number, examples in enumerate(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - number / len(steps))
        loss = step_loss(model, examples)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_saved_weights_equal(folder, model, tolerance=2e-5):
    saved, expected = load_file(folder / "model.safetensors"), model.state_dict()
    assert len(saved) > 5
    for name, tensor in saved.items():
        torch.testing.assert_close(
            tensor, expected[name], atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def random_examples(seed, count=10, prefix=40, longest=30):
    """Examples that branch off each other anywhere, with duplicates, gaps in the labels and an unsupervised one."""
    rng = random.Random(seed)
    sequences = [[rng.randrange(3, 300) for _ in range(prefix + 2)]]
    while len(sequences) < count:
        parent = rng.choice(sequences)
        cut = rng.choice([0, 3, prefix, prefix, prefix, len(parent), rng.randrange(len(parent))])
        sequences.append(parent[:cut] + [rng.randrange(3, 300) for _ in range(rng.randint(2 * (cut < 2), longest))])
    examples = []
    for ids in sequences:
        start = rng.choice([0, len(ids) // 2, len(ids) - 1])
        labels = [token if at >= start and rng.random() < 0.9 else -100 for at, token in enumerate(ids)]
        examples.append({"input_ids": ids, "labels": labels})
    examples[-1]["labels"] = [-100] * len(sequences[-1])
    return examples
