"""The code that an export carries. It must run where only PyTorch and transformers are installed."""
