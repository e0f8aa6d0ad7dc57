"""`sunet demo`: generated street scenes, and a small SUNet that learns them."""
