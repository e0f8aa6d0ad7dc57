# For PB-ResNet. Each Pixel-relation Block doubles the mean of its branch, and frozen norms cannot
# take that back. Over ten blocks one step can inflate the features, and with them the next
# gradient, until training diverges. A limit on the gradient breaks that loop. The paper has none.
SOLVER:
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: "full_model"
    CLIP_VALUE: 35.0
