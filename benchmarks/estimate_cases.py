"""The jobs on which estimates are judged. Constants were fitted on the first group's models alone."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
GPT2 = "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
MPNET = "sentence-transformers/all-mpnet-base-v2"
T5 = "google-t5/t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALBERT = "albert/albert-base-v2"
FLAN = "google/flan-t5-small"
E5 = "intfloat/e5-small-v2"

TRAIN = "--mode training"

# Model, task, batch size, length, other flags.
FITTED = [
    (MINILM, "embed", 1, 128, ""),
    (MINILM, "embed", 16, 256, ""),
    (MINILM, "embed", 136, 256, ""),
    (MINILM, "classify", 8, 128, TRAIN),
    (MINILM, "ner", 16, 256, TRAIN),
    (MINILM, "qa", 4, 512, TRAIN),
    (MINILM, "ner", 8, 256, f"{TRAIN} --checkpointing"),
    (DISTILBERT, "classify", 16, 128, ""),
    (DISTILBERT, "classify", 8, 128, TRAIN),
    (DISTILBERT, "fill-mask", 2, 512, f"{TRAIN} --optimizer sgd"),
    (DISTILBERT, "embed", 1, 32, "--dtype bfloat16"),
    (GPT2, "causal-lm", 8, 512, ""),
    (GPT2, "causal-lm", 3, 256, f"{TRAIN} --optimizer sgd"),
]
HELD_OUT = [
    (BERT, "embed", 1, 512, ""),
    (BERT, "qa", 8, 256, ""),
    (BERT, "classify", 4, 128, TRAIN),
    (BERT, "ner", 2, 512, f"{TRAIN} --optimizer sgd"),
    (BERT, "classify", 1, 16, "--dtype float16"),
    (ROBERTA, "classify", 2, 64, ""),
    (ROBERTA, "fill-mask", 3, 256, f"{TRAIN} --optimizer sgd"),
    (XLMR, "embed", 4, 128, ""),
    (XLMR, "fill-mask", 4, 512, ""),
    (MPNET, "embed", 4, 384, ""),
    (MPNET, "qa", 2, 512, f"{TRAIN} --optimizer sgd"),
    (T5, "seq2seq", 1, 64, ""),
    (T5, "seq2seq", 8, 512, ""),
    (T5, "seq2seq", 2, 512, TRAIN),
    (T5, "seq2seq", 4, 512, f"{TRAIN} --checkpointing --optimizer sgd"),
    (SMOLLM, "causal-lm", 1, 256, ""),
    (SMOLLM, "causal-lm", 1, 32, "--dtype bfloat16"),
    (SMOLLM, "causal-lm", 1, 768, f"{TRAIN} --optimizer sgd"),
    (ALBERT, "fill-mask", 2, 256, TRAIN),
    (ALBERT, "classify", 4, 128, TRAIN),
    (ALBERT, "qa", 1, 512, TRAIN),
]
# Checkpoints that are not what their configs say, also held out. `estimate_checkpoints.py` has the made ones.
CHECKPOINTS = [
    (FLAN, "seq2seq", 1, 64, ""),
    (FLAN, "seq2seq", 1, 32, TRAIN),
    ("made/smollm-untied-sharded", "causal-lm", 1, 32, ""),
    ("made/smollm-untied-sharded", "causal-lm", 1, 16, "--dtype bfloat16"),
    ("made/t5-duplicated", "seq2seq", 1, 32, ""),
    ("made/t5-duplicated", "seq2seq", 1, 16, "--dtype bfloat16"),
    ("made/t5-duplicated", "seq2seq", 1, 32, TRAIN),
    ("made/e5-float16-sharded", "embed", 2, 64, ""),
    ("made/e5-mixed", "classify", 2, 64, TRAIN),
    ("made/e5-mixed", "embed", 1, 32, "--dtype bfloat16"),
    ("made/e5-unused-tensors", "embed", 2, 64, ""),
    ("made/experts-bfloat16-sharded", "causal-lm", 1, 32, ""),
    ("made/experts-bfloat16-sharded", "causal-lm", 1, 16, "--dtype bfloat16"),
]
# Beyond the plain program.
VARIANTS = [
    (MINILM, "ner", 2, 256, f"{TRAIN} --autocast bfloat16"),
    (BERT, "embed", 1, 128, "--autocast bfloat16"),
    (GPT2, "causal-lm", 2, 256, f"{TRAIN} --lora-rank 8"),
    (ROBERTA, "classify", 4, 128, f"{TRAIN} --lora-rank 16"),
    (GPT2, "causal-lm", 32, 128, "--new-tokens 32"),
    (SMOLLM, "causal-lm", 16, 32, "--new-tokens 48"),
    (T5, "seq2seq", 32, 128, "--new-tokens 48"),
    (MINILM, "embed", 4, 512, "--allocations 4"),
]
