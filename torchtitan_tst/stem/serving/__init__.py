"""Tables for inference: kept off the device behind a cache, or compressed."""
