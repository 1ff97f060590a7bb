"""How a model writes its thinking and its calls: as data, learned from its chat template."""
