"""`python -m sunet`, which is also the form that torchrun takes."""

from sunet.cli import main

if __name__ == "__main__":
    main()
