"""Pictures and videos with their segments drawn over them."""

import cv2

from sunet.inference.writers.base import Labelled, Writer
from sunet.io.coco_panoptic import LONGEST_SIDE, encode_bgr
from sunet.visualization.overlay import draw_overlay


class OverlayWriter(Writer):
    """A video cannot be continued once it was cut off. So each frame's ids are put aside, and the
    video is drawn from them in one go when all of its frames are labelled."""

    folder = "overlays"

    def files(self, item: Labelled) -> dict[str, bytes]:
        if item.is_frame:
            return {frame_ids_file(item.name): item.id_png}
        drawing = draw_overlay(item.picture, item.panoptic, self.labels)
        suffix = ".jpg" if max(drawing.shape) <= LONGEST_SIDE[".jpg"] else ".png"
        bgr = cv2.cvtColor(drawing, cv2.COLOR_RGB2BGR, dst=drawing)
        return {f"overlays/{item.name}{suffix}": encode_bgr(bgr, suffix)}


def frame_ids_file(name: str) -> str:
    return f".sunet/frames/{name}.png"
