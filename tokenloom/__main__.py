"""`python -m tokenloom` is the `tokenloom` command."""

from tokenloom._cli import main

main(prog_name="tokenloom")
