"""Policy: who is admitted, where it runs and in which batch. Plain data in, plain data out."""
