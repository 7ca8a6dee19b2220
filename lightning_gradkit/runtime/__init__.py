"""What the components share inside a Trainer: the pipeline, metrics and incidents."""
