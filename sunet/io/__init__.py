"""Files: pictures, videos, COCO panoptic labels, and writes that are never left half done."""
