"""What a prepared model needs to train on several devices, with PyTorch's own engines."""
