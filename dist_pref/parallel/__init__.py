"""The processes of a run and their collectives, and access to a model's weights under DDP, FSDP or DeepSpeed."""
