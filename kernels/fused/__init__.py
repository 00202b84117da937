"""The Triton kernels. Each launcher has the name and the arguments of its torch definition."""
