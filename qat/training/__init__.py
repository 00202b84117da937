"""Training by distillation from the float model."""
