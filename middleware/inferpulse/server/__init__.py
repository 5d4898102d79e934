"""What runs in each serving process. It decides, records facts, and derives nothing from them."""
