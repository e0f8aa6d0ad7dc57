#!/usr/bin/env python
"""Train or evaluate from a config file, with Detectron2's usual flags."""

from sunet.cli import train_net

if __name__ == "__main__":
    train_net()
