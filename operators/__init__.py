"""Work on data: models, tokenizers, engines and pipelines. Never imports Ray."""
