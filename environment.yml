# Detectron2 and its compiled dependencies. `make setup` builds .conda/ from this file with no conda
# installed; `conda env create` reads it too. The rest comes from `pip install .`.
name: sunet
channels:
  - conda-forge
dependencies:
  - python 3.13.*  # the latest for which Detectron2 has a build
  - detectron2 ==0.6  # brings torch, torchvision, fvcore, pycocotools and TensorBoard
  - libblas * *mkl  # x86 only: selects torch's fast CPU build
  - pip
