"""What a training loop needs around its models, sharded or not."""
