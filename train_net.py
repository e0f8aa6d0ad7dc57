#!/usr/bin/env python
"""Train or evaluate from a config file, with Detectron2's usual flags."""

try:
    from sunet.cli import train_net
except ModuleNotFoundError as missing:
    raise SystemExit(missing) from None

if __name__ == "__main__":
    train_net()
