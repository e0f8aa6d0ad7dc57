"""The keys that say what a data set's files cannot. Each is also a flag of the commands."""

from detectron2.config import CfgNode


def add_data_keys(node: CfgNode) -> None:
    """Add them to the `SUNET` node."""
    node.DATA = CfgNode()
    node.DATA.STUFF = None  # a list of class names
    node.DATA.IMAGES = ""
    node.DATA.VAL_IMAGES = ""
