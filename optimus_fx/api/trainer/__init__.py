"""`Trainer`, which needs transformers and is imported only when it is used."""
