# Detectron2 and its compiled dependencies. `make setup` builds .conda/ from this file with no conda
# installed; `conda env create` reads it too. The rest comes from `pip install .`.
name: sunet
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - detectron2 ==0.6  # brings torch, torchvision, fvcore, pycocotools and TensorBoard
  - libblas * *mkl  # x86 only: selects torch's fast CPU build
  - numpy >=2,<2.3
  - pip
