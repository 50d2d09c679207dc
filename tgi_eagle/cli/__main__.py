"""Lets torchrun start the command: `torchrun -m tgi_eagle.cli train ...`."""

from tgi_eagle.cli import main

main()
