"""Training as a `transformers` user writes it: whole padded batches, and the model's own loss."""

import torch

from memfit.train.order import BatchOrder


def plain_losses(model, rows, loss_of, epochs=2, batch_size=8, rate=1e-3):
    """Each epoch's mean loss. `loss_of` takes some rows, and gives their mean loss and how many it is of."""
    order, trained = (
        BatchOrder(len(rows), 0, batch_size, 0),
        [p for p in model.parameters() if p.requires_grad],
    )
    groups = [
        {"params": [one for one in trained if (one.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, steps, losses = torch.optim.AdamW(groups, rate), epochs * order.steps, []
    warming = max(1, round(0.1 * steps))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warming, (steps - step) / max(1, steps - warming))
    )
    model.eval()
    for epoch in range(epochs):
        total = count = 0
        for batch in order.batches(epoch):
            loss, weight = loss_of([rows[at] for at in batch])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            total, count = total + loss.item() * weight, count + weight
        losses.append(total / count)
    return losses


def class_loss(model, tokenizer, rows, max_length=None):
    names = model.config.label2id
    texts = [[row[key] for row in rows] for key in ("query", "text") if key in rows[0]]
    given = tokenizer(*texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    if isinstance(rows[0]["label"], list):
        labels = torch.tensor(
            [[float(name in row["label"]) for name in sorted(names, key=names.get)] for row in rows]
        )
    else:
        labels = torch.tensor([names[row["label"]] for row in rows])
    return model(**given, labels=labels).loss, len(rows)


def answer_loss(model, tokenizer, rows, max_length, stride):
    """One window at a time, since the model's own loss would count padding among the choices."""
    losses = []
    for row in rows:
        cut = {"truncation": "only_second", "max_length": max_length, "stride": stride}
        windows = tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **cut)
        for at in range(len(windows["input_ids"])):
            ends = [0, 0]
            for text, start in zip(row["answers"]["text"][:1], row["answers"]["answer_start"], strict=False):
                found = [windows.char_to_token(at, place, 1) for place in (start, start + len(text) - 1)]
                ends = ends if None in found else found
            given = {name: torch.tensor([windows[name][at]]) for name in tokenizer.model_input_names}
            starts, lasts = torch.tensor(ends)[:, None]
            losses.append(model(**given, start_positions=starts, end_positions=lasts).loss)
    return torch.stack(losses).mean(), len(losses)


def tag_loss(model, tokenizer, rows):
    """A row is its words and their tags."""
    given = tokenizer(
        [list(words) for words, _ in rows], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    labels, numbers = (
        torch.full_like(given["input_ids"], -100),
        {tag: at for at, tag in model.config.id2label.items()},
    )
    for row, (_, tags) in enumerate(rows):
        for word, tag in enumerate(tags):
            labels[row, given.word_to_tokens(row, word).start] = numbers[tag]
    return model(**given, labels=labels).loss, int((labels >= 0).sum())
