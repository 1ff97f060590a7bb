"""Times a model's steps, for `tokenloom benchmark` and for the scripts in benchmarks/."""
