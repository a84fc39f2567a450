"""`--method finetune`: a whole `transformers` model, in micro-batches."""
