"""The parts of `tgi-eagle generate`: one streamed answer, or a batch job."""
