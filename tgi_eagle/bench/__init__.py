"""The parts of `tgi-eagle bench`."""
