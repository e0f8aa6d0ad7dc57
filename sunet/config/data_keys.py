"""The keys that say what a data set's files cannot. Each is also a flag of the commands."""

from detectron2.config import CfgNode


def add_data_keys(node: CfgNode) -> None:
    """Add them to the `SUNET` node."""
    node.DATA = CfgNode()
    node.DATA.STUFF = None  # a list of class names
    node.DATA.IMAGES = ""
    node.DATA.VAL_IMAGES = ""
    node.DATA.FORMAT = ""  # the name of a label format; empty to guess
    node.DATA.UNLABELLED = ""  # "background" or "ignore"; empty for the format's default
    node.DATA.KEEP_EMPTY = False  # pictures without labels are background, and are not left out
    node.DATA.EXIF = ""  # "apply" or "ignore"; empty to go by the sizes that the labels state
